"""Real processes, killed at a chosen moment. `tests.slow.deployment` does the same under load."""

import json
import pickle
import re
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from rq import Callback, Queue
from rq.command import send_stop_job_command
from rq.serializers import JSONSerializer

from tests.api.support import assert_problem, encode, make_bank, picture, wait_until
from tests.deploy.cluster import POISON, ask, class_photos, depth, job_when, results, submitted
from tokencx_bank_store import BankStore
from tokencx_core.broker.job_queue import TASKS, JobQueue, chunk_queue_name
from tokencx_core.jobs.store import Jobs

pytestmark = pytest.mark.slow
PHOTO = encode(picture())


@pytest.fixture
def pool():
    pool = ThreadPoolExecutor(8)
    yield pool
    pool.shutdown(wait=False)


@pytest.fixture
def api(cluster, home, tiny):
    make_bank(home, tiny, "first")
    return cluster.api(faults=True)


def submit(api, folder):
    return submitted(api.http.post("/jobs", json={"folder": str(folder), "target": 0}))


def test_a_killed_workers_batch_is_answered_by_the_next_worker(cluster, api, pool):
    worker = cluster.ready(cluster.start("worker", faults=True))
    cluster.ready(api)
    with cluster.holding(worker) as caught:
        asked = pool.submit(ask, api, PHOTO, "victim", target=1)
        assert caught() == ["victim"]
        worker.kill()
    wait_until(lambda: api.http.get("/readyz").status_code == 503)
    cluster.start("worker", faults=True)
    assert asked.result().json()["explanations"][0]["class_id"] == 1
    assert cluster.batches() == [["victim"], ["victim"]]


def test_a_photo_that_kills_workers_fails_alone_after_three_tries(cluster, api, pool):
    with cluster.restarted_workers(1) as workers:
        cluster.ready(api)
        with cluster.holding(workers[0]) as caught:
            pool.submit(ask, api, PHOTO)
            caught()
            photos = {"a": PHOTO, "poison": POISON, "b": PHOTO}
            asked = {name: pool.submit(ask, api, photo, name) for name, photo in photos.items()}
            wait_until(lambda: depth(api) == 3)
        assert_problem(asked["poison"].result(), 422, "worker_died")
        assert [asked[name].result().status_code for name in "ab"] == [200, 200]
    assert [len(batch) for batch in cluster.batches() if "poison" in batch] == [3, 1, 1]


def test_everything_recovers_from_a_redis_that_lost_its_data(
    cluster, api, pool, redis_server, tmp_path
):
    photos = class_photos(tmp_path / "photos", 1, 50)
    worker = cluster.ready(cluster.start("worker", faults=True))
    cluster.ready(api)
    with cluster.holding(worker) as caught:
        job = submit(api, photos)
        caught()
        waiting = pool.submit(ask, api, PHOTO)
        wait_until(lambda: depth(api) == 1)
        redis_server.kill()
        for response in (waiting.result(), ask(api, PHOTO), api.http.get("/readyz")):
            assert_problem(response, 503, "not_ready", "Redis")
            assert response.headers["retry-after"]
    for path in redis_server.folder.rglob("appendonly.aof*"):
        path.unlink()
    redis_server.start()
    assert job_when(api.http, job)["state"] == "finished"
    assert [line["index"] for line in results(api.http, job) if "model" in line] == [*range(50)]
    assert ask(api, PHOTO).status_code == 200


def test_a_job_finishes_with_no_api_and_a_frozen_worker(cluster, api, tmp_path):
    photos = class_photos(tmp_path / "photos", 1, 60)
    worker = cluster.ready(cluster.start("worker", faults=True))
    cluster.ready(api)
    with cluster.holding(worker, at_least=2) as caught:
        job = submit(api, photos)
        caught()
        api.kill()
        worker.send_signal(signal.SIGSTOP)
    cluster.start("worker", faults=True)
    stored = Jobs(cluster.home).get(job.rpartition("/")[2])
    wait_until(lambda: stored.read().ended_at)
    before = list(stored.results(stored.read()))
    worker.send_signal(signal.SIGCONT)
    worker.send_signal(signal.SIGTERM)
    assert worker.wait() == 0
    assert (stored.read().state, stored.read().failed) == ("finished", 0)
    assert list(stored.results(stored.read())) == before
    lines = [json.loads(line) for line in before]
    assert [line["index"] for line in lines] == [*range(60)]
    assert [line["path"] for line in lines] == sorted(f"0/{n}.jpg" for n in range(60))


