"""The wall-clock time of jobs on photos in a bucket, against the same jobs on a disk.

It needs SeaweedFS (`make seaweedfs`), and a model in the home with ImageNet's classes, such as
ResNet-18. The bucket is served on loopback, behind a proxy that holds every request.
"""

import argparse
import os
import shutil
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import httpx
import psutil

from benchmarks.speed.classes import sample
from benchmarks.storing import store
from tests.api.support import serving
from tests.buckets.s3 import Proxy, SeaweedFS, environment
from tests.deploy.cluster import submitted
from tokencx_core.catalog import find_model
from tokencx_core.datasets import list_photos, prefetched
from tokencx_core.settings import Settings, load_settings
from tokencx_core.storage.buckets import as_path

METHOD = (
    "One server ran the same job on the same photos from its disk and from SeaweedFS on loopback, "
    "behind a proxy that held every request for {delay} ms. The two alternated in the order disk, "
    "bucket, bucket, disk. A time is the wall clock from the submission, which lists the photos, "
    "to the job's end, and the ratio is the median over the adjacent pairs. The explanation jobs "
    "followed one untimed job from each source. A build starts a new process each time. The CPU "
    "times cover the server, its child processes, the proxy and SeaweedFS. The machine's two cores "
    "were shared with other work, as its load average shows, so single times vary widely."
)


def cpu_seconds() -> float:
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


def run_job(client: httpx.Client, route: str, body: dict[str, object]) -> tuple[float, float]:
    """Return the job's seconds on the wall clock and on the CPU."""
    started, used = time.perf_counter(), cpu_seconds()
    url = submitted(client.post(route, json=body))
    while not (job := client.get(url).json())["ended_at"]:
        time.sleep(0.1)
    if job["state"] != "finished" or job["failed"]:
        raise SystemExit(f"The job failed: {job}")
    return time.perf_counter() - started, cpu_seconds() - used


def alternate(run: Callable[[str], tuple[float, float]], pairs: int) -> dict[str, object]:
    times: dict[str, list[tuple[float, float]]] = {"disk": [], "bucket": []}
    for pair in range(pairs):
        for source in sorted(times, reverse=pair % 2 == 0):
            times[source].append(run(source))
    both = list(zip(times["bucket"], times["disk"], strict=True))
    return {
        "ratio": round(statistics.median(bucket[0] / disk[0] for bucket, disk in both), 2),
        "cpu_ratio": round(statistics.median(bucket[1] / disk[1] for bucket, disk in both), 2),
        **{f"{name}_seconds": [round(wall, 1) for wall, _ in own] for name, own in times.items()},
        **{f"{name}_cpu_seconds": [round(cpu, 1) for _, cpu in own] for name, own in times.items()},
        "load_average": round(os.getloadavg()[0], 1),
    }


def reading_alone(url: str) -> dict[str, object]:
    """Return what one process can fetch with no model, which bounds a job on a faster device."""
    entries = list_photos(as_path(url)).entries
    started, used = time.perf_counter(), time.process_time()
    for entry in prefetched(entries):
        entry.read()
    return {
        "photos_per_second": round(len(entries) / (time.perf_counter() - started)),
        "cpu_ms_per_photo_with_proxy": round((time.process_time() - used) / len(entries) * 1e3, 1),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("job", choices=["explain", "build"])
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--photos", type=int, default=40)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--delay", type=int, default=30, help="in milliseconds")
    options = parser.parse_args()
    own_home = load_settings().home
    spec = find_model(own_home, options.model)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch).resolve()
        for part in ("models", "banks"):
            if (own_home / part / spec.name).is_dir():
                shutil.copytree(own_home / part / spec.name, work / "home" / part / spec.name)
        photos = sample(options.data / "train", work / "photos", 2, options.photos // 2)
        (work / "s3").mkdir()
        with SeaweedFS(work / "s3") as s3, (proxy := Proxy(s3.port)).running() as endpoint:
            os.environ.update(environment(endpoint))
            folders = {"disk": str(photos), "bucket": s3.put_folder("photos/set", photos)}
            proxy.delay = options.delay / 1000
            roots = ",".join(folders.values())
            settings = Settings(
                home=work / "home", models=(spec.name,), image_roots=roots, device="cpu", threads=1
            )
            with serving(settings) as client:

                def run(source: str, part: str = "") -> tuple[float, float]:
                    body: dict[str, object] = {"folder": folders[source] + part}
                    if options.job == "explain":
                        return run_job(client, "/jobs", body)
                    body["name"] = f"bank-{time.time_ns()}"
                    return run_job(client, f"/banks/{spec.name}/builds", body)

                for source in folders if options.job == "explain" else ():
                    run(source, f"/{min(photos.iterdir()).name}")
                found = {"photos": options.photos, **alternate(run, options.pairs)}
            figures = {options.job: found, "reading_alone": reading_alone(folders["bucket"])}
    print(figures)
    method = METHOD.format(delay=options.delay)
    store("buckets", {"method": method, "model": spec.architecture, **figures})


if __name__ == "__main__":
    main()
