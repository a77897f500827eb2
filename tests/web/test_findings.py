"""An audit's findings, and a repair: real ones on a planted model, and some with known results."""

import json
import shutil
from datetime import UTC, datetime

import numpy as np
import pytest
from playwright.sync_api import expect

from tests.api.support import encode, picture
from tests.labeling import own
from tests.web.support import (
    MARKUP,
    button,
    check_access,
    expect_loaded,
    expect_logged,
    finished,
    real_server,
    settled,
    tab,
    upload,
    waiting_job,
)
from tests.worker.features.concept_test import planted
from tokencx_bank_store import BankStore
from tokencx_core.catalog import model_folder
from tokencx_core.jobs.photos import write_stamps
from tokencx_core.jobs.store import JobRecord, Jobs
from tokencx_core.schemas import audit as audits
from tokencx_core.settings import Settings

CROP = f"{audits.PICTURES}/suspect-0-0.jpg"
RUN = {"model": "own", "bank": "classes", "fingerprint": "0", "precision": "exact", "seed": 0}


def rate(count, photos=16):
    return {"count": count, "photos": photos, "value": count / photos, "interval": (0.1, 0.9)}


def example(path, predicted="2020"):
    return {"path": path, "label": "2020", "predicted": predicted, "picture": CROP}


def style_slice():
    def side(name, label, path):
        words = {"description": MARKUP if name == "kind A" else None, "classes": [label]}
        return {"name": name, "photos": 16, "examples": [example(path)] * 6, **words}

    return audits.Slice(
        source="appearance",
        title="the overall appearance",
        strength="strong",
        summary="The model follows the style.",
        findings=["Cross-validation agrees."],
        sides=[side("kind A", "2020", "a.png"), side("kind B", "a-b", "b.png")],
        separation=4,
        accuracy_with=rate(15),
        accuracy_against=rate(2),
        groups=[
            {"label": "2020", "group": "kind A", "accuracy": rate(15)},
            {"label": "2020", "group": "kind B", "accuracy": rate(2), "is_against": True},
        ],
        against=["b.png"],
        against_examples=[example("b.png", "a-b")],
    )


def suspect(strength, concepts):
    signs = dict.fromkeys(audits.Signs.model_fields, 0.5)
    return audits.Suspect(
        class_id=0,
        label=own.FIRST,
        concepts=concepts,
        name=None,
        suggested_name=MARKUP,
        crops=[CROP],
        suspicion=0.9,
        strength=strength,
        reasons=["It keeps to one place."],
        findings=["Pasted on others, it flips 3 of 4."],
        signs=signs,
        accuracy=dict.fromkeys(audits.Accuracies.model_fields),
        photos=["b.png"],
    )


def finish_audit(job, home):
    files = [home / "photos" / name for name in ("a.png", "b.png")]
    (job.out / audits.PICTURES).mkdir(parents=True)
    picture().save(job.out / CROP)
    job.write_paths(map(str, files))
    write_stamps(job, files)
    said = {"class_id": 3, "label": "2020", "predicted_id": 0, "probability": 0.93}
    pull = {"concepts": [0, 1], "name": None, "share": 1, "contribution": 2.14, "suspect": 0}
    wrong = {"index": 1, "path": "b.png", "predicted": "a-b", "correct": False, "pulled_by": [pull]}
    right = {"index": 0, "path": "a.png", "predicted": "2020", "correct": True}
    audit = audits.Audit(
        **RUN,
        bank_sha256=BankStore(home).open(own.OWN, "classes").sha256,
        created_at=datetime.now(UTC),
        source="photos",
        status="shortcut",
        verdict="The model is right on 13 % of the photos that go against the style.",
        findings=[{"kind": "slice", "index": 0}, {"kind": "suspect", "index": 0}],
        next_steps=[{"text": "Repair it.", "command": "tokencx repair"}],
        checked=["The style was checked."],
        slices=[style_slice()],
        data={
            "near_duplicates": [["a.png", "b.png"]],
            "duplicate_examples": [[example("a.png"), example("b.png")]],
            "leaks": [{"splits": ["train", "test"], "photos": ["a.png", "b.png"]}],
            "doubtful_labels": [
                {"path": "b.png", "label": "2020", "suggested": "a-b", "doubt": 1, "picture": CROP}
            ],
        },
        warnings=[],
        accuracy=rate(1),
        classes=[{"class_id": 3, "label": "2020", "accuracy": rate(1)}],
        confusion=[{"label": "2020", "predicted": "a-b", "photos": 3}],
        photos=[said | wrong, said | right],
        suspects=[suspect("strong", [0, 1]), suspect("weak", [1])],
    )
    (job.out / audits.AUDIT_FILE).write_text(audit.model_dump_json())
    (job.out / audits.TABLE_FILE).write_text("path\n")
    job.end("finished")


