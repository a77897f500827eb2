"""Jobs when something is away, replaced, full or busy."""

import errno
import os
import shutil
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import psutil
import pytest

from tests.api.support import (
    READY,
    StuckQueue,
    assert_problem,
    encode,
    explain,
    make_bank,
    picture,
    serving,
    wait_until,
)
from tests.conftest import TINY
from tests.deploy.cluster import class_photos, job_when, results, submitted
from tokencx_core.jobs import chunks
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.methods import METHODS
from tokencx_core.settings import Settings
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.models.device_lock import DeviceLock
from tokencx_worker.serving.jobs.process import run_in_child
from tokencx_worker.serving.photos import worker


@pytest.fixture(scope="module")
def shared(home_template, tmp_path_factory):
    """One server, since each starts decoders of its own."""
    folder = tmp_path_factory.mktemp("faults")
    home = shutil.copytree(home_template, folder / "home")
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(Settings.model_config, "env_prefix", "NO_AMBIENT_SETTINGS_")
        patch.setattr(worker, "_PAUSE_SECONDS", 0.1)
        settings = Settings(home=home, models=("tiny",), device="cpu", image_roots=(folder,))
        with serving(settings, job_window=2) as client:
            client.home, client.photos = home, class_photos(folder / "photos", 2, 6)
            yield client


@pytest.fixture
def client(shared):
    shutil.rmtree(shared.home / "banks" / "tiny", ignore_errors=True)
    make_bank(shared.home, TINY, "first")
    yield shared
    for job in shared.get("/jobs").json()["jobs"]:
        shared.delete(f"/jobs/{job['id']}?purge=true")


@contextmanager
def held_at_first_photo():
    """Gives a function that waits until the model has been asked."""
    run, asked, freed = BatchExplainer.run, threading.Event(), threading.Event()

    def held(explainer, tasks):
        asked.set()
        freed.wait(120)
        return run(explainer, tasks)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(BatchExplainer, "run", held)
        try:
            yield lambda: wait_until(asked.is_set)
        finally:
            freed.set()


def children(word):
    """Return this process's children that have the word in their command."""
    living = (c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE)
    return [child for child in living if word in " ".join(child.cmdline())]


def submit(client, folder="photos", **options):
    return submitted(client.post("/jobs", json={"folder": folder, "target": 0, **options}))


def assert_whole(client, url):
    job = job_when(client, url)
    assert (job["state"], job["failed"], job["error"]) == ("finished", 0, None)
    lines = results(client, url)
    assert [line["index"] for line in lines] == [*range(12)]
    return lines


@pytest.mark.slow
@pytest.mark.parametrize(
    ("away", "words"),
    [("photos", "folder is gone"), ("photos/1", "of '1/"), ("home/banks/tiny/first", "gone")],
)
def test_a_job_waits_for_what_is_away_and_says_why(client, tmp_path, away, words):
    folder = client.home.parent / away
    with held_at_first_photo() as asked:
        url = submit(client)
        asked()
        folder.rename(tmp_path / "away")
    try:
        job = job_when(client, url, lambda job: job["error"] or job["ended_at"])
    finally:
        (tmp_path / "away").rename(folder)
    assert words in job["error"]["detail"]
    assert_whole(client, url)


def test_a_photo_that_was_deleted_fails_alone(client):
    folder = shutil.copytree(client.photos, client.photos.with_name("fewer"))
    with held_at_first_photo():
        url = submit(client, "fewer")
        (folder / "1/5.jpg").unlink()
    assert job_when(client, url)["failed"] == 1
    assert results(client, url, offset=11)[0]["error"]["code"] == "not_found"


def test_a_job_without_a_bank_stays_without_one(client):
    shutil.rmtree(client.home / "banks" / "tiny")
    with held_at_first_photo():
        url = submit(client)
        make_bank(client.home, TINY, "late")
    assert {line["explanations"][0]["bank"] for line in assert_whole(client, url)} == {None}


