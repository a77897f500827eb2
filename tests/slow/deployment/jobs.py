"""Trials of jobs of photos. Each returns whether it met its target, and its figures."""

import shutil
import signal
import time
from pathlib import Path

import numpy as np
from PIL import Image

from tests.api.support import encode, picture, wait_until
from tests.deploy.cluster import ask, class_photos, job_when, submitted
from tests.slow.deployment.rig import (
    WIDE,
    cpu_seconds,
    deployment,
    family,
    install,
    is_whole,
    job_seconds,
    linked_photos,
    peak_megabytes,
    small_disk,
    submit,
)
from tokencx_core.jobs.store import Jobs

_REAL = Path(__file__).resolve().parents[4] / "shared" / "data" / "val"


def _stored(cluster, url):
    return Jobs(cluster.home).get(url.rpartition("/")[2])


def overhead(folder, count=2000):
    """A photo's CPU time in all processes, at ViT-B's sizes, less that of the model's batches.

    The photos are real ones where ../shared/data is there.
    """
    real = sorted(_REAL.glob("*/*"))[::5]

    def draw(number, size):
        return Image.open(real[number]).convert("RGB").resize(size)

    figures = {"photos": "real" if real else "drawn"}
    with deployment(folder, waits=0, models="wide") as cluster:
        install(cluster.home, WIDE)
        worker, api = cluster.start("worker", faults=True), cluster.ready(cluster.api())
        parts = {"api": api, "worker": worker, "redis": cluster.redis.process}
        job_seconds(api, linked_photos(folder / "photos" / "warm", 600))
        for size in ((299, 224), (500, 375)):
            name = "{} x {}".format(*size)
            photos = linked_photos(folder / "photos" / name, count, size, draw if real else picture)
            (cluster.home / "engine-seconds").write_text("")
            before, own = cpu_seconds(**parts), sum(family(worker)[0].cpu_times()[:2])
            _, url = job_seconds(api, photos)
            used = {k: seconds - before[k] for k, seconds in cpu_seconds(**parts).items()}
            own = sum(family(worker)[0].cpu_times()[:2]) - own
            engine = sum(map(float, (cluster.home / "engine-seconds").read_text().split()))
            used |= {"decoders": used["worker"] - own, "worker": own - engine}
            used["all"] = sum(used.values())
            figures[name] = {k: round(seconds * 1e3 / count, 2) for k, seconds in used.items()}
        figures["kb_a_result"] = round(_stored(cluster, url).read().chunk_bytes / count / 1e3, 1)
    return figures["299 x 224"]["all"] <= 3, figures


def spread(folder, count=600, wait=0.05):
    """One job on one worker and then on four, with a model that only waits."""
    photos, seconds = linked_photos(folder / "photos" / "many", count), {}
    warm = linked_photos(folder / "photos" / "warm", 160)
    with deployment(folder, waits=wait) as cluster:
        api = cluster.api()
        for workers, more in ((1, 1), (4, 3)):
            for worker in [cluster.start("worker", faults=True) for _ in range(more)]:
                cluster.ready(worker)
            job_seconds(cluster.ready(api), warm)
            seconds[workers], url = job_seconds(api, photos)
        whole = is_whole(api, url)
    ratio = seconds[1] / seconds[4]
    return whole and ratio >= 3.5, {"seconds": seconds, "ratio": round(ratio, 2)}


def beside(folder, requests=60):
    """A single request's time, idle and beside jobs that ask for much."""
    photos, photo = linked_photos(folder / "photos", 5000), encode(picture())
    heavy = {
        "lime": {"method": "lime"},
        "interventions": {"target": None, "top_k": 10, "interventions": True},
    }

    def times(api):
        found = []
        for _ in range(requests):
            time.sleep(0.03)
            start = time.perf_counter()
            ask(api, photo, target=0).raise_for_status()
            found.append((time.perf_counter() - start) * 1e3)
        return {f"p{q}": round(np.percentile(found, q), 1) for q in (50, 95)}

    figures = {}
    with deployment(folder, models="wide") as cluster:
        install(cluster.home, WIDE)
        worker = cluster.start("worker", faults=True)
        for mode in ("redis", "serve"):
            api = cluster.ready(
                cluster.api() if mode == "redis" else cluster.api(mode, redis_url="")
            )
            figures[mode] = {"idle": times(api)}
            for name, options in heavy.items():
                url = submit(api, photos, **options)
                job_when(api.http, url, lambda job: job["done"] > 1)
                figures[mode][name] = times(api)
                assert api.http.delete(url).json()["state"] == "cancelled"
            worker.kill()
    worst = max(ms[name]["p50"] / ms["idle"]["p50"] for ms in figures.values() for name in heavy)
    return bool(worst <= 10), {"ms": figures, "worst_ratio_of_medians": round(worst, 1)}