def test_sigterm_drains_and_the_logs_follow_a_request(cluster, pool):
    worker = cluster.ready(cluster.start("worker", faults=True))
    api = cluster.ready(cluster.api())  # not forked, to show that it loads no torch
    with cluster.holding(worker) as caught:
        asked = pool.submit(ask, api, PHOTO, "traced")
        caught()
        assert not [m for m in psutil.Process(api.pid).memory_maps() if "libtorch" in m.path]
        for process in (api, worker):
            process.send_signal(signal.SIGTERM)
        time.sleep(0.5)
    assert (asked.result().status_code, asked.result().headers["x-request-id"]) == (200, "traced")
    assert (api.wait(60), worker.wait(60)) == (0, 0)
    api_log, worker_log = (map(json.loads, p.log.read_text().splitlines()) for p in (api, worker))
    assert [line["status"] for line in api_log if line.get("request_id") == "traced"] == [200]
    assert ["traced"] in [line.get("request_ids") for line in worker_log]


def test_a_stuck_worker_ends_itself(cluster, api, pool):
    worker = cluster.ready(cluster.start("worker", faults=True, batch_timeout=0.5))
    cluster.ready(api)
    with cluster.holding(worker):
        pool.submit(ask, api, PHOTO)
        assert worker.wait(60) == 1
    assert "TOKENCX_BATCH_TIMEOUT" in worker.log.read_text()


def test_a_worker_runs_no_job_but_its_own(cluster, api, redis_server, tmp_path):
    made, redis = str(tmp_path / "made"), redis_server.client
    queues = [JobQueue(name, redis).rq for name in (TASKS, chunk_queue_name("tiny"))]
    for queue in queues:
        queue.enqueue("os.mkdir", made, on_failure=Callback("os.abort"))
        Queue(queue.name, redis, serializer=pickle).enqueue("os.mkdir", made)
    workers = [cluster.start("worker", faults=True), cluster.start("build-worker", faults=True)]
    wait_until(lambda: [queue.failed_job_registry.count for queue in queues] == [2, 2])
    assert ask(cluster.ready(api), PHOTO).status_code == 200
    assert not Path(made).exists()
    assert [worker.poll() for worker in workers] == [None, None]


def build(api, photos, name):
    body = {"folder": str(photos), "name": name}
    return submitted(api.http.post("/banks/tiny/builds", json=body))


def test_rqs_own_tools_see_and_cancel_the_jobs(cluster, api, redis_server, tmp_path):
    photos, redis = class_photos(tmp_path / "photos", 12, 8), redis_server.client
    tasks = Queue(TASKS, redis, serializer=JSONSerializer)
    cluster.ready(cluster.start("worker", faults=True))
    job_when(api.http, submit(cluster.ready(api), photos / "0"))
    urls = [build(api, photos, name) for name in "abcd"]
    wait_until(lambda: tasks.count == len(urls))
    running, by_rq, by_api, handed_back = tasks.job_ids
    api.http.delete(f"/jobs/{by_api}")
    tasks.fetch_job(by_rq).cancel()
    assert tasks.job_ids == [running, handed_back]

    builder = cluster.start("build-worker", faults=True)
    wait_until(lambda: tasks.fetch_job(running).is_started)
    assert tasks.started_job_registry.get_job_ids() == [running]
    send_stop_job_command(redis, running, JSONSerializer)
    for id in (running, by_rq, by_api):
        assert job_when(api.http, f"/jobs/{id}")["state"] == "cancelled"

    rq_info = [Path(sys.executable).with_name("rq"), "info", "--raw", "--url", redis_server.url]
    printed = subprocess.check_output([*rq_info, "--serializer", "json"], text=True)
    for name in (TASKS, chunk_queue_name("tiny")):
        assert f"queue {name} " in printed
        assert re.search(rf"^worker .* (idle|busy) {name}\.", printed, re.MULTILINE), printed

    stored = Jobs(cluster.home).get(handed_back)
    wait_until(lambda: stored.read().state == "running")
    builder.send_signal(signal.SIGTERM)
    assert (builder.wait(60), stored.read().state, stored.read().starts) == (0, "queued", 0)
    waiting = job_when(api.http, f"/jobs/{handed_back}", lambda job: job["error"])
    assert "No build worker" in waiting["error"]["detail"]


def test_a_killed_build_leaves_the_active_bank_and_resumes(cluster, api, home, tiny, tmp_path):
    photos = class_photos(tmp_path / "photos", 12, 8)
    builder = cluster.start("build-worker", faults=True)
    body = {"folder": str(photos), "name": "new", "activate": True}
    job = submitted(api.http.post("/banks/tiny/builds", json=body))
    first_class = home / "banks/tiny/.drafts/new/0.safetensors"
    wait_until(first_class.exists)
    for process in (*psutil.Process(builder.pid).children(), builder):
        process.kill()
    assert BankStore(home).verify(tiny).name == "first"
    fitted_at = first_class.stat().st_mtime_ns
    cluster.start("build-worker", faults=True)
    wait_until(first_class.with_name("9.safetensors").exists)
    assert first_class.stat().st_mtime_ns == fitted_at
    ended = job_when(api.http, job)
    assert (ended["state"], ended["done"], ended["failed"]) == ("finished", 96, 0)
    bank = BankStore(home).verify(tiny)
    assert (bank.name, len(bank.class_ids)) == ("new", 12)