def test_a_job_ends_before_it_would_mix_two_banks_or_two_models(client, monkeypatch):
    store = Job.submit

    def for_an_earlier_model(job, record):
        """Before it is stored, since an idle decoder takes its first photo at once."""
        assert record.checksums["model tiny"] == TINY.digest
        record.checksums["model tiny"] = "earlier"
        store(job, record)

    with held_at_first_photo() as asked:
        url = submit(client)
        asked()
        shutil.rmtree(client.home / "banks/tiny/first")
        make_bank(client.home, TINY, "first", rank=2)
        monkeypatch.setattr(Job, "submit", for_an_earlier_model)
        other = submit(client)
    for each, words in ((url, "bank 'first' was replaced"), (other, "model tiny")):
        job = job_when(client, each)
        assert (job["state"], job["done"]) == ("failed", 0)
        assert words in job["error"]["detail"]


@pytest.mark.slow
def test_a_full_disk_holds_a_job_up_and_a_purge_needs_no_room(client, monkeypatch):
    def full(*_, **__):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(chunks, "sync", full)
        kept, purged = submit(client), submit(client)
        for url in (kept, purged):
            assert job_when(client, url, lambda job: job["error"])["error"]["code"] == "disk_full"
        patch.setattr(Path, "touch", full)
        patch.setattr("tokencx_core.jobs.store.update_atomically", full)
        assert_problem(client.delete(purged), 507, "disk_full")
        assert client.delete(f"{purged}?purge=true").json()["state"] == "cancelled"
    assert not (client.home / purged[1:]).exists()
    assert_whole(client, kept)


@pytest.mark.slow
def test_a_decoders_death_costs_no_photo(client):
    with held_at_first_photo() as asked:
        url = submit(client)
        asked()
        decoders = children("decoder")
        assert decoders
        for decoder in decoders:
            decoder.kill()
    assert_whole(client, url)


@pytest.mark.slow
def test_frozen_decoders_are_replaced_after_a_lease(settings, tmp_path):
    photos, others = class_photos(tmp_path / "photos", 2, 6), children("decoder")
    with serving(settings, image_roots=(photos.parent,), job_window=2, worker_lease=1) as client:
        with held_at_first_photo() as asked:
            url = submit(client)
            asked()
            frozen = set(children("decoder")) - set(others)
            assert frozen
            for decoder in frozen:
                decoder.suspend()
        assert_whole(client, url)


@pytest.mark.slow
def test_a_job_says_that_a_read_hangs_and_goes_on_afterwards(settings, tmp_path):
    """The job's list of photos is a named pipe, which blocks a reader as a lost mount does."""
    photos = class_photos(tmp_path / "photos", 2, 6)
    with serving(settings, StuckQueue(), image_roots=(photos.parent,)) as client:
        url = submit(client)
    paths = settings.home / url[1:] / "paths.jsonl"
    kept = paths.rename(tmp_path / "paths.jsonl")
    os.mkfifo(paths)
    with serving(settings, image_roots=(photos.parent,), worker_lease=1) as client:
        job = job_when(client, url, lambda job: job["error"])
        assert (job["done"], "hangs" in job["error"]["detail"]) == (0, True)
    kept.replace(paths)
    with serving(settings, image_roots=(photos.parent,)) as client:
        assert_whole(client, url)


@pytest.mark.slow
def test_a_small_job_does_not_wait_for_large_ones(client):
    with held_at_first_photo():
        large = [submit(client) for _ in range(4)]
        small = submitted(client.post("/jobs", files={"image": encode(picture())}))
    ends = [job_when(client, url)["ended_at"] for url in (small, *large)]
    assert ends[0] == min(ends)


@pytest.mark.parametrize(
    "options",
    [{"method": "lime"}, {"target": None, "top_k": 10, "interventions": True}],
    ids=["lime", "interventions"],
)
def test_a_single_request_waits_for_one_pass_of_a_job(client, monkeypatch, options):
    """The request arrives during the job's second pass, and the third is the request's own."""
    monkeypatch.setitem(METHODS, "lime", replace(METHODS["lime"], samples=10**3))
    order, answers, logits, run = [], [], SplitViT.logits, BatchExplainer.run
    waits, wait = threading.Event(), DeviceLock._wait_in_line

    def waiting(lock, *, for_job, **rest):
        if not for_job:
            waits.set()
        wait(lock, for_job=for_job, **rest)

    def counted(vit, *given):
        order.append("pass")
        if order == ["pass"] * 2:
            waits.clear()
            answers.append(pool.submit(explain, client, encode(picture())))
            waits.wait(120)
        return logits(vit, *given)

    def noted(explainer, tasks):
        order.extend("single" for task in tasks if task.deadline)
        return run(explainer, tasks)

    monkeypatch.setattr(DeviceLock, "_wait_in_line", waiting)
    monkeypatch.setattr(SplitViT, "logits", counted)
    monkeypatch.setattr(BatchExplainer, "run", noted)
    with ThreadPoolExecutor() as pool:
        url = submit(client, **options)
        wait_until(lambda: len(order) > 3)
        assert answers[0].result()["method"] == "token_cx"
    assert order[:4] == ["pass", "pass", "single", "pass"]
    client.delete(url)
    wait_until(lambda: not client.app.state.service.queue._explainer.models.device_lock.locked())


