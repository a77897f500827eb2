import io
import json
import os
import re
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.support import encode, explain, picture, saliency
from tests.web.support import (
    ADMIN,
    Held,
    button,
    check_access,
    choose_class,
    download,
    expect_loaded,
    expect_logged,
    on_screen,
    settled,
    upload,
)
from tokencx_bank_store import BankStore
from tokencx_bank_store.suggestions import Suggestion, Suggestions
from tokencx_core.exports.sheet_content import sections
from tokencx_core.schemas.answer import ExplainAnswer

PHOTO = encode(picture(5))


def test_a_sample_shows_its_classes_and_concepts_by_keyboard(page, api):
    sample = button(page, "French horn")
    expect_loaded(sample.locator("img"))
    check_access(page)
    sample.press("Enter")
    data = api.get("/static/samples/french-horn.jpg").content
    answer = explain(api, data)
    classes = page.locator(".controls .class > .choice")
    expect(classes).to_contain_text([each["label"] for each in answer["predictions"]])
    expect(page.locator(".warning")).to_contain_text("fitted to this image alone")

    classes.first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(classes.nth(1)).to_have_attribute("aria-pressed", "true")
    expect(classes.nth(1)).to_be_focused()

    choose_class(page, "tench")
    [weighed] = explain(api, data, target=0, contributions=True)["explanations"]
    expect(page.locator(".sentence h2")).to_have_text(weighed["summary"])
    cards = page.locator(".concept")
    expect(cards).to_contain_text([group["title"] for group in weighed["groups"]])
    expect_loaded(cards.locator(".crop img").first)
    check_access(page)


@pytest.mark.parametrize("brightness", [1, 0.05])
def test_the_overlay_is_the_sheets_on_a_rotated_oblong_photo_however_dark(page, api, brightness):
    upright, exif = picture(3, size=(120, 200)).point(lambda v: v * brightness), Image.Exif()
    exif[0x0112] = 6
    upload(page, encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif))
    choose_class(page, "tench")
    frame = page.locator(".overview .overlay").first
    covered = on_screen(frame)
    page.get_by_label("Opacity").fill("0")
    bare = on_screen(frame)
    size = bare.shape[1::-1]
    assert size[0] / size[1] == pytest.approx(120 / 200, abs=0.01)
    photo = upright.resize(size)
    assert np.quantile(np.abs(bare - photo), 0.8) < 6

    answer = ExplainAnswer(**explain(api, encode(upright), target=0, contributions=True))
    (section,) = sections(answer, None)
    layer = section.tiles[0].layer((384, 640)).resize(size)

    def distance(layer):
        expected = Image.alpha_composite(photo.convert("RGBA"), layer).convert("RGB")
        return np.abs(covered - expected)[4:-4, 4:-4].mean()  # the frame has round corners

    for turn in (Image.Transpose.FLIP_LEFT_RIGHT, Image.Transpose.FLIP_TOP_BOTTOM):
        assert distance(layer) < min(6, distance(layer.transpose(turn)) / 2)
    assert (np.abs(covered - bare).max(axis=2) > 60).mean() > 0.03


def test_a_suggestion_is_accepted_in_both_panels_and_overwrites_nobodys_name(
    page, api, folder, tiny, console
):
    bank = BankStore(folder / "home").open(tiny, "built")
    names = {
        k: Suggestion(name=name, kind="part", confidence=0.8, labelled_by="a test")
        for k, name in enumerate(["fin", "eye", "scale"])
    }
    Suggestions(folder / "home", "tiny", bank).write_names({0: names})
    upload(page, PHOTO)
    page.get_by_label("Compare side by side").check()
    for panel in page.locator(".panel").all():
        choose_class(panel, "tench")
    fin, eye = (button(page, f"Accept “{names[k].name}” for concept {k}") for k in (0, 1))
    expect(fin).to_have_count(2)
    fin.first.click()
    expect(page.locator(".concept h3", has_text="fin")).to_have_count(2)
    expect(fin).to_have_count(0)
    settled(page)

    api.put("/banks/tiny/classes/0/concepts/1", json={"name": "gill"}).raise_for_status()
    eye.first.click()
    expect(page.get_by_role("alert")).to_contain_text("somebody has named it “gill”")
    expect(page.locator(".concept h3", has_text="gill")).to_have_count(2)
    expect_logged(page, console, "409")
    stored = api.get("/banks/tiny/classes/0").json()["concepts"]
    assert [concept["name"] for concept in stored] == ["fin", "gill", None]
    settled(page)
    Suggestions(folder / "home", "tiny", bank).write_names({0: {}})
    for k in (0, 1):
        api.put(f"/banks/tiny/classes/0/concepts/{k}", json={"name": None}).raise_for_status()


def test_a_method_with_one_map_for_all_classes_offers_no_contrast_and_no_stale_download(page):
    upload(page, PHOTO)
    page.get_by_role("button", name="Why not").click()
    expect(page.locator(".sentence h2")).to_contain_text(", not ")
    held = Held(page, "method=rollout")
    page.get_by_label("Method").select_option("rollout")
    expect(button(page, "Download")).to_be_disabled()
    held.let_go()
    expect(page.locator(".sentence")).to_contain_text("a map, and no concepts")
    expect(page.get_by_role("button", name=re.compile("Why not| vs "))).to_have_count(0)
    assert "rollout" in download(page, page, "json").suggested_filename


def test_a_probability_that_changes_with_the_method_is_explained(page, api):
    upload(page, PHOTO)
    answer = explain(api, PHOTO, method="grad_cam")
    before = answer["predictions"][0]["probability"]
    answer["predictions"][0]["probability"] += 0.005
    page.route("**/explain?*grad_cam*", lambda route: route.fulfill(json=answer))
    page.get_by_label("Method").select_option("grad_cam")
    expect(page.get_by_text("different precisions")).to_contain_text(f"had {100 * before:.1f} %")
    page.get_by_label("Method").select_option("saliency")
    expect(page.get_by_text("different precisions")).to_have_count(0)


