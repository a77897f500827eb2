"""The page with a model that crops, its own labels, a bank for all photos and saved concepts."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.api.support import encode
from tests.labeling import own
from tests.web.support import button, check_access, expect_loaded, upload

INSIDE = np.add(own.VIEW, (6, 6, -6, -6))


def assert_on_the_mark(frame, box):
    """The outline of the map is centred on the mark, and what was not seen is pale."""
    expect_loaded(frame.locator("img"))
    expect(frame.locator("canvas")).to_have_count(1)
    shown = np.array(
        Image.open(io.BytesIO(frame.screenshot())).convert("RGB").resize(own.SIZE), int
    )
    rows, columns = np.nonzero((shown.max(axis=2) > 110) & own.pixels_of(INSIDE))
    centre = [(box[0] + box[2]) / 2, (box[1] + box[3]) / 2]
    assert [columns.mean(), rows.mean()] == pytest.approx(centre, abs=10)
    assert shown[120, 520].min() > 170 > shown[70, 290].max()


def test_maps_lie_on_the_marks_and_labels_stay_text(own_page):
    page = own_page
    upload(page, own.turned())
    expect(page.locator(".sentence h2")).to_contain_text(f"{own.FIRST}:")
    expect(page.locator(".controls .class > .choice")).to_contain_text([own.FIRST, "1: twin"])
    expect(page.get_by_text("The model crops")).to_be_visible()
    assert_on_the_mark(page.locator(".overview .overlay").last, own.RED)

    page.get_by_role("checkbox", name=own.SAVED).check()
    assert_on_the_mark(page.locator(".concept", has_text=own.SAVED).locator(".overlay"), own.GREEN)
    page.get_by_label("Format").select_option("coco")
    with page.expect_download() as saved:
        button(page, "Download").click()
    categories = json.loads(saved.value.path().read_bytes())["categories"]
    assert [each["name"] for each in categories] == [own.FIRST, own.SAVED]

    page.get_by_label("Bank").select_option("all")
    expect(page.locator(".sentence h2")).to_contain_text("this photo:")
    expect(page.locator(".controls .fixed")).to_have_count(2)
    expect(page.get_by_label("Search any other class")).to_be_hidden()
    check_access(page)


def test_a_bank_for_all_shows_the_strongest_concepts_and_the_rest_on_demand(own_page):
    page = own_page
    page.get_by_label("Model").select_option("bare")
    upload(page, own.turned())
    expect(page.get_by_text("21 of 100 are active here")).to_be_visible()
    names = [f"Concept {k}" for k in (42, *range(20))]
    for shown in (8, 16):
        expect(page.locator(".concept h3 bdi")).to_have_text(names[:shown])
        button(page, "Show more concepts").click()
    expect(page.locator(".concept h3 bdi")).to_have_text(names)
    expect(button(page, "Show more concepts")).to_be_hidden()
    expect(page.get_by_role("heading", name="Top classes")).to_be_hidden()


def test_an_audit_is_sorted_by_a_saved_concept(own_page):
    page = own_page
    page.get_by_label("Model").select_option("bare")
    page.get_by_role("link", name="Audit").click()
    expect(button(page, "Start audit")).to_be_visible()
    expect(page.get_by_placeholder("Each photo's prediction")).to_be_hidden()
    files = [
        {"name": f"{part}.png", "mimeType": "image/png", "buffer": encode(own.marked(part))}
        for part in (0.3, 1.0, 0.9)
    ]
    page.get_by_label("Photos", exact=True).set_input_files(files)
    page.get_by_role("checkbox", name=own.SAVED).check()
    button(page, "Start audit").click()
    expect(page.get_by_role("heading", name="all photos 3 photos")).to_be_visible()
    expect(page.locator(".tile .path")).to_have_text(["0.3.png", "0.9.png", "1.0.png"])
    expect(page.get_by_role("row", name=own.SAVED)).to_contain_text("1 of 3")
    page.get_by_label("Order").select_option("Highest peak first")
    expect(page.locator(".tile .path")).to_have_text(["1.0.png", "0.9.png", "0.3.png"])
    assert_on_the_mark(page.locator(".tile .overlay").first, own.GREEN)

    rows = page.locator("tbody tr")
    expect(rows).to_have_count(1 + 8)
    expect(rows.nth(1)).to_contain_text("Concept 42")
    check_access(page)
    button(page, "Show all 100 concepts").click()
    expect(rows).to_have_count(1 + 100)
    page.get_by_label("Sort photos by").select_option("Concept 42")
    assert_on_the_mark(page.locator(".tile .overlay").first, own.RED)
