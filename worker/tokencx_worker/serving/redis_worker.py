"""`tokencx worker`: keeps its models loaded, and serves single requests and chunks from Redis."""

import logging
import os
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

from redis import RedisError

from tokencx_core.broker.layout import LANES, Lane
from tokencx_core.broker.presence import Presence
from tokencx_core.errors import NotReady
from tokencx_core.logs import traffic
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.photos.worker import ChunkWorker
from tokencx_worker.serving.request_stream import Request, RequestStream
from tokencx_worker.serving.rq_chunks import RqChunks

log = logging.getLogger(__name__)


class RedisWorker:
    def __init__(self, settings: Settings, stopping: threading.Event) -> None:
        self._settings, self._stopping = settings, stopping
        self._stream = RequestStream(settings)
        self._explainer = BatchExplainer(
            settings, self._is_awaited, serve_quick_tasks=self._serve_quick_requests
        )
        self._models = self._explainer.models
        self._names = [status.name for status in self._models.status()]
        self._chunks = ChunkWorker(settings, self._explainer, RqChunks(settings))
        self._presence = Presence(settings, "worker", self._offered_models)
        self._models.held_back = lambda: self._presence.problem
        self._in_hand: list[Request] = []  # replaced, never changed, since another thread reads it
        self._claimed_at = 0.0
        self._stopped = threading.Event()

    def run(self) -> None:
        """Work until `stopping` is set. The requests in hand are answered first."""
        threading.Thread(target=self._keep_watch, name="tokencx-watchdog", daemon=True).start()
        load = partial(self._models.load_and_follow, self._stopped)
        threading.Thread(target=load, name="tokencx-loader", daemon=True).start()
        try:
            with self._presence, self._chunks.running(eager=True):
                self._stream.forget_dead_consumers(self._names)
                while not self._stopping.is_set():
                    try:
                        self._serve_or_wait()
                    except (RedisError, OSError):  # `Presence` logs an outage
                        self._stopping.wait(0.25)
        finally:
            self._stopped.set()

    def _offered_models(self) -> list[ModelStatus]:
        return [] if self._stopping.is_set() else self._models.status()

    def _ready_models(self) -> list[str]:
        return [status.name for status in self._offered_models() if status.state == "ready"]

    def _serve_or_wait(self) -> None:
        if lost := self._models.lost:
            raise NotReady(lost)
        if not (ready := self._ready_models()):
            if all(status.state == "failed" for status in self._models.status()):
                raise NotReady("No model could be loaded; the log has the reasons.")
            self._stopping.wait(0.05)
            return
        # The device first: while a job's pass runs here, another worker may take the requests.
        with self._models.device_lock:
            has_served = self._serve(LANES)
        if not has_served:
            self._stream.wait(ready, 0.5)

    def _serve_quick_requests(self) -> None:
        """Called between two passes of a slow request. A retried one must run alone."""
        if not any(request.is_retry for request in self._in_hand):
            with suppress(RedisError, OSError):
                self._serve(["quick"])

    def _serve(self, lanes: Sequence[Lane]) -> bool:
        """Claim a batch and answer it. Return whether there was one."""
        ready = self._ready_models()
        requests = self._stream.claim(ready, self._models.batch, lanes) if ready else []
        if not requests:
            return False
        self._claimed_at = started = time.monotonic()
        self._in_hand = [*self._in_hand, *requests]
        # Some tasks take minutes, so no answer waits for a later one of theirs.
        alone = [r for r in requests if isinstance(r.task, Task) and r.task.runs_alone]
        together = [request for request in requests if request not in alone]
        try:
            for part in filter(None, [together, *([request] for request in alone)]):
                self._answer(part)
        finally:
            self._let_go(requests)
        tasks = [request.task for request in requests if isinstance(request.task, Task)]
        fields = {
            "size": len(tasks),
            "ms": round((time.monotonic() - started) * 1e3, 1),
            "request_ids": list(dict.fromkeys(task.request_id for task in tasks)),
        }
        traffic.info("batch", extra={"fields": fields})
        return True

    def _answer(self, requests: list[Request]) -> None:
        tasks = [request.task for request in requests if isinstance(request.task, Task)]
        computed = iter(self._explainer.run(tasks))
        results = [(r, next(computed) if isinstance(r.task, Task) else r.task) for r in requests]
        self._let_go(requests)
        if self._models.lost:
            self._stream.hand_back([r for r, result in results if isinstance(result, NotReady)])
            results = [pair for pair in results if not isinstance(pair[1], NotReady)]
        if results:
            self._stream.answer(results)

    def _let_go(self, requests: list[Request]) -> None:
        done = set(requests)
        self._in_hand = [request for request in self._in_hand if request not in done]

    def _is_awaited(self, task: Task) -> bool:
        return self._stream.is_awaited(next(r for r in self._in_hand if r.task is task))

    def _keep_watch(self) -> None:
        """Renew the requests in hand, and end the process if a native call is stuck."""
        while not self._stopped.wait(min(1, self._settings.worker_lease / 4)):
            if self._in_hand:
                silence = time.monotonic() - max(self._claimed_at, self._explainer.last_progress)
            else:
                silence = self._models.device_lock.job_silence()
            if silence > self._settings.batch_timeout:
                log.error("A batch has outlasted TOKENCX_BATCH_TIMEOUT; exiting.")
                os._exit(1)
            with suppress(RedisError, OSError):
                self._stream.renew(self._in_hand)
