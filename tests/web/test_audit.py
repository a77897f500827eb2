import json

import numpy as np
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.web.support import button, check_access, expect_loaded


def test_an_audit_sums_up_each_concept_and_sorts_the_photos_by_any(page, api):
    page.get_by_role("link", name="Audit").click()
    page.get_by_label("Or a folder on the server").fill("photos")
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
        means = [f"{shares[:, k].mean():.0%}", f"{scores[:, k].mean():.2f}"]
        expect(cells).to_have_text([*means, f"{leads} of 6"])
        page.get_by_label("Sort photos by").select_option(f"Concept {k}")
        expect(page.locator(".tile .file")).to_have_text(paths[np.argsort(-scores[:, k])].tolist())
    page.get_by_label("Order").select_option("Smallest share first")
    expect(page.locator(".tile .file")).to_have_text(paths[np.argsort(shares[:, 2])].tolist())
    expect(page.locator(".tile canvas")).to_have_count(6)
    expect_loaded(page.locator(".tile img").first)
    check_access(page)
    page.locator(".tile").first.click()
    expect_loaded(page.get_by_role("dialog").get_by_alt_text("The photo"))


def test_uploads_are_audited_and_concepts_of_single_photos_are_not_compared(page):
    page.goto("/#audit")
    button(page, "Start audit").click()
    expect(page.get_by_role("alert")).to_contain_text("Choose either photos or a folder")
    files = [
        {"name": f"{n}.png", "mimeType": "image/png", "buffer": encode(picture(n))} for n in (1, 2)
    ]
    page.get_by_label("Photos", exact=True).set_input_files(files)
    page.get_by_placeholder("Each photo's prediction").fill("church")
    button(page, "Start audit").click()
    expect(page.get_by_role("heading", name="church 2 photos")).to_be_visible()
    expect(page.get_by_text("no concepts in common")).to_be_visible()
