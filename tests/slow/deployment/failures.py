"""Trials that break something. Each returns whether it met its target, and its figures."""

import math
import os
import time
from collections import Counter
from contextlib import suppress

import numpy as np
import psutil

from tests.api.support import make_bank, saliency, wait_until
from tests.conftest import TINY
from tests.deploy.cluster import POISON, ask, class_photos, job_when, results, submitted
from tests.slow.deployment.rig import (
    Callers,
    deployment,
    is_whole,
    linked_photos,
    small_disk,
    submit,
)
from tokencx_bank_store import BankStore
from tokencx_core.broker import layout
from tokencx_core.broker.job_queue import JobQueue, chunk_queue_name
from tokencx_core.jobs.chunks import to_do
from tokencx_core.jobs.store import Jobs


def _claimed(redis):
    """Return the chunks that RQ lists as running, and the keys of the pending requests."""
    queue, stream = JobQueue(chunk_queue_name("tiny"), redis).rq, layout.stream_key("tiny", "quick")
    running = filter(
        None, map(queue.fetch_job, queue.started_job_registry.get_job_ids(cleanup=False))
    )
    chunks = [(*job.args[:2], job.meta.get("taken_until", job.args[1] + 1)) for job in running]
    ids = [each["message_id"] for each in redis.xpending_range(stream, layout.GROUP, "-", "+", 999)]
    entries = [fields for id in ids for _, fields in redis.xrange(stream, id, id)]
    return chunks, [layout.task_key(fields[b"task"].decode()) for fields in entries]


def _is_recovered(cluster, chunks, keys):
    """A request's key goes with the delivery of its result. A chunk's photos must be stored."""
    for job, start, stop in chunks:
        if next(to_do(Jobs(cluster.home).get(job).read(), start), (math.inf,))[0] < stop:
            return False
    return not (keys and cluster.redis.client.exists(*keys))


def kill_workers(folder, kills=20):
    """Recovery is from the kill until the whole of the killed batch has its results."""
    photos = linked_photos(folder / "photos", 200)
    with deployment(folder, waits=0.01) as cluster, cluster.restarted_workers(2) as workers:
        api, jobs, recoveries, victims = cluster.ready(cluster.api(faults=True)), [], [], Counter()
        with Callers(api, 8, pause=0.25) as callers:
            for number in range(kills):
                for worker in workers:
                    cluster.ready(worker)
                worker = workers[number % 2]
                # With the other worker stopped for a moment, requests gather into a batch.
                with cluster.holding(worker, at_least=2) as caught:
                    with cluster.holding(workers[1 - number % 2]):
                        if number % 2:
                            jobs.append(submit(api, photos))
                        ids = caught()
                    worker.kill()
                    killed, claimed = time.monotonic(), _claimed(cluster.redis.client)
                assert any(claimed)
                wait_until(lambda claimed=claimed: _is_recovered(cluster, *claimed))
                recoveries.append(time.monotonic() - killed)
                victims["job photos" if any(ids[0] in job for job in jobs) else "requests"] += len(
                    ids
                )
                wait_until(lambda worker=worker: worker not in workers)
        whole = sum(is_whole(api, job) for job in jobs)
    statuses = callers.statuses()
    return set(statuses) == {200} and whole == len(jobs) and max(recoveries) <= 15, {
        "kills": kills,
        "in_killed_batches": victims,
        "statuses": statuses,
        "whole_jobs": f"{whole} of {len(jobs)}",
        "recovery_s": {"median": round(np.median(recoveries), 1), "max": round(max(recoveries), 1)},
    }


def restart_redis(folder):
    """Redis is killed under callers and a job. All must go on with no process restarted."""
    photos = linked_photos(folder / "photos" / "many", 1000)
    classes = class_photos(folder / "photos" / "classes", 2, 4)
    with deployment(folder, waits=0.01) as cluster:
        worker, builder = (
            cluster.start("worker", faults=True),
            cluster.start("build-worker", faults=True),
        )
        api = cluster.ready(cluster.api(faults=True))
        job = submit(api, photos)
        with Callers(api, 4, pause=0.1) as callers:
            done = job_when(api.http, job, lambda job: job["done"])["done"]
            cluster.redis.kill()
            time.sleep(8)  # longer than a lease
            cluster.redis.start()
            back = time.monotonic()
            wait_until(lambda: api.http.get("/readyz").is_success)
            recovery = time.monotonic() - back
            whole = is_whole(api, job)
        body = {"folder": str(classes), "name": "after"}
        build = job_when(api.http, submitted(api.http.post("/banks/tiny/builds", json=body)))
        alive = all(process.poll() is None for process in (api, worker, builder))
    refusals = [r for _, r in callers.answers.values() if r.status_code == 503]
    met = set(callers.statuses()) == {200, 503} and all(
        "retry-after" in r.headers for r in refusals
    )
    return met and whole and alive and build["state"] == "finished", {
        "statuses": callers.statuses(),
        "ready_after_s": round(recovery, 1),
        "job": f"{done} of 1000 at the kill; whole: {whole}",
        "later_build": build["state"],
    }


