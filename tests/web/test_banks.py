import json
import re
import shutil
import time
from typing import get_args

import pytest
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.web.support import (
    MARKUP,
    Held,
    button,
    check_access,
    choose_class,
    expect_loaded,
    expect_logged,
    upload,
)
from tokencx_core.jobs.store import JobRecord, Jobs
from tokencx_core.recipes import DEFAULT_RECIPE, RecipeName


def test_a_class_is_found_and_a_crop_opens_its_photo(page, api):
    page.get_by_role("link", name="Banks").click()
    page.get_by_label("Search classes and concepts").fill("goldf")
    expect(page.locator("a.choice")).to_have_text(["goldfish#1", "goldfinchnot in bank"])
    page.get_by_role("link", name="goldfish").click()
    expect(page.get_by_role("heading", name="goldfish")).to_be_visible()
    fit = api.get("/banks/tiny/classes/1").json()["diagnostics"]["explained_variance"]
    expect(page.locator(".facts")).to_contain_text(f"explained variance{100 * fit:.1f} %")
    crop = page.locator(".crop").first
    expect_loaded(crop.locator("img"))
    check_access(page)

    crop.press("Enter")
    exemplar = api.get("/banks/tiny/classes/1/exemplars").json()["exemplars"][0]
    dialog = page.get_by_role("dialog", name=exemplar["rel_path"])
    expect_loaded(dialog.locator("img"))
    expect(dialog.locator("img")).to_have_js_property("naturalWidth", 150)
    photo, box = (dialog.locator(part).bounding_box() for part in ("img", ".box"))
    x, y = box["x"] - photo["x"], box["y"] - photo["y"]
    shown = [150 * edge / photo["width"] for edge in (x, y, x + box["width"], y + box["height"])]
    assert shown == pytest.approx(exemplar["box"], abs=1)
    check_access(page)
    page.keyboard.press("Escape")
    expect(crop).to_be_focused()


def test_a_name_stays_text_and_reaches_the_search_the_answers_and_the_exports(page):
    upload(page, encode(picture()))
    choose_class(page, "goldfish")
    page.get_by_role("link", name="Name these concepts").click()
    page.get_by_label("Name of concept 1").fill("  ")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Type a name first.")).to_be_visible()
    page.get_by_label("Name of concept 1").fill(MARKUP)
    page.keyboard.press("Enter")
    expect(page.get_by_role("heading", name=MARKUP)).to_be_visible()
    expect(page.get_by_text("Saved.")).to_be_visible()
    page.keyboard.type(" and more")
    expect(page.get_by_text("Saved.")).to_have_count(0)

    page.get_by_role("link", name="tench").click()
    page.get_by_label("Search classes and concepts").fill("ONERROR")
    expect(page.locator("a.found")).to_have_text([f"goldfish, concept 1{MARKUP}"])
    page.keyboard.press("Enter")
    expect(page.locator(".sought").get_by_role("heading", name=MARKUP)).to_be_visible()

    page.get_by_role("link", name="Explain", exact=True).click()
    expect(page.locator(".concept").get_by_role("heading", name=MARKUP)).to_be_visible()
    page.get_by_label("Format").select_option("coco")
    page.get_by_label("Regions").select_option("concepts")
    with page.expect_download() as saved:
        button(page, "Download").click()
    assert any(
        MARKUP in each["name"] for each in json.loads(saved.value.path().read_bytes())["categories"]
    )


