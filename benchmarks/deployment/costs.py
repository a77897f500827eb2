"""Trials of time and memory. Each returns whether it met its target, and its figures."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime

import httpx
import numpy as np
import psutil

from benchmarks.deployment.rig import (
    WIDE,
    deployment,
    install,
    linked_photos,
    megabytes,
    peak_megabytes,
)
from tests.api.support import encode, picture, saliency
from tests.deploy.cluster import ask, job_when, results, submitted
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task


def _cpu_seconds(**processes):
    return {name: sum(psutil.Process(p.pid).cpu_times()[:2]) for name, p in processes.items()}


def _cpu_ms_each(before, count, **processes):
    return {
        k: round((v - before[k]) * 1e3 / count, 2) for k, v in _cpu_seconds(**processes).items()
    }


def _job_seconds(api, photos):
    url = submitted(api.http.post("/jobs", json={"folder": photos, "target": 0}))
    job = job_when(api.http, url, lambda job: job["ended_at"] or time.sleep(0.5))
    assert (job["state"], job["failed"]) == ("finished", 0), job
    began, ended = (datetime.fromisoformat(job[key]) for key in ("created_at", "ended_at"))
    return (ended - began).total_seconds(), url


def crowd(folder, callers=200, waves=5):
    """Photos of 1 MB and a queue of 64, so that some callers must be refused."""
    photos = [encode(picture(n, (300 + n, 200))) + bytes(10**6) for n in range(callers)]

    async def wave(url):
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        async with httpx.AsyncClient(timeout=150, limits=limits, trust_env=False) as client:
            asking = (client.post(f"{url}/explain?target=0", content=photo) for photo in photos)
            return await asyncio.gather(*asking)

    with deployment(folder, max_queue=64) as cluster:
        worker = cluster.start("worker", faults=True)
        api = cluster.ready(cluster.api())
        expected = [saliency(ask(api, photo, target=0).json()) for photo in photos]
        statuses, wrong, peaks = Counter(), 0, []
        for number in range(waves):
            with peak_megabytes(api=api) as peak, ThreadPoolExecutor() as pool:
                with cluster.holding(worker):  # as a slow model would, in every other wave
                    asked = pool.submit(asyncio.run, wave(str(api.http.base_url)))
                    time.sleep(3 * (number % 2))
                for response, own in zip(asked.result(), expected, strict=True):
                    statuses[response.status_code] += 1
                    if response.is_success:
                        wrong += not np.allclose(saliency(response.json()), own, atol=1e-3)
            peaks.append(peak["api"])
        redis_mb = round(cluster.redis.client.info("memory")["used_memory_peak"] / 1e6, 1)
    bound = 150 + 3 * callers  # at rest, and three copies of each body
    met = set(statuses) == {200, 429} and not wrong and max(peaks) < bound
    return met, {"statuses": statuses, "wrong": wrong, "api_peak_mb": peaks, "redis_mb": redis_mb}


def latency(folder, requests=300):
    """The two modes take turns, one request at a time."""
    with deployment(folder) as cluster:
        cluster.start("worker")
        apis = {"redis": cluster.api(), "embedded": cluster.api("serve", redis_url="")}
        for api in apis.values():
            cluster.ready(api)
        times, differing = {mode: [] for mode in apis}, 0
        for number in range(requests):
            photo, answers = encode(picture(number)), []
            for mode, api in apis.items():
                start = time.perf_counter()
                response = ask(api, photo, target=0)
                times[mode].append((time.perf_counter() - start) * 1e3)
                answers.append(response.raise_for_status().json() | {"timings_ms": None})
            differing += answers[0] != answers[1]
    extra = np.subtract(times["redis"], times["embedded"])
    return bool(not differing and np.median(extra) <= 15), {
        "differing_answers": f"{differing} of {requests}",
        "median_ms": {mode: round(np.median(values), 1) for mode, values in times.items()},
        "extra_ms": {f"p{q}": round(np.percentile(extra, q), 1) for q in (50, 95)},
    }


def throughput(folder, count=32, rounds=2):
    """ViT-B/16 on one thread: a job through Redis, in turns with the same batches run directly."""
    from tokencx_worker.explaining.batches import BatchExplainer

    model, photos = "vit_b16_orig", folder / "photos"
    photos.mkdir()
    for number in range(count):
        picture(number, (500, 375)).save(photos / f"{number}.jpg", quality=90)
    tasks = [Task(np.array(picture(n, (224, 224))), model, (0,)) for n in range(count)]
    with deployment(folder, models=model, threads=1) as cluster:
        cluster.start("worker")
        engine = BatchExplainer(
            Settings(home=cluster.home, models=(model,), device="cpu", threads=1)
        )
        engine.models.load()
        api, batch = cluster.ready(cluster.api()), engine.models.batch
        engine.run(tasks[:1])
        ask(api, encode(picture()), target=0).raise_for_status()
        direct = served = 0
        for _ in range(rounds):
            start = time.perf_counter()
            for at in range(0, count, batch):
                assert not any(isinstance(r, Exception) for r in engine.run(tasks[at : at + batch]))
            direct += time.perf_counter() - start
            served += _job_seconds(api, str(photos))[0]
    rates = {"engine": count * rounds / direct, "redis": count * rounds / served}
    return direct / served >= 0.9, {
        "photos_a_second": {name: round(rate, 2) for name, rate in rates.items()},
        "ratio": round(direct / served, 3),
    }


def overhead(folder, count=1500):
    """What a photo costs around the model, at ViT-B's sizes.

    The model is the small one, widened to 224 pixels; its time in the worker is taken off.
    """
    model, photos = "wide", folder / "photos"
    linked_photos(photos, count, size=(500, 375))
    with deployment(folder, models=model, max_batch=64, job_window=256) as cluster:
        install(cluster.home, WIDE)
        worker = cluster.start("worker", faults=True)
        api = cluster.ready(cluster.api())
        ask(api, encode(picture()), target=0).raise_for_status()
        parts = {"api": api, "worker": worker, "redis": cluster.redis.process}
        before, info = _cpu_seconds(**parts), cluster.redis.client.info()
        (cluster.home / "engine-seconds").write_text("")
        _, url = _job_seconds(api, str(photos))
        cpu = _cpu_ms_each(before, count, **parts)
        engine = sum(map(float, (cluster.home / "engine-seconds").read_text().split()))
        cpu["worker"] = round(cpu["worker"] - engine * 1e3 / count, 2)
        sent = cluster.redis.client.info()["total_net_input_bytes"] - info["total_net_input_bytes"]
        stored = (cluster.home / url[1:] / "results.jsonl").stat().st_size
    return True, {
        "cpu_ms_a_photo": cpu,
        "kb_into_redis": round(sent / count / 1e3),
        "kb_a_result": round(stored / count / 1e3, 1),
    }


def scale(folder):
    """A job of ten times the photos must take time in proportion, and no more memory."""
    sizes = {count: linked_photos(folder / "photos" / str(count), count) for count in (1000, 10000)}
    with deployment(folder) as cluster:
        worker = cluster.start("worker")
        api = cluster.ready(cluster.api())
        _job_seconds(api, linked_photos(folder / "photos" / "warm", 100))
        seconds, peaks = {}, {}
        for count, photos in sizes.items():
            with peak_megabytes(api=api, worker=worker, redis=cluster.redis.process) as peak:
                seconds[count], url = _job_seconds(api, photos)
                assert len(results(api.http, url, maps=False)) == count
            peaks[count] = peak
    ratio = seconds[10000] / seconds[1000]
    is_flat = all(peaks[10000][part] < peaks[1000][part] + 15 for part in peaks[1000])
    return ratio < 12 and is_flat, {"seconds": seconds, "ratio": round(ratio, 1), "peak_mb": peaks}


def rest(folder):
    """An API process's memory when idle, after requests, and after reading exemplars."""
    with deployment(folder) as cluster:
        cluster.start("worker")
        api = cluster.ready(cluster.api())
        figures = {"started_mb": megabytes(api)}
        for number in range(50):
            ask(api, encode(picture(number)), format=("json", "png")[number % 2]).raise_for_status()
        figures["after_requests_mb"] = megabytes(api)
        api.http.get("/banks/tiny/classes/0/exemplars").raise_for_status()
        time.sleep(2)
        figures["after_exemplars_mb"] = megabytes(api)
    return max(figures.values()) < 150, figures