@pytest.fixture
def idle(settings, tmp_path):
    """A server whose jobs no worker takes."""
    queue, photos = StuckQueue(), class_photos(tmp_path / "photos", 1, 1)
    with serving(settings, queue, image_roots=(photos.parent,), max_jobs=4) as client:
        client.queue = queue
        yield client


def build(client, name):
    return client.post("/banks/tiny/builds", json={"folder": "photos", "name": name})


def test_a_job_that_no_one_takes_says_why(idle, home):
    def reason(url):
        job = idle.get(url).json()
        assert job in idle.get("/jobs").json()["jobs"]
        return job["error"] and job["error"]["detail"]

    photos, built = submit(idle), submitted(build(idle, "new"))
    assert reason(photos) is None
    idle.queue.statuses = []
    assert "No worker is running" in reason(photos)
    idle.queue.statuses = [replace(READY, name="other")]
    assert "No worker serves tiny" in reason(photos)
    assert "No build worker" in reason(built)
    idle.queue.builds = True
    assert reason(built) is None
    Jobs(home).get(built[6:]).update(lambda _: {"state": "running"})
    assert "silent" in reason(built)


@pytest.mark.slow
def test_a_build_waits_for_its_folder_too(idle, settings, tmp_path):
    url = submitted(build(idle, "new"))
    (tmp_path / "photos").rename(tmp_path / "away")
    job = Jobs(settings.home).get(url[6:])
    assert run_in_child(settings, job, threading.Event()) == 0
    record = job.read()
    assert (record.state, record.error.code) == ("queued", "not_found")


@pytest.mark.slow
def test_a_frozen_build_is_killed_so_that_it_can_start_again(idle, monkeypatch):
    monkeypatch.setattr("tokencx_worker.serving.jobs.process._FROZEN_LEASES", 0.1)
    settings = idle.app.state.service.settings
    job = Jobs(settings.home).get(submitted(build(idle, "new"))[6:])
    settings = settings.model_copy(update={"worker_lease": 1})
    with ThreadPoolExecutor() as pool:
        status = pool.submit(run_in_child, settings, job, threading.Event())
        wait_until(lambda: job.read().state == "running" and job.heartbeat.age() < 60)
        (frozen,) = children(job.id)
        frozen.suspend()
    assert (status.result(), job.read().ended_at) == (-signal.SIGKILL, None)


def test_limits_and_names_hold_when_requests_race(idle):
    def ask(number):
        if number % 2:
            return idle.post("/jobs", json={"folder": "photos"})
        return build(idle, f"bank-{number % 4}")

    with ThreadPoolExecutor(12) as pool:
        taken = [each.json() for each in pool.map(ask, range(12)) if each.status_code == 202]
    banks = [job["bank"] for job in taken if job["kind"] == "build"]
    assert (len(taken), len(banks)) == (4, len(set(banks)))


def test_jobs_are_listed_in_pages_and_by_kind(idle):
    def listed(**query):
        page = idle.get("/jobs", params=query).json()
        return [job["id"] for job in page["jobs"]], page["next"]

    built = submitted(build(idle, "new"))[6:]
    ids = sorted([built, *(submit(idle)[6:] for _ in range(3))], reverse=True)
    assert listed(limit=3) == (ids[:3], ids[2])
    assert listed(before=ids[2]) == listed(offset=3) == (ids[3:], None)
    assert listed(kind=["build", "exemplars"]) == ([built], None)
    assert listed(model="other") == ([], None)
