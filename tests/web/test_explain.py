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
    settled,
    upload,
)
from tokencx_core.exports.pictures import upsample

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
    concepts = sorted(weighed["concepts"], key=lambda each: -each["contribution"])
    cards = page.locator(".concept")
    expect(cards).to_contain_text([f"Concept {each['id']}" for each in concepts])
    expect_loaded(cards.locator(".crop img").first)
    check_access(page)


def test_a_map_dims_the_right_pixels_of_a_rotated_oblong_photo_and_keeps_its_colours(page, api):
    upright, exif = picture(3, size=(120, 200)), Image.Exif()
    exif[0x0112] = 6
    upload(page, encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif))
    choose_class(page, "tench")
    frame = page.locator(".overview .overlay").last
    expect_loaded(frame.locator("img"))

    def screen(opacity):
        page.get_by_label("Opacity").fill(opacity)
        return Image.open(io.BytesIO(frame.screenshot())).convert("RGB")

    def distance(shown, expected):
        return np.quantile(np.abs(np.array(shown, float) - expected), 0.8)  # but for the outline

    bare, covered = screen("0"), screen("100")
    assert bare.width / bare.height == pytest.approx(120 / 200, abs=0.01)
    photo = np.array(upright.resize(bare.size), float)
    assert distance(bare, photo) < 6

    def painted(values):
        return photo * (1 - 0.8 * (1 - upsample(values, covered.size)) ** 2)[..., None]

    expected = saliency(explain(api, encode(upright), target=0))
    assert distance(covered, painted(expected)) < 6
    for wrong in (expected.T, expected[::-1], expected[:, ::-1], np.roll(expected, 1, axis=0)):
        assert distance(covered, painted(wrong)) > 15


@pytest.mark.parametrize(("bank", "power"), [("built", 1), ("bare", 2)])
def test_each_place_carries_its_strongest_concept(page, api, bank, power):
    upload(page, PHOTO)
    page.get_by_label("Bank").select_option(bank)
    choose_class(page, "tench")
    concepts = explain(api, PHOTO, target=0, bank=bank)["explanations"][0]["concepts"]
    active = np.array([each["score"] * np.ravel(each["heatmap"]) ** power for each in concepts])
    ids = [concepts[patch.argmax()]["id"] for patch in active.T]
    second, first = np.sort(active, axis=0)[-2:]
    is_clear = (first > 0.15 * concepts[0]["score"]) & (first > 1.2 * second)
    read = """(canvas) => Array.from({length: 25}, (_, at) => {
        const [x, y] = [at % 5, Math.floor(at / 5)].map((cell) => (cell + 0.5) * canvas.width / 5);
        return [...canvas.getContext("2d").getImageData(x, y, 1, 1).data.slice(0, 3)];
    })"""
    shown = np.array(page.locator(".parts canvas").evaluate(read))
    okabe_ito = np.array([(230, 159, 0), (86, 180, 233), (0, 158, 115)])
    assert len(set(np.array(ids)[is_clear])) > 1
    assert np.abs(shown - okabe_ito[ids])[is_clear].max() < 6


def test_the_numbers_on_a_tall_photo_can_be_read(page):
    upload(page, encode(picture(5, size=(60, 400))))
    choose_class(page, "tench")
    frame = page.locator(".overview .overlay").first
    expect_loaded(frame.locator("img"))
    outer, pin = frame.bounding_box(), frame.locator(".pin").first.bounding_box()
    assert pin["height"] > 18
    assert outer["x"] <= pin["x"] <= outer["x"] + outer["width"] - pin["width"]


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
    answer = json.loads(download(page, page, "json").path().read_bytes())
    assert saliency(answer) == pytest.approx(saliency(explain(api, PHOTO, method="occlusion")))