def test_a_build_is_started_once_watched_across_a_reload_and_activated(page, api, folder, console):
    photos = shutil.copytree(folder / "root" / "photos", folder / "root" / "three")
    (photos / "church").mkdir()
    (photos / "church" / "broken.jpg").write_bytes(b"not a photo")
    page.goto("/#banks")
    expect(page.get_by_label("Recipe").locator("option")).to_have_count(len(get_args(RecipeName)))
    expect(page.get_by_label("Recipe")).to_have_value(DEFAULT_RECIPE)
    page.get_by_label("Folder", exact=True).fill("elsewhere")
    page.get_by_label("New bank's name").fill("new")
    page.get_by_label("Concepts a class").fill("2")
    button(page, "Start build").click()
    expect(page.get_by_role("alert")).to_contain_text("not a folder under TOKENCX_IMAGE_ROOTS")
    expect_logged(page, console, "422")

    page.get_by_label("Folder").fill("three ")
    held = Held(page, r"/jobs/\w+$")
    button(page, "Start build").dblclick()
    held.wait()
    held.routes.clear()  # the reload ends those requests
    page.reload()
    typed = page.get_by_label("Name of concept 0")
    typed.fill("half a na")
    held.let_go()
    expect(page.get_by_text("Build of new for tiny finished")).to_be_visible()
    assert [job["bank"] for job in api.get("/jobs").json()["jobs"]].count("new") == 1
    expect(page.get_by_text("2 photos could not be used")).to_be_visible()
    expect(page.locator(".warning")).to_contain_text(re.compile("church.* left out"))
    expect(button(page, "Activate new")).to_be_visible()
    expect(typed).to_have_value("half a na")
    expect(typed).to_be_focused()
    button(page, "Activate new").click()
    expect(page.get_by_text("Activated new")).to_be_visible()
    assert api.get("/models").json()["models"][0]["active_bank"] == "new"
    expect(page.locator("article.named")).to_have_count(2)
    page.get_by_role("link", name="See its concepts").first.click()
    expect(page.get_by_label("Name of concept 0")).to_be_in_viewport()

    page.locator("[data-key=bank]").select_option("built")
    button(page, "Activate").click()
    expect(page.get_by_text("Active", exact=True)).to_be_visible()
    assert api.get("/models").json()["models"][0]["active_bank"] == "built"
    expect(page.get_by_text("Activated new")).to_have_count(0)


def test_a_place_bank_for_all_is_built_and_its_concepts_are_ranked_and_named(page, api):
    page.goto("/#banks")
    page.get_by_label("Kind").select_option("place")
    page.get_by_label("Folder", exact=True).fill("photos")
    page.get_by_label("New bank's name").fill("places")
    page.get_by_label("Concepts a class").fill("26")
    page.get_by_label("Scope").select_option("all")
    button(page, "Start build").click()
    button(page, "Activate places").click()
    expect(page.get_by_role("heading", name="all photos")).to_be_visible()
    expect(page.locator(".classes")).to_have_count(0)
    concepts = api.get("/banks/tiny/classes/-1").json()["concepts"]
    top = max(concepts, key=lambda concept: concept["importance"])
    first = page.locator("article.named").first
    expect(first).to_contain_text(f"importance {top['importance']:.3f}")
    first.get_by_label(f"Name of concept {top['id']}").fill("sky")
    page.keyboard.press("Enter")
    expect(first.get_by_role("heading", name="sky")).to_be_visible()
    expect(page.locator("article.named")).to_have_count(25)
    button(page, "Show more concepts").click()
    expect(page.locator("article.named")).to_have_count(26)


def test_only_this_models_builds_are_listed_and_one_with_no_names_can_be_activated(
    own_page, tmp_path
):
    page, said = own_page, "all is built, with no names. The hub refused."
    for at, (model, bank) in enumerate([("own", "classes"), ("own", "all"), ("bare", "all")]):
        record = JobRecord(
            created_at=time.time() + at,
            kind="build",
            model=model,
            bank=bank,
            options={"name": bank},
            folder="f",
        )
        record.notes = [said] if bank == "all" else []
        (job := Jobs(tmp_path).new()).submit(record)
        job.end("finished")
    page.get_by_role("link", name="Banks").click()
    builds = page.get_by_role("region", name="Build a bank")
    expect(builds.get_by_text("Build of")).to_have_text(
        ["Build of all for own finished.", "Build of classes for own finished."]
    )
    expect(builds.get_by_text(said)).to_be_visible()
    expect(button(builds, "Activate all")).to_be_visible()
