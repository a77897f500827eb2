"""What commit b7611d0 stored opens whole: suggestions, jobs in chunks, audits and repairs."""

import json
import shutil

import pytest

from tests.api.support import serving, wait_until
from tests.released.examples import Examples, asker, assert_holds
from tokencx_bank_store import BankStore
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.catalog import find_model
from tokencx_core.jobs.store import Jobs
from tokencx_core.schemas.audit import Audit
from tokencx_core.schemas.repair import Repair
from tokencx_core.settings import Settings
from tokencx_worker.serving.jobs.child import JobRun

EXAMPLES = Examples("b7611d0")
EXPECTED = EXAMPLES.expected
MODEL = "planted-vit"
PHOTO = EXAMPLES.stored / "photos/validation/marked/0.png"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("released").resolve()
    variables = EXAMPLES.restore(folder)
    given = {name.removeprefix("TOKENCX_").lower(): value for name, value in variables.items()}
    with serving(Settings(**given, models=(MODEL, "repaired"))) as client:
        yield asker(client, folder, PHOTO)


def finished(server, kind):
    url = EXPECTED["unfinished jobs"][kind]
    wait_until(lambda: server(url)["ended_at"])
    assert (server(url)["state"], server(url)["error"]) == ("finished", None)
    return url


@pytest.mark.parametrize("subject", EXPECTED["answers"])
def test_a_server_answers_from_it_as_the_release_did(server, subject):
    for url, was in EXPECTED["answers"][subject].items():
        if url.endswith(("/report", ".csv")):  # these name the folder in which they were written
            body = server.http.get(url).raise_for_status().content
            stored = EXAMPLES.stored.glob("home/jobs/*/out/*.*")
            assert body in [path.read_bytes() for path in stored]
        else:
            assert_holds(server(url), was, url)


@pytest.mark.slow
def test_a_job_with_a_gap_between_its_chunks_is_finished_in_order(server):
    twin, url = EXPECTED["finished twin"], finished(server, "chunks")
    was = json.dumps(EXPECTED["answers"]["finished job in chunks"][f"{twin}/results"])
    assert_holds(server(f"{url}/results"), json.loads(was.replace(twin, url)))
    assert (server(url)["done"], server(url)["failed"]) == (10, 1)


@pytest.mark.slow
def test_a_queued_audit_runs_with_its_stored_options(server):
    audit = server(f"{finished(server, 'audit')}/audit")
    assert (len(audit["photos"]), audit["seed"]) == (20, 3)
    assert len(audit["against"]["photos"]) == 9


@pytest.mark.slow
def test_a_queued_repair_runs_with_its_stored_options(server):
    repair = server(f"{finished(server, 'repair')}/report?format=json")
    assert (repair["model"], repair["new_model"]) == (MODEL, "resumed")
    assert [(each["label"], each["concepts"]) for each in repair["removed"]] == [("marked", [0, 1])]


def interrupted(folder, done, **fields):
    """Turn the stored finished repair back into a job that was running."""
    variables = EXAMPLES.restore(folder)
    given = {name.removeprefix("TOKENCX_").lower(): value for name, value in variables.items()}
    settings = Settings(**given)
    (report,) = settings.home.glob("jobs/*/out/results.json")
    job = Jobs(settings.home).get(report.parents[1].name)
    shutil.rmtree(job.out)
    stored = json.loads((job.folder / "job.json").read_bytes())
    stored |= {"state": "running", "ended_at": None, "done": done, **fields}
    (job.folder / "job.json").write_text(json.dumps(stored))
    return settings, job


def run_to_end(settings, job):
    JobRun(settings, job, job.read()).run()
    return job.read().state, job.read().error


@pytest.mark.slow
@pytest.mark.parametrize("done", [85, 100], ids=["in its bank", "before its report"])
def test_a_repair_that_was_stopped_after_it_stored_its_model_finishes(tmp_path, done):
    settings, job = interrupted(tmp_path.resolve(), done)
    if done < 100:
        shutil.rmtree(settings.home / "banks/repaired")
    assert run_to_end(settings, job) == ("finished", None)
    report = Repair.model_validate_json((job.out / "results.json").read_bytes())
    bank = BankStore(settings.home).verify(find_model(settings.home, "repaired"))
    assert (bank.name, bank.config.fingerprint) == (report.new_bank, report.new_fingerprint)


def test_a_stopped_repair_leaves_a_finished_model_of_its_name_alone(tmp_path):
    settings, job = interrupted(tmp_path.resolve(), 30)
    before = find_model(settings.home, "repaired")
    assert "There is a model repaired already" in run_to_end(settings, job)[1].detail
    assert find_model(settings.home, "repaired") == before


@pytest.mark.slow
def test_a_build_that_was_stopped_starts_again_and_finishes(tmp_path):
    options = {"rank": 4, "per_class": 100, "borrow": True, "recipe": "smooth_parts"}
    fields = {"kind": "build", "model": "repaired", "bank": "again", "options": options}
    settings, job = interrupted(tmp_path.resolve(), 10, **fields)
    (config,) = settings.home.glob("banks/repaired/*/config.json")  # with that version's digest
    (draft := settings.home / "banks/repaired/.drafts/again").mkdir()
    shutil.copy(config, draft)
    assert run_to_end(settings, job) == ("finished", None)
    bank = BankStore(settings.home).verify(find_model(settings.home, "repaired"), "again")
    assert len(bank.class_ids) == 2


@pytest.mark.parametrize(("schema", "name"), [(Audit, "audit.json"), (Repair, "results.json")])
def test_a_stored_report_is_read_with_nothing_lost(schema, name):
    (path,) = EXAMPLES.stored.glob(f"home/jobs/*/out/{name}")
    read = schema.model_validate_json(path.read_bytes()).model_dump(mode="json")
    was = json.loads(path.read_bytes())
    del was["format_version"]  # a migration may raise it
    assert_holds(read, was)


def test_the_embeddings_of_suggestions_are_read(tmp_path):
    EXAMPLES.restore(tmp_path)
    home = tmp_path / "home"
    bank = BankStore(home).open(find_model(home, MODEL))
    embeddings = Suggestions(home, MODEL, bank).embeddings()
    assert embeddings[1].concepts[2, :6].tolist() == pytest.approx(EXPECTED["embedding"], abs=1e-4)


@pytest.mark.parametrize(
    ("home", "first", "bank"),
    [
        ("home", "vit_b16_orig", "imagenet"),
        ("defaults/earlier", "vit_b16", "starter-2"),
        ("defaults/activated", "deit_b16_distilled", "imagenet"),
    ],
)
def test_a_home_keeps_its_default_model_and_bank(tmp_path, home, first, bank):
    EXAMPLES.restore(tmp_path)
    for _ in ("migrating", "migrated"):
        store = BankStore(tmp_path / home)
        models = store.preferred_models(Settings())
        assert (models[0], len(models), store.active("vit_b16_orig")) == (first, 3, bank)
