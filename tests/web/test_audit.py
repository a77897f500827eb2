import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api.support import encode, make_bank, picture
from tests.web.support import (
    as_files,
    button,
    check_access,
    expect_loaded,
    expect_logged,
    finished,
)


def explained(api, folder="photos", **options):
    return finished(api, api.post("/jobs", json={"folder": folder, "target": "tench"} | options))


@pytest.fixture(scope="module")
def job(api):
    return explained(api)


def test_an_audit_sums_up_each_concept_and_sorts_the_photos_by_any(page, api):
    page.goto("/#audit?task=explain")
    page.get_by_label("Or a folder on the server").fill("photos/")
    expect(page.locator("datalist option")).to_have_count(2)
    expect(page.locator("datalist option").first).to_have_attribute("value", "photos/0")
    page.get_by_label("Or a folder on the server").fill(" photos ")
    page.get_by_placeholder("Each photo's prediction").fill("tench")
    button(page, "Start audit").click()
    expect(page.get_by_role("heading", name="tench 6 photos")).to_be_visible()
    page.get_by_text("1 photo could not be used").click()
    expect(page.get_by_role("listitem")).to_contain_text("1/broken.jpg")

    lines = api.get(f"/jobs/{page.url.partition('job=')[2]}/results").text.splitlines()
    found = {
        result["path"]: sorted(result["explanations"][0]["concepts"], key=lambda each: each["id"])
        for result in map(json.loads, lines)
        if "error" not in result
    }
    paths = np.array(list(found))
    shares, scores = (
        np.array([[each[measure] for each in concepts] for concepts in found.values()])
        for measure in ("share", "score")
    )
    for k in range(3):
        cells = page.get_by_role("row", name=f"Concept {k}").get_by_role("cell")
        leads = (scores.argmax(axis=1) == k).sum()
        means = [f"{100 * shares[:, k].mean():.0f} %", f"{scores[:, k].mean():.2f}"]
        expect(cells).to_have_text([*means, f"{leads} of 6"])
        page.get_by_label("Sort photos by").select_option(str(k))
        expect(page.locator(".tile .path")).to_have_text(paths[np.argsort(-scores[:, k])].tolist())
    page.get_by_label("Order").select_option("Smallest share first")
    expect(page.locator(".tile .path")).to_have_text(paths[np.argsort(shares[:, 2])].tolist())
    expect(page.locator(".tile .layer")).to_have_count(6)
    expect_loaded(page.locator(".tile img").first)
    check_access(page)
    page.locator(".tile").first.click()
    expect_loaded(page.get_by_role("dialog").get_by_alt_text("The photo"))
    address = page.url
    page.go_back()
    expect(page.get_by_role("dialog")).to_have_count(0)
    assert page.url == address

    page.reload()
    expect(page.locator(".tile .path")).to_have_text(paths[np.argsort(shares[:, 2])].tolist())


def test_uploads_make_one_job_and_show_though_the_bank_lacks_their_class(page, api):
    page.goto("/#audit?task=explain")
    button(page, "Start audit").click()
    expect(page.get_by_role("alert")).to_contain_text("Choose either photos or a folder")
    photos = {f"{'a-long-name-' * 5}{n}.png": encode(picture(n)) for n in (1, 2)}
    page.get_by_label("Photos", exact=True).set_input_files(as_files(photos))
    page.get_by_placeholder("Each photo's prediction").fill("church")
    before = len(api.get("/jobs", params={"limit": 1000}).json()["jobs"])
    button(page, "Start audit").dblclick()
    expect(page.get_by_role("heading", name="church 2 photos")).to_be_visible()
    assert len(api.get("/jobs", params={"limit": 1000}).json()["jobs"]) == before + 1
    expect(page.get_by_text("no concepts in common")).to_be_visible()
    names = page.locator(".tile .path")
    expect(names).to_have_text(list(photos))
    assert names.first.evaluate("(name) => name.scrollWidth <= name.clientWidth")
    expect_loaded(page.locator(".tile img").first)
    expect(page.locator(".tile .layer")).to_have_count(2)

    job = f"/jobs/{page.url.partition('job=')[2]}"
    expect(page.get_by_text("This job expires on")).to_contain_text("results and uploads")
    button(page, "Delete it now").click()
    button(page, "Delete it").click()
    expect(page.get_by_role("heading", name="church 2 photos")).to_have_count(0)
    assert api.get(job).status_code == 404