def audited(page, home):
    """Starts an audit on the page, and does the build worker's part."""
    (home / "photos").mkdir()
    for name in ("a.png", "b.png"):
        picture().save(home / "photos" / name)
    page.get_by_role("link", name="Audit").click()
    page.get_by_label("Folder on the server").fill("photos")
    button(page, "Start audit").dblclick()
    job, record = waiting_job(page, home)
    assert (record.kind, record.bank) == ("audit", None)
    expect(page.get_by_text("Audit queued.")).to_be_visible()
    finish_audit(job, home)
    expect(page.get_by_role("heading", name="Shortcut found")).to_be_visible()
    return job


def region(page, name):
    return page.get_by_role("region", name=name, exact=True)


def test_an_audit_opens_with_its_finding_the_photos_of_both_kinds_and_one_chart(own_page, tmp_path):
    page = own_page
    audited(page, tmp_path)
    leading = region(page, "Leading finding")
    expect(leading.locator(".side > p")).to_contain_text([f"to be {MARKUP}.", "call “a-b”."])
    expect_loaded(leading.locator(".side img").last)
    expect(leading.locator("figcaption")).to_have_text(["2020, taken for a-b"])
    expect(page.locator(".chart")).to_have_count(1)
    expect(leading.locator("tbody tr")).to_have_text(
        ["2020, kind A94 % 15 of 16", "2020, kind B (against)13 % 2 of 16"]  # a half rounds up
    )
    expect(region(page, "The data").get_by_role("heading", level=3)).to_contain_text(
        ["Leaks between splits: 1", "2 photos in 1 group", "may be wrong: 1"]
    )

    card = region(page, "Other leads").get_by_role("article")
    expect(card.get_by_role("heading", level=3)).to_have_text(
        [f"Suspect 1: concepts 0 and 1 of {own.FIRST}"]
    )
    expect(card).to_contain_text(f"It looks like “{MARKUP}” (model-labelled).")
    expect(card.get_by_role("listitem")).to_contain_text(["one place", "flips 3 of 4"])
    expect_loaded(card.locator(".crop img"))
    card.get_by_text("Photos that show it (1)").click()
    expect(card.locator(".tile .path")).to_have_text(["b.png"])
    errors = region(page, "Errors in photos")
    expect(errors.get_by_role("cell")).to_have_text(
        ["6 % (1 of 16; 95 % CI 10 to 90 %)", "a-b (3)"]
    )
    errors.get_by_text("1 error, the most confident first").click()
    expect(errors.locator(".tile")).to_have_text(
        ["b.png2020, taken for a-b (93 %). Pulled by concepts 0 and 1 (+2.1 logits, suspect 1)."]
    )
    expect_loaded(errors.locator(".tile img"))
    with page.expect_download() as saved:
        button(page, "Download the table of photos").click()
    assert saved.value.path().read_text() == "path\n"
    page.get_by_text("Weak leads (1)").click()
    button(page, "Repair slice 1").click()
    check_access(page)


