"""Trials of time and memory. Each returns whether it met its target, and its figures."""

import asyncio
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np

from tests.api.support import encode, picture, saliency
from tests.deploy.cluster import ask
from tests.slow.deployment.rig import (
    deployment,
    job_seconds,
    megabytes,
    peak_megabytes,
)
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task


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
    from tokencx_worker.explainer.batches import BatchExplainer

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
            served += job_seconds(api, str(photos))[0]
    rates = {"engine": count * rounds / direct, "redis": count * rounds / served}
    return direct / served >= 0.9, {
        "photos_a_second": {name: round(rate, 2) for name, rate in rates.items()},
        "ratio": round(direct / served, 3),
    }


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