def test_concepts_of_one_name_are_told_apart_in_the_sort(page, api):
    concepts = [f"/banks/tiny/classes/0/concepts/{k}" for k in range(3)]
    for concept in concepts:
        api.put(concept, json={"name": "fin"}).raise_for_status()
    page.goto(f"/#audit?job={explained(api)}")
    menu = page.get_by_label("Sort photos by")
    expect(menu).to_be_visible()
    assert sorted(menu.locator("option").all_inner_texts()) == [
        f"Concept {k}: fin" for k in range(3)
    ]
    for concept in concepts:
        api.put(concept, json={"name": None}).raise_for_status()


def test_each_job_names_its_bank_its_class_and_how_it_ended(page, api, job):
    slow = api.post("/jobs", json={"folder": "photos", "method": "lime"}).json()["id"]
    api.delete(f"/jobs/{slow}").raise_for_status()
    other = explained(api, bank="bare", target="goldfish")
    page.goto(f"/#audit?job={job}")
    expect(page.locator(".subject")).to_have_text("photos model tiny, bank built, class tench")
    menu = page.get_by_label("Job")
    expect(menu.locator(f"[value='{slow}']")).to_contain_text("photos (cancelled)")
    expect(menu.locator(f"[value='{other}']")).to_contain_text("bank bare, class goldfish")
    menu.select_option(other)
    expect(page.locator(".subject")).to_have_text("photos model tiny, bank bare, class goldfish")


def test_an_unknown_job_shows_only_its_error(page, job, console):
    page.goto(f"/#audit?job={job}")
    expect(page.locator(".tile").first).to_be_visible()
    page.goto(f"/#audit?job={'0' * 32}")
    expect(page.get_by_role("alert")).to_have_text("That job does not exist. It may have expired.")
    expect(page.get_by_text("finished")).to_have_count(0)
    expect(page.locator(".tile, .subject")).to_have_count(0)
    expect_logged(page, console, "404")


def test_a_replaced_file_gets_a_warning_and_not_the_old_map(page, api, folder):
    photos = shutil.copytree(folder / "root" / "photos" / "0", folder / "root" / "changing")
    id = explained(api, "changing")
    (photos / "1.jpg").write_bytes(encode(picture(9), "JPEG"))
    page.goto(f"/#audit?job={id}")
    changed = page.locator(".tile", has_text="has changed since the job")
    expect(changed.locator(".path")).to_have_text(["1.jpg"])
    expect(page.locator(".tile .layer")).to_have_count(2)
    expect(changed.locator(".layer")).to_have_count(0)


def test_a_jobs_photos_become_exemplars_and_its_link_never_leads_to_another_bank(
    page, api, folder, tiny
):
    home = folder / "home"
    make_bank(home, tiny, "brief", rank=2, activate=False)
    id = explained(api, bank="brief")
    page.goto(f"/#audit?job={id}")
    button(page, "Use these photos as exemplars of brief").click()
    page.get_by_role("link", name="See the exemplars").click()
    expect_loaded(page.locator(".crop img").first)
    expect(page.get_by_text("The exemplars come from your own photos")).to_be_visible()

    for rank in (None, 3):  # it is removed, and then another takes its name
        shutil.rmtree(home / "banks" / "tiny" / "brief", ignore_errors=True)
        if rank:
            make_bank(home, tiny, "brief", rank=rank, activate=False)
        page.goto(f"/#audit?job={id}")
        page.get_by_role("link", name="Name these concepts").click()
        expect(page.get_by_role("alert")).to_contain_text("That bank no longer exists")
        expect(button(page, "Save")).to_have_count(0)


def test_the_class_outlasts_a_reload_and_a_long_name_leaves_the_figures_in_view(page, api):
    id = explained(api, target=["tench", "goldfish", *map(str, range(2, 10))])
    naming = "/banks/tiny/classes/1/concepts/2"
    api.put(naming, json={"name": "n" * 100}).raise_for_status()
    page.set_viewport_size({"width": 800, "height": 390})
    page.goto(f"/#audit?job={id}")
    page.get_by_role("button", name="goldfish").click()
    page.reload()
    expect(page.get_by_role("heading", name="goldfish 6 photos")).to_be_visible()
    api.put(naming, json={"name": None}).raise_for_status()

    page.set_viewport_size({"width": 390, "height": 800})  # the phone is turned
    expect(page.get_by_role("row", name="n" * 100)).to_be_visible()
    fits = "(box) => box.scrollWidth <= box.clientWidth && box.scrollHeight <= box.clientHeight"
    assert page.locator(".scrolls").evaluate(fits)
    assert all(row.evaluate(fits) for row in page.locator(".long .choice").all())
