"""The page with a model that crops, its own labels, a bank for all photos and saved concepts."""

import json

from playwright.sync_api import expect

from tests.api.support import encode
from tests.labeling import own
from tests.web.marks import assert_on_the_mark
from tests.web.support import button, check_access, settled, upload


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
    expect(page.get_by_text("21 of 100 are present in this photo")).to_be_visible()
    names = [f"concept {k}" for k in (42, *range(20))]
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
    page.get_by_label("Sort photos by").select_option(label="Concept 42")
    assert_on_the_mark(page.locator(".tile .overlay").first, own.RED)


def test_two_models_stand_side_by_side_on_one_photo(own_page):
    page = own_page
    upload(page, own.turned())
    page.get_by_label("Compare side by side").check()
    left, right = (page.get_by_role("region", name=name) for name in ("Explanation", "Comparison"))
    right.get_by_label("Second model").select_option("bare")
    expect(page.locator(".panel > .model")).to_have_text(["own", "bare"])
    expect(right.locator(".sentence h2")).to_contain_text("this photo:")
    expect(left.locator(".sentence h2")).to_contain_text(f"{own.FIRST}:")
    settled(page)


def test_a_bank_follows_the_model_and_a_link_finds_the_model_of_its_bank(own_page):
    page = own_page
    page.get_by_role("link", name="Banks").click()
    search, model = page.get_by_label("Search classes and concepts"), page.get_by_label("Model")
    search.fill("2020")
    search.press("Enter")
    expect(page.get_by_role("heading", name="2020")).to_be_visible()
    model.select_option("bare")
    expect(page.get_by_role("heading", name="all photos")).to_be_visible()
    expect(search).to_have_value("")

    page.goto("/#banks?bank=classes&class=4")
    expect(page.get_by_role("heading", name="a-b")).to_be_visible()
    expect(model).to_have_value("own")
    expect(page.get_by_role("alert")).to_have_count(0)