def test_an_audit_follows_a_renaming_and_outlasts_its_model(own_page, tmp_path, console):
    page = own_page
    audited(page, tmp_path)
    page.get_by_role("link", name="Name these concepts").click()
    page.get_by_label("Name of concept 1").fill("date stamp")
    page.keyboard.press("Enter")
    expect(page.get_by_text("Saved.")).to_be_visible()
    page.go_back()
    expect(page.get_by_role("heading", name="Suspect 1: “date stamp”")).to_be_visible()
    expect(page.get_by_text("It looks like")).to_have_count(0)

    shutil.rmtree(model_folder(tmp_path, "own"))
    page.reload()
    expect(page.get_by_role("heading", name="Shortcut found")).to_be_visible()
    expect(page.get_by_role("alert")).to_have_count(0)
    expect_logged(page, console, "404")


def test_any_finding_is_repaired_and_a_repair_of_the_first_release_still_opens(
    own_page, tmp_path, console
):
    page = own_page
    audit = audited(page, tmp_path)
    button(page, "Repair suspect 1").click()
    page.get_by_label("New model's name").fill("own")
    button(page, "Start repair").click()
    expect(page.get_by_role("alert")).to_contain_text("give the new model another")
    expect_logged(page, console, "422")
    page.get_by_label("New model's name").fill("mended")
    button(page, "Start repair").dblclick()
    job, record = waiting_job(page, tmp_path)
    assert (record.kind, record.folder) == ("repair", str(tmp_path.resolve() / "photos"))
    assert {"audit_job": audit.id, "finding": 2, "name": "mended"}.items() <= record.options.items()

    pasted = {
        "slice": "pasted",
        "photos": "With it pasted on",
        "before": rate(1),
        "after": rate(16),
    }
    stored = RUN | {
        "format_version": 1,
        "new_model": "bare",
        "removed": [{"class_id": 3, "label": "2020", "concepts": [1], "photos": 9}],
        "summary": "It no longer leans on it.",
        "warnings": ["One class got worse."],
        "accuracy": [pasted],
        "classes": [],
        "next_step": "Serve it.",
    }
    job.out.mkdir()
    (job.out / "results.json").write_text(json.dumps(stored))
    job.end("finished")
    expect(region(page, "Verdict")).to_contain_text("Cannot tell")  # it was judged on pastes
    expect(region(page, "Verdict")).to_contain_text("concept 1 of 2020")
    expect(page.locator(".warning")).to_have_text("One class got worse.")
    page.get_by_text("On edited photos").click()
    expect(page.locator(".pair > span > strong")).to_have_text(["6 %", "100 %"])


@pytest.fixture
def planted_page(browser, console, tmp_path):
    """The model takes a mark for the class `marked`. In `production` the other class has it."""
    rng, spec, home = np.random.default_rng(0), planted.SPECS["vit"], tmp_path / "home"
    planted.install(home, spec, planted.trained(spec, seed=0, unused=0))

    def scenes(marked, bare):
        return [*planted.scenes(rng, marked, used=1)[0], *planted.scenes(rng, bare)[0]]

    planted.write_photos(tmp_path / "seen", {"marked": scenes(24, 6), "plain": scenes(0, 30)})
    planted.write_photos(tmp_path / "production", {"marked": scenes(0, 20), "plain": scenes(18, 2)})
    settings = Settings(home=home, models=(spec.name,), device="cpu", image_roots=(tmp_path,))
    with (
        real_server(settings) as api,
        tab(browser, str(api.base_url).rstrip("/"), console) as page,
    ):
        yield page, api


def said_in(page, report):
    """The report's headings and sentences that are not folded away, in their order."""
    read = """() => [...document.querySelectorAll("h2, h3, p, li, figcaption")]
        .filter((each) => !each.closest("details"))
        .map((each) => {
            for (const aside of each.querySelectorAll("a, small")) aside.remove();
            return each.textContent;
        })"""
    other = page.context.new_page()
    other.set_content(report)
    lines = [" ".join(line.split()) for line in other.evaluate(read)]
    other.close()
    return lines


