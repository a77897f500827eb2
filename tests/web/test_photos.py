"""How photos reach the Explain view."""

import io

import pillow_heif
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.web.support import MARKUP, button, expect_logged, settled, upload

PHOTO = encode(picture(5))


def expect_shown(page, width):
    expect(page.locator(".overview img").first).to_have_js_property("naturalWidth", width)


def drop(page, *paths, items=()):
    """Through the browser's own input, as a file manager would."""
    data = {"items": list(items), "files": list(map(str, paths)), "dragOperationsMask": 1}
    session = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        session.send("Input.dispatchDragEvent", {"type": step, "x": 300, "y": 120, "data": data})


def test_photos_come_by_drop_and_by_paste_and_go_by_their_chips(page, tmp_path):
    paste = """(bytes) => {
        const clipboardData = new DataTransfer();
        clipboardData.items.add(new File([new Uint8Array(bytes)], "b.png"));
        document.body.dispatchEvent(new ClipboardEvent("paste", {clipboardData, bubbles: true}));
    }"""
    expect(button(page, "Choose photos")).to_be_visible()
    tiff = encode(picture(size=(40, 30)), "TIFF")  # which Chromium itself cannot show
    (tmp_path / MARKUP).write_bytes(tiff)
    drop(page, tmp_path / MARKUP)
    expect(page.locator(".toolbar .file")).to_have_text(MARKUP)
    expect_shown(page, 40)
    page.evaluate(paste, list(PHOTO))
    expect_shown(page, 150)
    button(page, MARKUP).click()
    expect_shown(page, 40)

    button(page, f"Remove {MARKUP}").click()
    expect_shown(page, 150)
    button(page, "Remove b.png").click()
    expect(page.locator(".panel")).to_be_hidden()


def test_what_is_no_photo_is_refused_in_plain_words(page, console, tmp_path):
    pillow_heif.from_pillow(picture(size=(400, 300))).save(whole := io.BytesIO())
    heic = whole.getvalue()
    files = {
        "empty.jpg": (b"", "empty.jpg is empty."),
        "clip.mp4": (b"\0" * 100, "clip.mp4 is a video."),
        "notes.json": (b'{"a": 1}', "is not an image"),
        "cut.heic": (heic[: len(heic) // 2], "damaged or cut short"),
    }
    expect(button(page, "Choose photos")).to_be_visible()
    drop(page, tmp_path)
    expect(page.get_by_role("alert")).to_contain_text(f"{tmp_path.name} is a folder")
    drop(page, items=[{"mimeType": "text/uri-list", "data": "https://example.org/a.jpg"}])
    expect(page.get_by_role("alert")).to_contain_text("That was an address")
    for name, (data, words) in files.items():
        (tmp_path / name).write_bytes(data)
        drop(page, tmp_path / name)
        expect(page.get_by_role("alert").filter(has_text=words)).to_be_visible()
    expect_logged(page, console, "415")
    expect_logged(page, console, "422")
    upload(page, PHOTO)
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_shown(page, 150)


def test_a_sample_is_not_taken_for_a_file_of_its_name(page):
    upload(page, PHOTO, "cat.jpg")
    button(page, "Cat").click()
    expect(button(page, "cat.jpg (sample)")).to_have_attribute("aria-pressed", "true")
    settled(page)
    expect(page.locator(".overview img").first).not_to_have_js_property("naturalWidth", 150)
    button(page, "cat.jpg").click()
    expect_shown(page, 150)
