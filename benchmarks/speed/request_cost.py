"""The API's CPU time for one request of 500 x 375, with a real worker and Redis, one at a time.

python -m benchmarks speed.request_cost DATA [--beside CHECKOUT]

Another version's checkout takes turns with this one, on the same home and photos. The model is the
tests' small one at 224 pixels, with a bank of rank 8, so that tasks and answers have ViT-B's sizes.
"""

import argparse
import io
import os
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from unittest.mock import patch

import psutil
from PIL import Image

from benchmarks.storing import store
from tests.api.support import encode, make_bank
from tests.deploy.cluster import ROOT, Cluster, RedisServer
from tests.slow.deployment.rig import WIDE, install
from tokencx_core.catalog import model_folder

METHOD = (
    "The API process's CPU time for one request at a time, with a real worker and Redis. The "
    "photos are JPEGs of 500 x 375, and the answers have the size of ViT-B's at rank 8."
)
PACKAGES = ("", "api", "core", "worker", "bank_store")


def start(stack, checkout, home, folder):
    redis = stack.enter_context(RedisServer(folder))
    cluster = stack.enter_context(Cluster(home, redis.url, models=WIDE.name, threads=1))
    cluster.logs = folder
    path = os.pathsep.join(str(checkout / package) for package in PACKAGES)
    with patch.dict(os.environ, PYTHONPATH=path, PYTHONSAFEPATH="1", PYTHONDONTWRITEBYTECODE="1"):
        cluster.start("worker")
        return cluster.ready(cluster.api())


def ask(api, photos):
    """CPU seconds."""
    process = psutil.Process(api.pid)
    before = sum(process.cpu_times()[:2])
    for photo in photos:
        api.http.post("/explain?target=0", files={"image": photo}).raise_for_status()
    return sum(process.cpu_times()[:2]) - before


def resize(photos):
    """CPU seconds of what no version can leave out."""
    before = time.process_time()
    for photo in photos:
        Image.open(io.BytesIO(photo)).resize(WIDE.size, Image.Resampling[WIDE.resample.upper()])
    return time.process_time() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--beside", type=Path)
    parser.add_argument("--rounds", type=int, default=4)
    given = parser.parse_args()
    files = sorted(given.data.glob("val/*/*"))[::5][:50]
    images = (Image.open(file).convert("RGB").resize((500, 375)) for file in files)
    photos = [encode(image, "JPEG", quality=90) for image in images]
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        home = install(Path(folder, "home"), WIDE)
        spec = WIDE.model_dump_json(exclude_unset=True)  # with no field that an older one lacks
        (model_folder(home, WIDE.name) / "model.json").write_text(spec)
        make_bank(home, WIDE, "eight", rank=8)
        checkouts = [ROOT, *filter(None, [given.beside])]
        apis = {
            str(checkout): start(stack, checkout.resolve(), home, Path(folder, str(number)))
            for number, checkout in enumerate(checkouts)
        }
        seconds = dict.fromkeys([*apis, "Pillow alone"], 0.0)
        for api in apis.values():
            ask(api, photos[:10])
        for _ in range(given.rounds):
            for name, api in apis.items():
                seconds[name] += ask(api, photos)
            seconds["Pillow alone"] += resize(photos)
    ms = {name: round(1e3 * own / given.rounds / len(photos), 1) for name, own in seconds.items()}
    print(ms)
    store(
        "request_cost", {"method": METHOD, "api_ms": ms[str(ROOT)], "pillow_ms": ms["Pillow alone"]}
    )


if __name__ == "__main__":
    main()