def frozen(folder):
    """A job's API is killed and its worker stopped, and so is a build's process. Both must end."""
    photos = linked_photos(folder / "photos" / "many", 600)
    classes = class_photos(folder / "photos" / "classes", 12, 8)
    with deployment(folder, waits=0.01) as cluster:
        workers = [cluster.ready(cluster.start("worker", faults=True)) for _ in range(2)]
        api = cluster.ready(cluster.api(faults=True))
        with cluster.holding(workers[0], at_least=2) as caught:
            job = _stored(cluster, url := submit(api, photos))
            api.kill()
            caught()
            for process in (stopped := family(workers[0])):
                process.suspend()
        start = time.monotonic()
        wait_until(lambda: job.read().ended_at)
        seconds = {"job": round(time.monotonic() - start, 1)}
        for process in stopped:
            process.resume()
        api, builder = cluster.api(faults=True), cluster.start("build-worker", faults=True)
        body = {"folder": str(classes), "name": "new"}
        build = submitted(api.http.post("/banks/tiny/builds", json=body))
        wait_until((cluster.home / "banks/tiny/.drafts/new/0.safetensors").exists)
        family(builder)[1].send_signal(signal.SIGSTOP)
        start = time.monotonic()
        said = job_when(api.http, build, lambda job: job["error"])["error"]["detail"]
        state = job_when(api.http, build)["state"]
        seconds["build"] = round(time.monotonic() - start, 1)
        whole = is_whole(api, url)
    return whole and state == "finished", {"ended_after_s": seconds, "build_said": said}


def evict(folder, seconds=20):
    """Redis is at its limit, with `allkeys-lru`, while another program keeps writing to it."""
    photos = linked_photos(folder / "photos", 600)
    with deployment(folder, waits=0.04) as cluster:
        cluster.start("worker", faults=True)
        api, redis = cluster.ready(cluster.api(faults=True)), cluster.redis.client
        url = submit(api, photos)
        job_when(api.http, url, lambda job: job["done"])
        redis.config_set("maxmemory-policy", "allkeys-lru")
        redis.config_set("maxmemory", redis.info("memory")["used_memory"] + 200_000)
        until, number = time.monotonic() + seconds, 0
        while time.monotonic() < until:
            pipe = redis.pipeline(transaction=False)
            for _ in range(20):
                pipe.set(f"other:{(number := number + 1)}", bytes(20_000))
            pipe.execute(raise_on_error=False)
            time.sleep(0.1)
        done = api.http.get(url).json()["done"]
        redis.config_set("maxmemory", 0)
        whole, evicted = is_whole(api, url), redis.info("stats")["evicted_keys"]
    return whole and evicted > 0, {"evicted_keys": evicted, "done_meanwhile": f"{done} of 600"}


def results_fill_the_disk(folder):
    """A job's own results fill a real file system. Its purge must let the next job finish."""
    many, few = (linked_photos(folder / "photos" / str(count), count) for count in (500, 20))
    with small_disk(folder / "home") as refusal:
        if refusal:
            return None, {"reason": refusal}
        with deployment(folder) as cluster:
            cluster.logs = folder
            cluster.start("worker", faults=True)
            api = cluster.ready(cluster.api(faults=True))
            url = submit(api, many, method="saliency")
            held = job_when(api.http, url, lambda job: job["error"] or job["ended_at"])
            purge = api.http.delete(f"{url}?purge=true").status_code
            whole = is_whole(api, submit(api, few))
    seen = held["error"] and held["error"]["code"], purge, whole
    return seen == ("disk_full", 200, True), {"done": held["done"], "seen": seen}


def scale(folder):
    """A job of ten times the photos must cost in proportion, and take no more memory."""
    counts, figures = (10_000, 100_000), {}
    with deployment(folder, waits=0) as cluster:
        worker, api = cluster.start("worker", faults=True), cluster.ready(cluster.api())
        parts = {"api": api, "worker": worker, "redis": cluster.redis.process}
        job_seconds(api, linked_photos(folder / "photos" / "warm", 2000, (80, 80)))
        for count in counts:
            photos = linked_photos(folder / "photos" / str(count), count, (80, 80))
            before = sum(cpu_seconds(**parts).values())
            with peak_megabytes(**parts) as peak:
                seconds, url = job_seconds(api, photos)
            cpu = sum(cpu_seconds(**parts).values()) - before
            figures[count] = {"seconds": round(seconds, 1), "cpu_s": round(cpu, 1), "mb": peak}
            job = _stored(cluster, url)
            lines = enumerate(job.results(job.read()))
            assert sum(line.startswith(b'{"index":%d,' % at) for at, line in lines) == count
    small, large = (figures[count] for count in counts)
    ratio = large["cpu_s"] / small["cpu_s"]
    is_flat = all(large["mb"][part] < small["mb"][part] + 15 for part in parts)
    return ratio < 12 and is_flat, figures | {"cpu_ratio": round(ratio, 1)}


def listing(folder, requests=100):
    """The API's CPU time for `GET /jobs`."""
    photos, figures = linked_photos(folder / "photos", 1), {}
    with deployment(folder) as cluster:
        cluster.start("worker", faults=True)
        job = _stored(cluster, job_seconds(cluster.ready(cluster.api()), photos)[1])
        for first, count in ((1, 200), (200, 20_000)):
            for number in range(first, count):
                (copy := job.folder.with_name(f"{job.id[:12]}{number:020x}")).mkdir()
                shutil.copy(job.folder / "job.json", copy)
            api = cluster.api()
            assert not api.http.get("/jobs?kind=build").json()["jobs"]
            time.sleep(3)  # for the search for expired jobs, with which an API starts
            figures[count] = {}
            for name, is_changed in (("ms", False), ("ms_after_a_new_job", True)):
                before = cpu_seconds(api=api)["api"]
                for _ in range(requests):
                    if is_changed:
                        job.folder.parent.touch()
                    assert len(api.http.get("/jobs").json()["jobs"]) == 50
                used = cpu_seconds(api=api)["api"] - before
                figures[count][name] = round(used * 1e3 / requests, 2)
    ratio = figures[20_000]["ms"] / figures[200]["ms"]
    return ratio <= 2, figures | {"ratio": round(ratio, 2)}
