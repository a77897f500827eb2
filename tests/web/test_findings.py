"""An audit's findings, and a repair. The tests do the build worker's part, with known results."""

from datetime import UTC, datetime

from playwright.sync_api import expect

from tests.api.support import picture
from tests.labeling import own
from tests.web.support import MARKUP, button, check_access, expect_loaded, waiting_job
from tokencx_bank_store import BankStore
from tokencx_core.jobs.photos import write_stamps
from tokencx_core.jobs.store import JobRecord, Jobs
from tokencx_core.schemas import audit as audits
from tokencx_core.schemas.repair import Repair

CROP = f"{audits.PICTURES}/suspect-0-0.jpg"
RUN = {"model": "own", "bank": "classes", "fingerprint": "0", "precision": "exact", "seed": 0}


def rate(count):
    return {"count": count, "photos": 4, "value": count / 4, "interval": (0.1, 0.9)}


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
    for path in (*files, job.out / CROP):
        picture().save(path)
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
        verdict="One thing stands out.",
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


def finish_repair(job):
    change = {"slice": "pasted", "photos": "With it pasted on", "before": rate(1), "after": rate(4)}
    repair = Repair(
        **RUN,
        new_model="own-repaired",
        new_fingerprint="1",
        new_bank="repaired",
        created_at=datetime.now(UTC),
        removed=[],
        tuned_on=8,
        held_out=[],
        summary="It no longer leans on it.",
        warnings=["One class got worse."],
        accuracy=[change],
        classes=[],
        next_step="Serve it with `TOKENCX_MODELS=own-repaired`.",
    )
    job.out.mkdir()
    (job.out / "results.json").write_text(repair.model_dump_json())
    job.end("finished")


def test_an_audit_shows_its_suspects_and_errors_and_a_suspect_is_repaired(own_page, tmp_path):
    page = own_page
    (tmp_path / "photos").mkdir()
    page.get_by_role("link", name="Audit").click()
    page.get_by_label("Folder on the server").fill("photos")
    button(page, "Start audit").dblclick()
    job, record = waiting_job(page, tmp_path)
    assert (record.kind, record.bank) == ("audit", "classes")
    expect(page.get_by_text("Audit queued.")).to_be_visible()
    finish_audit(job, tmp_path)

    expect(page.get_by_role("heading", name="One thing stands out.")).to_be_visible()
    cards = page.get_by_role("region", name="Suspects").get_by_role("article")
    expect(cards).to_contain_text([f"{own.FIRST}:{MARKUP}01model-labelledstrong suspect"])
    expect(cards.get_by_role("listitem")).to_contain_text(["one place", "flips 3 of 4"])
    expect_loaded(cards.locator(".crop img"))
    cards.get_by_text("Photos that show it (1)").click()
    expect(cards.locator(".tile .path")).to_have_text(["b.png"])
    accuracy = page.get_by_role("region", name="Accuracy")
    expect(accuracy.get_by_role("cell")).to_have_text(["25% 1 of 4, 10% to 90%", "a-b (3)"])
    expect(accuracy.locator(".tile")).to_have_text(
        ["b.png2020, taken for a-b (93%). Pulled by concepts 0, 1 (+2.1, a strong suspect)."]
    )
    expect_loaded(accuracy.locator(".tile img"))
    with page.expect_download() as saved:
        button(page, "Download the table of photos").click()
    assert saved.value.path().read_text() == "path\n"
    button(page, "Show weaker suspects").click()
    button(cards.first, "Repair").click()
    check_access(page)

    button(page, "Start repair").dblclick()
    job, record = waiting_job(page, tmp_path)
    assert (record.kind, record.folder) == ("repair", str(tmp_path.resolve() / "photos"))
    assert (record.options["concepts"], record.options["name"]) == (["0:0", "0:1"], "own-repaired")
    finish_repair(job)
    cells = page.get_by_role("row", name="With it pasted on").get_by_role("cell")
    expect(cells).to_contain_text(["25%", "100%"])
    expect(page.locator(".warning")).to_have_text("One class got worse.")
    expect(page.get_by_text("TOKENCX_MODELS=own-repaired")).to_be_visible()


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