def test_two_classes_banks_or_methods_stand_side_by_side(page):
    upload(page, PHOTO)
    choose_class(page, "tench")
    page.get_by_label("Compare side by side").check()
    left, right = (page.get_by_role("region", name=name) for name in ("Explanation", "Comparison"))
    choose_class(right, "goldfish")
    tops = page.locator(".panel").evaluate_all("(all) => all.map((panel) => panel.offsetTop)")
    assert tops == tops[:1] * 2

    right.get_by_label("Bank").select_option("bare")
    expect(right.locator(".concept")).to_have_count(2)
    expect(right).to_contain_text("no exemplar pictures")
    right.get_by_label("Method").select_option("grad_cam")
    expect(right.locator(".overlay")).to_have_count(1)
    expect(left.locator(".concept")).to_have_count(3)
    settled(page)
    check_access(page)

    upload(page, encode(picture(6)))
    expect(page.locator(".sentence h2")).to_contain_text(["tench:", "goldfish:"])
    names = [download(page, left, "json"), download(page, right, "json")]
    assert [each.suggested_filename for each in names] == [
        "photo.0-tench.built.tokencx.json",
        "photo.1-goldfish.grad_cam.tokencx.json",
    ]
    right.get_by_label("Format").select_option("coco")
    expect(right.get_by_label("Shape")).to_be_visible()
    expect(right.get_by_label("Regions")).to_be_hidden()
    choose_class(right, "tench")
    expect(right.get_by_label("Format")).to_have_value("coco")


def test_downloads_and_the_curl_call_repeat_the_request(page, tmp_path):
    name = "it's $HOME; a,b.png"
    upload(page, PHOTO, name)
    choose_class(page, "goldfish")

    def saved(format):
        return download(page, page, format).path().read_bytes()

    assert Image.open(io.BytesIO(saved("png"))).format == "PNG"
    assert b"<annotations>" in saved("cvat")
    coco = json.loads(saved("coco"))
    assert (coco["images"][0]["file_name"], coco["categories"][0]["name"]) == (name, "goldfish")

    button(page, "Copy curl call").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    call = page.evaluate("navigator.clipboard.readText()")
    assert ADMIN not in call
    (tmp_path / name).write_bytes(PHOTO)
    environment = os.environ | {"TOKENCX_API_KEY": ADMIN, "no_proxy": "127.0.0.1"}
    subprocess.run(call, shell=True, cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "it's $HOME; a,b.1-goldfish.built.coco.json").read_text()) == coco


def test_the_curl_call_of_a_sample_works_anywhere_or_fails_loudly(page, tmp_path):
    button(page, "Cat").click()
    button(page, "Copy curl call").click()
    call = page.locator(".exports pre").inner_text()

    def run(**variables):
        environment = os.environ | {"no_proxy": "127.0.0.1"} | variables
        return subprocess.run(
            call, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True
        )

    for failed, words in ((run(), "TOKENCX_API_KEY"), (run(TOKENCX_API_KEY="wrong"), "401")):
        assert failed.returncode and words in failed.stderr
        assert list(tmp_path.iterdir()) == []
    assert run(TOKENCX_API_KEY=ADMIN).returncode == 0
    assert [Image.open(path).format for path in tmp_path.iterdir()] == ["PNG"]


def test_a_search_puts_whole_words_first_counts_and_tells_twins_apart(page):
    upload(page, PHOTO)
    search, matches = page.get_by_label("Search any other class"), page.locator(".matches button")
    search.fill("crane")
    expect(page.get_by_text("2 classes match.")).to_be_visible()
    first, second = matches.locator("> span:first-child").all_inner_texts()
    assert first != second
    search.fill("#217")
    expect(matches).to_have_text(["English springer#217"])
    search.fill("car")
    expect(matches.first).to_contain_text(re.compile(r" car#"))
    search.fill("cat")
    search.press("Enter")
    expect(page.locator(".sentence h2")).to_contain_text(re.compile(r"^\w+ cat:"))


def test_a_slow_method_shows_its_cost_and_progress_and_is_cancelled(page, api):
    upload(page, PHOTO)
    method = next(m for m in api.get("/methods").json()["methods"] if m["name"] == "occlusion")
    cost = f"{round(method['passes']):,} passes"
    held = Held(page, "method=occlusion")
    page.get_by_label("Method").select_option(label=f"{method['title']} (slow: {cost})")
    expect(page.locator(".waiting")).to_contain_text(cost)
    expect(page.get_by_role("progressbar")).to_be_visible()
    expect(page.locator(".concept")).to_have_count(0)
    held.wait()
    with page.expect_event("requestfailed"):
        button(page, "Cancel").click()
    expect(button(page, "Run it again")).to_be_focused()


def test_a_method_that_outlasts_a_request_runs_as_a_job(page, api, console):
    upload(page, PHOTO)
    refusal = {"code": "too_slow", "detail": "Send the photo to POST /jobs."}
    page.route("**/explain?*occlusion*", lambda route: route.fulfill(status=422, json=refusal))
    page.get_by_label("Method").select_option("occlusion")
    expect(page.locator(".sentence")).to_contain_text("a map, and no concepts")
    expect_logged(page, console, "422")
    expect(page.get_by_label("Format").locator("option:enabled")).to_have_text(["JSON"])
    expect(button(page, "Copy curl call")).to_be_hidden()
    answer = json.loads(download(page, page, "json").path().read_bytes())
    assert saliency(answer) == pytest.approx(saliency(explain(api, PHOTO, method="occlusion")))
