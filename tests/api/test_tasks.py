"""What every long task gets from its declaration, and what its job survives."""

import json
import os
import shutil
import subprocess
import sys
from datetime import datetime
from pathlib import Path

import pytest
import typer
from pydantic import SecretStr

from tests.api.support import StuckQueue, assert_problem, make_bank, serving, wait_until
from tests.deploy.cluster import class_photos, results, submitted
from tokencx.cli import app, main
from tokencx_core.catalog import model_folder
from tokencx_core.errors import DownloadFailed, NotFound
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.store import Jobs
from tokencx_worker.passes.progress import Notice, Skipped
from tokencx_worker.serving.jobs import launch
from tokencx_worker.serving.jobs.child import JobRun

BODIES = {
    "audit": {"folder": "photos", "against": "other", "bank": "first"},
    "repair": {"folder": "photos", "name": "fixed", "concepts": ["0:1"]},
    "build": {"folder": "photos", "name": "new", "rank": 2},
    "concept_test": {"images": "photos", "target": 0, "bank_concepts": ["0:1"], "random": "other"},
    "naming": {},
}
WITH_PHOTOS = [kind for kind in BODIES if KINDS[kind].photos_help]
WITH_BANK = [kind for kind in BODIES if kind != "build"]
PLAIN = {"Authorization": "Bearer reader"}


@pytest.fixture
def client(settings, tiny, tmp_path):
    """An admin's client of a server whose jobs no worker takes."""
    make_bank(settings.home, tiny, "first")
    for name in ("photos", "other"):
        class_photos(tmp_path / "root" / name, 2, 2)
    keys = SecretStr("reader"), SecretStr("admin:owner")
    with serving(settings, StuckQueue(), image_roots=(tmp_path / "root",), api_keys=keys) as client:
        client.headers["Authorization"] = "Bearer owner"
        client.settings, client.root = client.app.state.service.settings, tmp_path / "root"
        yield client


@pytest.fixture
def instead(monkeypatch):
    """Replaces the work of a kind of task."""
    return lambda kind, work: monkeypatch.setitem(launch._LAUNCHERS, kind, work)


def post(client, kind, headers=None, **changes):
    route = KINDS[kind].route.format(model="tiny")
    return client.post(route, json=BODIES[kind] | changes, headers=headers)


def stored(client, url):
    return Jobs(client.settings.home).get(url.rpartition("/")[2])


def attempt(client, url):
    """Run the job once, as its child process would, and return how it stands."""
    job = stored(client, url)
    JobRun(client.settings, job, job.read()).run()
    return job.read()


@pytest.mark.parametrize(
    ("kind", "words"),
    [("audit", "audit"), ("repair", "repair"), ("build", "banks build")],
)
def test_every_option_is_a_flag_and_a_field_of_the_route(client, kind, words):
    command, options = typer.main.get_command(app), KINDS[kind].options
    for word in words.split():
        command = command.commands[word]
    assert {parameter.name for parameter in command.params} >= set(options.model_fields)
    schemas = client.get("/openapi.json").json()["components"]["schemas"]
    fields = set(schemas[f"{kind.title()}Request"]["properties"])
    assert fields == set(options.model_fields) - options.local_fields() | {"folder"}


@pytest.mark.slow
def test_help_fits_80_columns_and_loads_no_numeric_library():
    code = "import sys; from tokencx.cli import main; main(['--help']); main(['audit', '--help']);"
    code += "assert not {'numpy', 'torch', 'PIL', 'scipy'} & set(sys.modules)"
    env = os.environ | {"COLUMNS": "80"}
    lines = subprocess.check_output([sys.executable, "-c", code], env=env, text=True).splitlines()
    assert max(map(len, lines)) <= 80
    assert not [line for line in lines if line.endswith("...") and "Usage" not in line]


