"""What the trials share: a home with the tests' small model, and callers that keep asking."""

import json
import subprocess
import threading
import time
from collections import Counter
from contextlib import contextmanager
from datetime import datetime

import psutil

from tests.api.support import encode, make_bank, picture
from tests.conftest import TINY
from tests.deploy.cluster import Cluster, RedisServer, ask, job_when, submitted
from tokencx_core.catalog import model_folder

WIDE = TINY.model_copy(
    update={
        "name": "wide",
        "input_size": 224,
        "architecture_args": TINY.architecture_args | {"img_size": 224},
    }
)


def install(home, spec):
    from safetensors.torch import save_file

    from tokencx_worker.engine.networks import seeded_network

    folder = model_folder(home, spec.name)
    folder.mkdir(parents=True)
    (folder / "model.json").write_text(spec.model_dump_json())
    network = seeded_network(spec.architecture, **spec.architecture_args)
    save_file(network.state_dict(), folder / "model.safetensors")
    make_bank(home, spec, "first", rank=4)
    return home


@contextmanager
def deployment(folder, waits=None, **settings):
    """A cluster with no process yet, whose Redis is its `redis`. Settings are the defaults.

    With `waits`, the model computes once, and then only waits that many seconds for each photo.
    """
    home = install(folder / "home", TINY)
    if waits is not None:
        (home / "waits").write_text(str(waits))
    with (
        RedisServer(folder / "redis") as redis,
        Cluster(home, redis.url, image_roots=folder / "photos", **settings) as cluster,
    ):
        cluster.redis = redis
        yield cluster


@contextmanager
def small_disk(folder):
    """A real file system of 8 MB. Gives the system's refusal, if there is no right to mount one."""
    folder.mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", folder]
    if (refusal := subprocess.run(mount, capture_output=True, text=True)).returncode:
        yield refusal.stderr.strip()
        return
    try:
        yield None
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def linked_photos(folder, count, size=(150, 100), draw=picture):
    """`count` photos that are links to 50 files."""
    folder.mkdir(parents=True)
    for number in range(count):
        if number < 50:
            draw(number, size).save(folder / f"{number:05}.jpg", quality=90)
        else:
            (folder / f"{number:05}.jpg").hardlink_to(folder / f"{number % 50:05}.jpg")
    return str(folder)


class Callers:
    """Each asks about a photo of its own, again and again, until the block ends."""

    def __init__(self, api, count, pause=0.0):
        self.answers = {}  # request id: when it came, and the response
        self._done = threading.Event()
        self._threads = [
            threading.Thread(target=self._call, args=(api, number, pause))
            for number in range(count)
        ]
        self._broken = []

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_):
        self._done.set()
        for thread in self._threads:
            thread.join()

    def statuses(self):
        codes = [response.status_code for _, response in self.answers.values()]
        return dict(Counter([*codes, *self._broken]))

    def _call(self, api, number, pause):
        photo, turn = encode(picture(number)), 0
        while not self._done.wait(pause):
            name, turn = f"{number}-{turn}", turn + 1
            try:
                response = ask(api, photo, name, target=0)
            except Exception as error:
                self._broken.append(type(error).__name__)
            else:
                self.answers[name] = time.monotonic(), response


def family(process):
    """With its children, such as a worker's decoders."""
    parent = psutil.Process(process.pid)
    return [parent, *parent.children(recursive=True)]


def megabytes(process):
    return round(sum(each.memory_info().rss for each in family(process)) / 1e6, 1)


def cpu_seconds(**processes):
    return {k: sum(sum(each.cpu_times()[:4]) for each in family(p)) for k, p in processes.items()}


def submit(api, photos, **options):
    return submitted(api.http.post("/jobs", json={"folder": str(photos), "target": 0, **options}))


def job_seconds(api, photos):
    url = submit(api, photos)
    while not (job := api.http.get(url).json())["ended_at"]:
        time.sleep(0.5)
    assert (job["state"], job["failed"]) == ("finished", 0), job
    began, ended = (datetime.fromisoformat(job[key]) for key in ("created_at", "ended_at"))
    return (ended - began).total_seconds(), url


def is_whole(api, url):
    """It finishes, with an answer for each photo, in order."""
    ended = job_when(api.http, url)
    with api.http.stream("GET", f"{url}/results") as response:
        lines = map(json.loads, response.iter_lines())
        answered = [line["index"] for line in lines if "explanations" in line]
    return ended["state"] == "finished" and answered == list(range(ended["total"]))


@contextmanager
def peak_megabytes(**processes):
    peaks, done = dict.fromkeys(processes, 0), threading.Event()

    def watch():
        while not done.wait(0.2):
            peaks.update({k: max(peaks[k], megabytes(p)) for k, p in processes.items()})

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
