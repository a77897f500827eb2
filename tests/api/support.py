"""Photos, banks and servers for the tests of the API and of the command line."""

import asyncio
import io
import socket
import threading
import time
from contextlib import contextmanager

import numpy as np
import uvicorn
from fastapi.testclient import TestClient
from PIL import Image

from tokencx_api.app import create_app
from tokencx_bank_store import BankConfig, BankStore
from tokencx_core.tasks import ModelStatus
from tokencx_worker.serving.embedded import EmbeddedQueue

READY = ModelStatus("tiny", "ready", "cpu")


class StuckQueue:
    """Stays in a state that the real queue only passes through: it raises, or never answers."""

    def __init__(self, *statuses, error=None):
        self.statuses, self.error = list(statuses or [READY]), error
        self.asked, self.cancelled, self.closed, self.builds = [], False, False, False

    async def start(self):
        pass

    async def close(self):
        self.closed = True

    async def models(self):
        return self.statuses

    async def has_build_worker(self):
        return self.builds

    async def submit_job(self, job_id):
        pass

    async def withdraw_job(self, job_id, model):
        pass

    async def explain(self, task):
        self.asked.append(task)
        if self.error:
            raise self.error
        try:
            await asyncio.Event().wait()
        finally:
            self.cancelled = True


def picture(seed=0, size=(150, 100)):
    blobs = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def encode(image, kind="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, kind, **options)
    return buffer.getvalue()


def make_bank(home, spec, name, *, rank=3, exemplars=(), activate=True):
    """A bank for tench and goldfish."""
    store = BankStore(home)
    config = BankConfig(model=spec.name, rank=rank, block=spec.block, provenance={"seed": 7})
    with store.draft(spec, name, config) as draft:
        for class_id in (0, 1):
            basis = np.random.default_rng(class_id).random((spec.channels, rank)) ** 4
            draft.add_class(class_id, basis, exemplars, {"relative_error": 0.5})
        bank = draft.finish()
    if activate:
        store.activate(spec, name)
    return bank


PATIENCE_SECONDS = 120


def wait_until(condition):
    give_up = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.01)


@contextmanager
def serving(settings, queue=None, **changes):
    """A client of the app. With no `queue`, the real one, once its models have loaded."""
    settings = settings.model_copy(update=changes)
    app = create_app(settings, queue or EmbeddedQueue(settings))
    with TestClient(app, raise_server_exceptions=False) as client:
        if queue is None:
            wait_until(lambda: '"loading"' not in client.get("/models").text)
        yield client


@contextmanager
def listening(app):
    """The port of a real server, of an application or a whole configuration."""
    config = app if isinstance(app, uvicorn.Config) else uvicorn.Config(app, log_config=None)
    server = uvicorn.Server(config)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            wait_until(lambda: server.started)
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


def explain(client, data, **options):
    response = client.post("/explain", content=data, params=options)
    assert response.status_code == 200, response.text
    return response.json()


def saliency(answer):
    return np.array(answer["explanations"][0]["saliency"])


def assert_problem(response, status, code, words=""):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    problem = response.json()
    assert (problem["status"], problem["code"]) == (status, code)
    assert words in problem["detail"]