def test_a_bad_option_is_spelled_as_the_caller_would_type_it(client, capsys):
    response = post(client, "build", per_class=0)
    assert_problem(response, 422, "invalid_option", "'per_class'")
    assert response.json()["options"] == ["per_class"]
    assert main(["banks", "build", ".", "--model=tiny", "--name=a", "--per-class=0"]) == 1
    assert "The option --per-class is 0; use 1 or more." in capsys.readouterr().err


def test_a_server_writes_to_no_path_that_a_caller_names(client):
    response = post(client, "repair", counterfactuals="photos")
    assert_problem(response, 422, "invalid_option", "counterfactuals")
    assert_problem(post(client, "audit", against=""), 422, "invalid_option", "empty")


@pytest.mark.parametrize("kind", BODIES)
def test_a_job_gets_its_options_and_keeps_its_notes(client, instead, kind):
    given = []
    note = Notice("note: labels.csv was used.", is_warning=True)
    instead(kind, lambda task, options: given.append(options) or task.progress(note))
    url = submitted(post(client, kind))
    assert attempt(client, url).state == "finished"

    assert isinstance(given[0], KINDS[kind].options)
    job = client.get(url).json()
    assert job["notes"] == ["labels.csv was used."]
    kept = datetime.fromisoformat(job["expires_at"]) - datetime.fromisoformat(job["ended_at"])
    assert kept.total_seconds() == pytest.approx(7 * 24 * 3600, abs=0.01)


@pytest.mark.parametrize(
    ("kind", "away"),
    [
        *((kind, "photos") for kind in WITH_PHOTOS),
        ("audit", "other"),
        ("concept_test", "other"),
        ("build", "photos/1"),
    ],
)
@pytest.mark.parametrize("fails", [False, True])
def test_a_job_waits_for_a_disk_that_is_away_and_skips_nothing(client, instead, kind, away, fails):
    folder = client.root / away

    def lose_the_disk(task, options):
        folder.rename(client.root / "away")
        folder.mkdir()  # as a lost mount leaves it
        if fails and "/" not in away:
            raise NotFound("Cannot read the path.")
        task.progress(Skipped(folder / "0.jpg", "Cannot read the path.", "not_found"))

    instead(kind, lose_the_disk)
    url = submitted(post(client, kind))
    record = attempt(client, url)
    assert (record.state, record.failed, results(client, url)) == ("queued", 0, [])
    assert "gone" in record.error.detail

    (client.root / "away").replace(folder)
    instead(kind, lambda task, options: None)
    assert attempt(client, url).state == "finished"


def test_a_real_build_uses_every_photo_although_its_disk_was_away(client, monkeypatch):
    photos, real = client.root / "photos", launch.Launch.__init__

    def losing_the_disk(task, settings, model, sources, out, progress, job):
        def on_progress(event):
            progress(event)
            if getattr(event, "done", 0) and not (client.root / "away").exists():
                photos.rename(client.root / "away")
                photos.mkdir()

        real(task, settings, model, sources, out, on_progress, job)

    url = submitted(post(client, "build", crops=False, borrow=False))
    with monkeypatch.context() as patch:
        patch.setattr(launch.Launch, "__init__", losing_the_disk)
        assert attempt(client, url).state == "queued"
    (client.root / "away").replace(photos)
    record = attempt(client, url)
    assert (record.state, record.failed) == ("finished", 0)
    for class_id in (0, 1):
        detail = client.get(f"/banks/tiny/classes/{class_id}?bank=new").json()
        assert detail["diagnostics"]["photos"] == 2
    assert not list((client.settings.home / "banks/tiny/new").rglob("*crop*"))


def test_a_deleted_photo_is_skipped_by_name(client, instead):
    (photo := client.root / "photos/1/0.jpg").unlink()
    instead("build", lambda task, _: task.progress(Skipped(photo, "It is gone.", "not_found")))
    url = submitted(post(client, "build"))
    assert attempt(client, url).state == "finished"
    assert [line["path"] for line in results(client, url)] == ["1/0.jpg"]


