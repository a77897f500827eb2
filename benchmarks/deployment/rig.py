"""What the trials share: a home with the tests' small model, and callers that keep asking."""

import threading
import time
from collections import Counter
from contextlib import contextmanager

import psutil

from tests.api.support import encode, make_bank, picture
from tests.conftest import TINY
from tests.deploy.cluster import Cluster, RedisServer, ask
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
def deployment(folder, **settings):
    """A cluster with no process yet, whose Redis is its `redis`. Settings are the defaults."""
    home = install(folder / "home", TINY)
    with (
        RedisServer(folder / "redis") as redis,
        Cluster(home, redis.url, image_roots=folder / "photos", **settings) as cluster,
    ):
        cluster.redis = redis
        yield cluster


def linked_photos(folder, count, size=(150, 100)):
    """`count` photos that are links to 50 files."""
    folder.mkdir(parents=True)
    for number in range(count):
        if number < 50:
            picture(number, size).save(folder / f"{number:05}.jpg")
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


def megabytes(process):
    return round(psutil.Process(process.pid).memory_info().rss / 1e6, 1)


@contextmanager
def peak_megabytes(**processes):
    peaks, done = dict.fromkeys(processes, 0), threading.Event()

    def watch():
        while not done.wait(0.05):
            peaks.update({k: max(peaks[k], megabytes(p)) for k, p in processes.items()})

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield peaks
    finally:
        done.set()
        watcher.join()