def poison(folder):
    """A photo that kills its worker must fail alone, as a request and inside a job."""
    photos = linked_photos(folder / "photos", 40)
    (folder / "photos" / "00020-poison.png").write_bytes(POISON)
    with deployment(folder) as cluster, cluster.restarted_workers(2):
        api = cluster.ready(cluster.api(faults=True))
        with Callers(api, 4, pause=0.1) as callers:
            code = ask(api, POISON, "poison").json().get("code")
            tries = sum("poison" in batch for batch in cluster.batches())
            wait_until(lambda: api.http.get("/readyz").is_success)
            job = submit(api, photos)
            ended = job_when(api.http, job)
        failed = [line["path"] for line in results(api.http, job) if "error" in line]
    statuses = callers.statuses()  # 503: both workers were down, so the request was not accepted
    met = (code, tries, failed) == ("worker_died", 3, ["00020-poison.png"])
    return met and set(statuses) <= {200, 503} and ended["done"] == 41, {
        "request": f"{code} after {tries} tries",
        "job_failures": failed,
        "others": statuses,
    }


def _build(api, photos, name, **options):
    body = {"folder": str(photos), "name": name, **options}
    return submitted(api.http.post("/banks/tiny/builds", json=body))


def kill_build(folder):
    """A killed build must keep its finished classes, and end with an undisturbed one's bases."""
    photos = class_photos(folder / "photos", 30, 8)
    with deployment(folder) as cluster:
        cluster.start("worker", faults=True)
        builder, store = cluster.start("build-worker", faults=True), BankStore(cluster.home)
        api, before = cluster.ready(cluster.api(faults=True)), store.verify(TINY).sha256
        drafts = cluster.home / "banks/tiny/.drafts/new"
        with Callers(api, 2, pause=0.1) as callers:
            job = _build(api, photos, "new", activate=True)
            wait_until((drafts / "9.safetensors").exists)
            for process in (*psutil.Process(builder.pid).children(), builder):
                process.kill()
            kept = {path: path.stat().st_mtime_ns for path in drafts.glob("*.safetensors")}
            untouched = store.verify(TINY).sha256 == before
            cluster.start("build-worker", faults=True)
            wait_until((drafts / f"{len(kept) + 1}.safetensors").exists)
            resumed = all(path.stat().st_mtime_ns == when for path, when in kept.items())
            state = job_when(api.http, job)["state"]
        job_when(api.http, _build(api, photos, "undisturbed"))
        same = store.verify(TINY).sha256 == store.verify(TINY, "undisturbed").sha256
    met = untouched and resumed and same and set(callers.statuses()) == {200}
    return met and state == "finished", {
        "classes_kept": f"{len(kept)} of 30",
        "equals_undisturbed_build": same,
        "statuses": callers.statuses(),
    }


def full_disk(folder):
    """The home is a real file system of 8 MB, which needs the right to mount one."""
    photos, disk = class_photos(folder / "photos", 30, 8), folder / "home"
    with small_disk(disk) as refusal:
        if refusal:
            return None, {"reason": refusal}
        with deployment(folder) as cluster:
            cluster.logs = folder
            cluster.start("worker", faults=True), cluster.start("build-worker", faults=True)
            api, store = cluster.ready(cluster.api(faults=True)), BankStore(disk)
            with Callers(api, 2, pause=0.1) as callers:
                job = _build(api, photos, "new", activate=True)
                wait_until((disk / "banks/tiny/.drafts/new/2.safetensors").exists)
                with suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
                    while filler.write(os.urandom(2**20)):
                        pass
                held = job_when(api.http, job, lambda job: job["error"] or job["ended_at"])
                active = store.verify(TINY).name
                (disk / "filler").unlink()
                state = job_when(api.http, job)["state"]
            job_when(api.http, _build(api, photos, "undisturbed"))
            same = store.verify(TINY).sha256 == store.verify(TINY, "undisturbed").sha256
            skipped = [line["error"]["detail"] for line in results(api.http, job)]
    seen = held["error"] and held["error"]["code"], active, state, same
    return seen == ("disk_full", "first", "finished", True) and set(callers.statuses()) == {200}, {
        "while_full": f"{held['state']}, {seen[0]}, active bank {active}",
        "with_room_again": state,
        "skipped": skipped,
        "equals_undisturbed_build": same,
        "statuses": callers.statuses(),
    }


def switch_banks(folder, switches=100):
    """Each answer must equal the one that its named bank gives when it is asked for by name."""
    with deployment(folder) as cluster:
        make_bank(cluster.home, TINY, "second", rank=5)
        workers = [cluster.start("worker", faults=True) for _ in range(2)]
        api = cluster.ready(cluster.api(faults=True))
        for worker in workers:
            cluster.ready(worker)
        with Callers(api, 8) as callers:
            for number in range(switches):
                bank = ("first", "second")[number % 2]
                api.http.put("/banks/tiny/active", json={"bank": bank}).raise_for_status()
                time.sleep(0.05)
        expected, seen, mixed = {}, Counter(), 0
        for _, response in callers.answers.values():
            if response.is_success:
                answer, photo = response.json(), response.request.content
                bank = answer["explanations"][0]["bank"]
                key = photo, bank["name"]
                if key not in expected:
                    expected[key] = ask(api, photo, target=0, bank=bank["name"]).json()
                seen[bank["name"]] += 1
                is_same = np.allclose(saliency(answer), saliency(expected[key]), atol=1e-3)
                mixed += not is_same or bank != expected[key]["explanations"][0]["bank"]
    met = set(callers.statuses()) == {200} and not mixed and len(seen) == 2
    return met, {"switches": switches, "statuses": callers.statuses(), "by": seen, "mixed": mixed}