@pytest.mark.parametrize("kind", WITH_BANK)
def test_a_job_waits_for_its_bank_and_fails_if_that_was_replaced(client, instead, tiny, kind):
    instead(kind, lambda task, options: pytest.fail("it must not start"))
    url = submitted(post(client, kind))
    shutil.rmtree(client.settings.home / "banks/tiny/first")
    record = attempt(client, url)
    assert (record.state, record.error.code) == ("queued", "unknown_bank")
    make_bank(client.settings.home, tiny, "first", rank=2)
    record = attempt(client, url)
    assert (record.state, "bank 'first' was replaced" in record.error.detail) == ("failed", True)


@pytest.mark.parametrize("kind", BODIES)
def test_a_job_fails_if_its_model_was_replaced(client, instead, tiny, kind):
    url = submitted(post(client, kind))
    other = tiny.model_copy(update={"mean": (0.1, 0.2, 0.3)})
    (model_folder(client.settings.home, "tiny") / "model.json").write_text(other.model_dump_json())
    assert "model tiny was replaced" in attempt(client, url).error.detail


def test_the_same_request_resumes_a_cancelled_repair_with_its_cache(client, tiny):
    url = submitted(post(client, "repair"))
    half_made = tiny.model_copy(update={"name": "fixed", "source": "repair of tiny (0123)"})
    (folder := model_folder(client.settings.home, "fixed")).mkdir()
    (folder / "model.json").write_text(half_made.model_dump_json())
    stored(client, url).cache.mkdir()
    (stored(client, url).cache / "pass").touch()
    assert_problem(post(client, "repair"), 422, "invalid_option", "is making the model")
    client.delete(url)

    again = submitted(post(client, "repair"))
    assert (stored(client, again).cache / "pass").exists()
    client.delete(again)
    make_bank(client.settings.home, half_made, "done")
    assert_problem(post(client, "repair", seed=1), 422, "invalid_option", "already")
    assert_problem(post(client, "repair", name="tiny"), 422, "invalid_option", "stays as it is")


@pytest.mark.slow
def test_a_purge_a_finish_and_retention_free_the_cache(client, instead):
    import torch

    key = "ab" * 16

    def fill_cache(task, options):
        task.cache().put(key, {"tokens": torch.zeros(9)})
        assert cached()
        if options.seed:
            raise NotFound("It failed.")

    def cached():
        return [path for path in client.settings.home.rglob(f"{key}*") if path.is_file()]

    instead("audit", fill_cache)
    assert attempt(client, submitted(post(client, "audit"))).state == "finished"
    assert not cached()
    url = submitted(post(client, "audit", seed=1))
    assert attempt(client, url).state == "failed"
    assert cached()
    client.delete(f"{url}?purge=true")
    assert not cached()

    (left := client.settings.home / f"cache/audits/{key}.safetensors").parent.mkdir(parents=True)
    left.touch()
    with serving(client.settings, StuckQueue(), job_retention=0.05):
        wait_until(lambda: not cached())


def test_a_plain_key_stops_its_own_jobs_and_no_admins(client):
    photos = {"folder": "photos"}
    for start in (
        lambda **key: post(client, "audit", **key),
        lambda **key: client.post("/jobs", json=photos, **key),
    ):
        url = submitted(start())
        assert_problem(client.delete(f"{url}?purge=true", headers=PLAIN), 403, "forbidden")
        assert client.get(url).json()["ended_at"] is None
        own = submitted(start(headers=PLAIN))
        assert client.delete(own, headers=PLAIN).json()["state"] == "cancelled"