def test_a_real_audit_reads_as_its_report_and_its_repair_is_served_beside_the_old_model(
    planted_page,
):
    page, api = planted_page
    body = {"folder": "seen", "against": "production", "suggest_names": False}
    id = finished(api, api.post("/audits/planted-vit", json=body))
    page.goto(f"/#audit?job={id}")
    expect(region(page, "Drift").get_by_role("heading")).to_have_text("Drift found")
    expect_loaded(page.get_by_role("region", name="Drift from").locator("img").first)
    lines = said_in(page, api.get(f"/jobs/{id}/report").text)
    shown = " ".join(page.locator("#view").inner_text().split())
    opening = lines[: lines.index("Accuracy") + 2]
    assert {"Shortcut found", "What to do next", "Drift found"} <= set(opening)
    assert "If the model should not rely on it, repair the model." in opening
    assert [line for line in opening if line not in shown] == []
    check_access(page)

    region(page, "What to do next").get_by_role("button", name="Repair").click()
    button(page, "Start repair").click()
    expect(region(page, "Verdict")).to_be_visible()
    job = api.get(f"/jobs/{page.url.partition('job=')[2]}").json()
    repair = api.get(job["report_url"], params={"format": "json"}).json()
    headline = said_in(page, api.get(job["report_url"]).text)[0]
    expect(region(page, "Verdict").get_by_role("heading")).to_have_text(headline)
    expect(region(page, "Verdict")).to_contain_text(repair["summary"])
    expect(region(page, "Verdict")).to_contain_text(repair["shortcut"]["title"])
    first = repair["accuracy"][0]
    expect(page.locator(".pair").first.locator(".wraps")).to_contain_text(
        [f"({first[when]['count']} of {first[when]['photos']};" for when in ("before", "after")]
    )
    with page.expect_download() as saved:
        button(page, "Download the report").click()
    assert headline in saved.value.path().read_text("utf-8")
    check_access(page)

    page.get_by_role("link", name="side by side on a photo").click()
    names = ["planted-vit", "planted-vit-repaired"]
    expect(page.locator("#session option")).to_have_text(names)
    upload(page, encode(picture()))
    expect(page.locator(".panel > .model")).to_have_text(names)
    expect(page.locator(".sentence h2")).to_have_count(2)


def test_a_model_that_is_added_appears_in_the_menu_of_an_open_page(own_page, tmp_path):
    page, menu = own_page, own_page.locator("#session option")
    expect(menu).to_have_text(["own", "bare"])
    settled(page)
    added = {"models": [{"name": name, "state": "ready"} for name in ("own", "bare", "new")]}
    page.route("**/models", lambda route: route.fulfill(json=added))
    page.get_by_label("Model").hover()
    expect(menu).to_have_text(["own", "bare", "new"])


def test_older_jobs_are_listed_on_demand_and_a_job_says_why_it_waits(own_page, tmp_path):
    page, jobs = own_page, Jobs(tmp_path)
    for moment in range(52):
        record = JobRecord(
            kind="explain", model="gone", bank=None, options={}, folder="f", created_at=moment
        )
        (job := jobs.new()).submit(record)
    page.goto(f"/#audit?job={job.id}")
    expect(page.locator(".warning")).to_contain_text("No worker serves gone")
    options = page.get_by_label("Job").locator("option")
    expect(options).to_have_count(50)
    button(page, "List older jobs").click()
    expect(options).to_have_count(52)
    expect(button(page, "List older jobs")).to_have_count(0)
    button(page, "Cancel").click()
    expect(page.get_by_text("Job cancelled.")).to_be_visible()
    expect(page.locator(".warning")).to_have_count(0)
