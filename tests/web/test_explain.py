import io
import json
import os
import subprocess

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.support import encode, explain, picture, saliency
from tests.web.support import (
    ADMIN,
    MARKUP,
    button,
    check_access,
    choose_class,
    expect_loaded,
    expect_logged,
    settled,
    upload,
)
from tokencx_core.exports.pictures import colour, upsample

PHOTO = encode(picture(5))


def test_a_sample_shows_its_classes_and_concepts_by_keyboard(page, api):
    sample = button(page, "French horn")
    expect_loaded(sample.locator("img"))
    check_access(page)
    sample.press("Enter")
    data = api.get("/static/samples/french-horn.jpg").content
    answer = explain(api, data)
    classes = page.locator(".controls > .choices button")
    expect(classes).to_contain_text([each["label"] for each in answer["predictions"]])
    expect(page.locator(".warning")).to_contain_text("fitted to this image alone")

    classes.first.focus()
    page.keyboard.press("Tab")
    page.keyboard.press("Enter")
    expect(classes.nth(1)).to_have_attribute("aria-pressed", "true")
    expect(classes.nth(1)).to_be_focused()

    choose_class(page, "tench")
    concepts = explain(api, data, target=0)["explanations"][0]["concepts"]
    cards = page.locator(".concept")
    expect(cards).to_contain_text([f"Score {each['score']:.2f}" for each in concepts])
    expect(cards).to_contain_text([f"Share {each['share']:.0%}" for each in concepts])
    expect_loaded(cards.locator(".crop img").first)
    check_access(page)


def test_photos_come_by_drop_and_by_paste_and_their_names_stay_text(page):
    send = """([kind, name, bytes]) => {
        const files = new DataTransfer();
        files.items.add(new File([new Uint8Array(bytes)], name));
        document.body.dispatchEvent(kind === "drop"
            ? new DragEvent(kind, {dataTransfer: files, bubbles: true})
            : new ClipboardEvent(kind, {clipboardData: files, bubbles: true}));
    }"""
    expect(button(page, "Choose photos")).to_be_visible()
    tiff = encode(picture(size=(40, 30)), "TIFF")  # which Chromium itself cannot show
    for kind, name, data, width in (("drop", MARKUP, tiff, 40), ("paste", "b.png", PHOTO, 150)):
        page.evaluate(send, [kind, name, list(data)])
        expect(page.locator(".toolbar .file")).to_have_text(name)
        expect(page.locator(".overview img").first).to_have_js_property("naturalWidth", width)
    button(page, MARKUP).click()
    expect(page.locator(".overview img").first).to_have_js_property("naturalWidth", 40)


def test_the_overlay_sits_on_the_right_pixels_of_a_rotated_oblong_photo(page, api):
    upright, exif = picture(3, size=(120, 200)), Image.Exif()
    exif[0x0112] = 6
    upload(page, encode(upright.transpose(Image.Transpose.ROTATE_90), exif=exif))
    choose_class(page, "tench")
    frame = page.locator(".overview .overlay").first
    expect_loaded(frame.locator("img"))

    def screen(opacity):
        page.get_by_label("Opacity").fill(opacity)
        return Image.open(io.BytesIO(frame.screenshot())).convert("RGB")

    def distance(shown, expected):
        return np.abs(np.array(shown, float) - expected)[8:-8, 8:-8].mean()  # corners are round

    bare, covered = screen("0"), screen("100")
    assert bare.width / bare.height == pytest.approx(120 / 200, abs=0.01)
    photo = np.array(upright.resize(bare.size), float)
    assert distance(bare, photo) < 4

    def painted(values):
        heat = upsample(values, covered.size)
        alpha, grey = (0.5 + 0.5 * heat)[..., None], (photo @ [0.2126, 0.7152, 0.0722])[..., None]
        return alpha * np.array(colour(heat)) + (1 - alpha) * grey

    expected = saliency(explain(api, encode(upright), target=0))
    assert distance(covered, painted(expected)) < 3
    for wrong in (expected.T, expected[::-1], expected[:, ::-1], np.roll(expected, 1, axis=0)):
        assert distance(covered, painted(wrong)) > 10


@pytest.mark.parametrize(("bank", "power"), [("built", 1), ("bare", 2)])
def test_each_patch_carries_its_strongest_concept(page, api, bank, power):
    upload(page, PHOTO)
    page.get_by_label("Bank").select_option(bank)
    choose_class(page, "tench")
    concepts = explain(api, PHOTO, target=0, bank=bank)["explanations"][0]["concepts"]
    active = np.array([each["score"] * np.ravel(each["heatmap"]) ** power for each in concepts])
    ids = [
        str(concepts[patch.argmax()]["id"]) if patch.max() > 0.1 * concepts[0]["score"] else ""
        for patch in active.T
    ]
    assert len(set(ids) - {""}) > 1
    expect(page.locator(".patches > span")).to_have_text(ids)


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
    expect(right).to_contain_text("tokencx banks index FOLDER --model tiny --bank bare")
    right.get_by_label("Method").select_option("grad_cam")
    expect(right.locator(".overlay")).to_have_count(1)
    expect(left.locator(".concept")).to_have_count(3)
    expect(left).to_contain_text("Why “tench”")
    settled(page)
    check_access(page)


def test_downloads_and_the_curl_call_repeat_the_request(page, tmp_path):
    name = "it's $HOME; a,b.png"
    upload(page, PHOTO, name)
    choose_class(page, "goldfish")

    def download(format):
        page.get_by_label("Format").select_option(format)
        with page.expect_download() as saved:
            button(page, "Download").click()
        return saved.value.path().read_bytes()

    assert Image.open(io.BytesIO(download("png"))).format == "PNG"
    assert b"<annotations>" in download("cvat")
    coco = json.loads(download("coco"))
    assert (coco["images"][0]["file_name"], coco["categories"][0]["name"]) == (name, "goldfish")

    button(page, "Copy curl call").click()
    expect(page.get_by_text("Copied.")).to_be_visible()
    call = page.evaluate("navigator.clipboard.readText()")
    assert ADMIN not in call
    (tmp_path / name).write_bytes(PHOTO)
    environment = os.environ | {"TOKENCX_API_KEY": ADMIN, "no_proxy": "127.0.0.1"}
    subprocess.run(call, shell=True, cwd=tmp_path, env=environment, check=True)
    assert json.loads((tmp_path / "it's $HOME; a,b.coco.json").read_text()) == coco


def test_errors_are_told_in_words_and_the_page_goes_on(page, api, console):
    upload(page, b"words")
    expect(page.get_by_role("alert")).to_have_text(
        api.post("/explain", content=b"words").json()["detail"]
    )
    expect_logged(page, console, "415")
    page.context.set_offline(True)
    upload(page, PHOTO)
    expect(page.get_by_role("alert")).to_contain_text("The server cannot be reached")
    expect_logged(page, console, "ERR_INTERNET_DISCONNECTED")
    page.context.set_offline(False)
    upload(page, PHOTO)
    expect(page.locator(".concept").first).to_be_visible()