def test_a_plain_key_sees_no_folder_of_the_server(client, instead, tmp_path):
    example = next((Path(__file__).parents[1] / "released/b7611d0").rglob("audit.json"))
    audit = json.loads(example.read_text())

    def work(task, options):
        text = f"Cannot read {task.photos[0]}/0/a.jpg, nor {task.settings.home}/banks."
        task.progress(Notice(text))
        task.progress(Skipped(options.against / "0/0.jpg", text, "damaged_image"))
        task.out.mkdir()
        for name in KINDS["audit"].files[:3]:
            (task.out / name).write_text(json.dumps(audit | {"warnings": [text]}))

    instead("audit", work)
    attempt(client, url := submitted(post(client, "audit")))
    parts = "", "/results", "/report", "/audit", "/audit/files/predictions.csv"
    for route in ("/jobs", *(url + part for part in parts)):
        assert str(tmp_path) in client.get(route).text
        shown = client.get(route, headers=PLAIN).text
        assert str(tmp_path) not in shown
        assert "Cannot read photos/0/a.jpg, nor $TOKENCX_HOME/banks." in shown
    (client.settings.home / "jobs/.naming.lock").unlink(missing_ok=True)
    (client.settings.home / "jobs/.naming.lock").mkdir()
    assert f"Cannot write to {tmp_path}" in post(client, "audit").text
    assert "Cannot write to $TOKENCX_HOME" in post(client, "audit", headers=PLAIN).text

    shutil.rmtree(model_folder(client.settings.home, "tiny"))  # the job outlives its model
    assert {client.get(url + part).status_code for part in parts} == {200}


def test_a_build_whose_naming_fails_is_built_with_no_names(client, monkeypatch):
    def refuse(*_, **__):
        raise DownloadFailed("The hub refused.")

    monkeypatch.setattr("tokencx_worker.features.build.build.require_naming", lambda: None)
    monkeypatch.setattr("tokencx_worker.features.build.build.name_bank", refuse)
    url = submitted(post(client, "build", suggest_names=True, activate=True))
    record = attempt(client, url)
    assert record.state == "finished"
    assert record.notes[-1].startswith("new is built, with no names. The hub refused.")
    assert client.get("/banks/tiny/classes/0").json()["bank"]["name"] == "new"


def test_a_list_that_is_too_long_is_refused_before_its_photos_are_looked_up(client, monkeypatch):
    (client.root / "list.csv").write_text("path\n" + "".join(f"{n}.jpg\n" for n in range(2000)))
    looked_up, real = [], os.path.realpath
    monkeypatch.setattr(os.path, "realpath", lambda path, **o: looked_up.append(path) or real(path))
    with serving(client.settings, StuckQueue(), max_job_images=10, api_keys=()) as small:
        assert_problem(small.post("/jobs", json={"folder": "list.csv"}), 413, "too_large", "10 ")
    assert len(looked_up) < 200


@pytest.mark.parametrize(
    "command",
    [
        "audit photos",
        "repair photos --name=fixed --concept=0:1",
        "concepts test --images=photos --random=photos --target=0 --concept=0:1",
        "evaluate photos",
    ],
)
def test_no_command_replaces_a_file_of_the_users(home, tmp_path, capsys, command):
    (report := tmp_path / "report.html").write_text("mine")
    assert main([*command.split(), "--model=tiny", f"--home={home}", f"--out={tmp_path}"]) == 1
    assert "will not replace it; move that file, or give --out" in capsys.readouterr().err
    assert report.read_text() == "mine"


def test_a_stopped_repair_may_write_its_files_again(settings, tiny, tmp_path):
    weights, photos = tmp_path / "new.safetensors", tmp_path / "made"
    options = KINDS["repair"].options.parse(
        {"name": "fixed", "concepts": ["0:1"], "weights": weights, "counterfactuals": photos}
    )
    task = launch.Launch(settings, "tiny", [Path("photos")], None, print)

    def guard(options):
        with launch.ExitStack() as guards:
            launch._guard_repair_files(task, options, guards)
            (photos / "0.png").touch()

    guard(options)
    stored = shutil.copytree(
        model_folder(settings.home, "tiny"), model_folder(settings.home, "fixed")
    )
    (stored / "model.json").write_text(tiny.model_copy(update={"name": "fixed"}).model_dump_json())
    shutil.copy(stored / "model.safetensors", weights)
    guard(options)
    with pytest.raises(launch.InvalidOption, match="in use"):
        guard(options.model_copy(update={"name": "other", "weights": None}))
    weights.write_text("mine")
    with pytest.raises(launch.InvalidOption, match="exists already"):
        guard(options)
