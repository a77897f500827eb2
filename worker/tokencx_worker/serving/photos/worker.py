"""Keeps the model busy with chunks: while one is computed, others are read and written.

Each decoder has a thread that takes a chunk, and sees it through. One more thread renews their
leases, and offers the queue whatever the jobs on disk still need.
"""

import logging
import os
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

from tokencx_core.errors import InvalidOption, TokencxError, UnknownJob
from tokencx_core.jobs.chunks import Chunk, ChunkQueue, is_to_do, offer
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.logs import request_id, traffic
from tokencx_core.settings import Settings
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.photos.decoder import Decoder, DecoderDied
from tokencx_worker.serving.photos.explaining import ChunkExplainer
from tokencx_worker.serving.photos.files import CannotFinish, failure_of
from tokencx_worker.serving.photos.runner import Withdrawn

log = logging.getLogger(__name__)

_IDLE_SECONDS = 0.1  # between two looks at an empty queue
_PAUSE_SECONDS = 2  # of a job that waits for something
_SLOW_SECONDS = 1.0  # a worker holds one such chunk of a job, and leaves the next to others


class ChunkWorker:
    def __init__(self, settings: Settings, explainer: BatchExplainer, queue: ChunkQueue) -> None:
        self._settings, self._models, self._queue = settings, explainer.models, queue
        self._jobs = Jobs(settings.home)
        self._chunks = ChunkExplainer(settings, explainer, self._note_pace)
        self._paces: dict[str, tuple[int, float]] = {}  # by job: a chunk's photos and seconds
        self._in_hand: dict[Decoder, Chunk] = {}
        self._ended: set[str] = set()  # of the jobs in hand
        self._order: deque[str] = deque()  # of the models, which take turns too
        self._taking, self._changed = threading.Lock(), threading.Condition()
        self._stopping, self._stopped = threading.Event(), threading.Event()
        self._has_long_work = threading.Event()  # worth the start of the other decoders
        self._faults: dict[str, str] = {}

    @contextmanager
    def running(self, *, eager: bool) -> Iterator[None]:
        """With `eager`, one decoder starts before a job needs it. Chunks in hand are given back."""
        on_gpu = self._models.device.type == "cuda"
        count = self._settings.decoders or (min(max(os.cpu_count() or 2, 2), 8) if on_gpu else 2)
        share = self._settings.decode_memory_bytes // count
        lock = Path(tempfile.gettempdir(), f"tokencx-{uuid.uuid4().hex}.lock")
        self._decoders = [Decoder(self._settings, share, lock) for _ in range(count)]
        takers = [_thread(partial(self._keep_taking, each, eager)) for each in self._decoders]
        keepers = [_thread(self._keep_renewing), _thread(self._keep_offering)]
        try:
            yield
        finally:
            self._stopping.set()
            self._has_long_work.set()
            self.wake()
            for thread in takers:
                thread.join()
            self._stopped.set()
            for thread in keepers:
                thread.join()
            self._queue.close()
            lock.unlink(missing_ok=True)

    def wake(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _keep_taking(self, decoder: Decoder, eager: bool) -> None:
        if decoder is not self._decoders[0]:
            self._has_long_work.wait()
            eager = not self._stopping.is_set()
        if eager:
            with self._surviving("start a decoder"):
                decoder.start()
        while not self._stopping.is_set():
            with self._taking:
                if (chunk := self._next(decoder)) and chunk.deaths:
                    # It runs alone, so that if it kills again, no other chunk takes the blame.
                    with self._changed:
                        self._changed.wait_for(lambda: len(self._in_hand) == 1)
                    self._see_through(chunk, decoder)
                    continue
            if chunk:
                self._see_through(chunk, decoder)
        decoder.stop()

    def _next(self, decoder: Decoder) -> Chunk | None:
        while not self._stopping.is_set():
            held = {chunk.job for chunk in list(self._in_hand.values())}
            sizes = dict.fromkeys(held, 0) | {
                job: 0 if job in held and seconds > _SLOW_SECONDS else size
                for job, (size, seconds) in list(self._paces.items())
            }
            if sorted(self._order) != (ready := self._ready()):
                self._order = deque(ready)
            with self._surviving("take a chunk"):
                if self._order and (chunk := self._queue.take(list(self._order), sizes)):
                    self._order.rotate(-self._order.index(chunk.model) - 1)
                    self._in_hand[decoder] = chunk
                    return chunk
            with self._changed:
                if held == {chunk.job for chunk in list(self._in_hand.values())}:
                    self._changed.wait(_IDLE_SECONDS)
        return None

    def _see_through(self, chunk: Chunk, decoder: Decoder) -> None:
        request_id.set(chunk.job)
        started, died, goes_on = time.monotonic(), False, False
        with self._surviving("store a job's state"), suppress(Withdrawn, UnknownJob):
            try:
                goes_on = self._explain(self._jobs.get(chunk.job), chunk, decoder)
            except DecoderDied:
                log.error("A decoder died on photos %d to %d.", chunk.start, chunk.stop - 1)
                died = True
        with self._surviving("give a chunk back"):
            died |= bool(self._models.lost)
            if not (goes_on or died or self._stopping.is_set()):
                self._queue.withdraw(chunk.job, chunk.model)
            self._queue.release(chunk, died=died)
        fields = {
            "start": chunk.start,
            "stop": chunk.stop,
            "ms": (time.monotonic() - started) * 1e3,
        }
        traffic.info("chunk", extra={"fields": {key: round(n) for key, n in fields.items()}})
        with self._changed:
            del self._in_hand[decoder]
            self._changed.notify_all()

    def _explain(self, job: Job, chunk: Chunk, decoder: Decoder) -> bool:
        """Whether the job goes on. Whatever is not stored is offered again."""

        def is_wanted() -> bool:
            return not (self._stopping.is_set() or job.id in self._ended)

        record = job.read()
        if record.ended_at is not None or record.not_before > time.time():
            return False
        try:
            if is_to_do(record, chunk):
                self._chunks.explain(job, record, chunk, decoder, is_wanted)
            return True
        except (Withdrawn, DecoderDied):
            raise
        except CannotFinish as error:
            job.end("failed", InvalidOption(str(error)))
        except Exception as error:
            if not self._models.lost:
                job.read()  # no more need be said if it has gone
                cause = failure_of(error)
                if not record.error or record.error.code != cause.code:
                    log.warning("The job waits: %s", cause.detail)
                job.hand_back(cause, _PAUSE_SECONDS)
        return False

    def _note_pace(self, job: str, size: int, seconds: float) -> None:
        self._paces[job] = size, seconds
        self.wake()

    def _keep_renewing(self) -> None:
        was_busy = False
        while not self._stopped.wait(0.25):
            is_busy = bool(self._in_hand) and self._decoders[0].has_started
            if was_busy and is_busy:
                self._has_long_work.set()
            was_busy = is_busy
            for decoder in self._decoders:
                decoder.kill_if_stuck(self._settings.batch_timeout)
            with self._surviving("renew leases"):
                self._queue.renew(list(self._in_hand.values()))

    def _keep_offering(self) -> None:
        while not self._stopping.wait(0.5 if self._ready() else _IDLE_SECONDS):
            with self._surviving("look for jobs"):
                self._offer_all()

    def _offer_all(self) -> None:
        seen = {chunk.job for chunk in list(self._in_hand.values())} | set(self._paces)
        unfinished = self._jobs.unfinished()
        self._ended = seen - {job.id for job, _ in unfinished}
        for id in self._ended:
            self._paces.pop(id, None)
        for model in self._ready():
            jobs = [j for j, its in unfinished if its.model == model and its.kind == "explain"]
            known = self._queue.known(model) if jobs else []
            for job in jobs:
                with suppress(TokencxError):
                    if job.is_cancelled():
                        job.end("cancelled")
                    offer(self._queue, job, model, known)

    def _ready(self) -> list[str]:
        return sorted(status.name for status in self._models.status() if status.state == "ready")

    @contextmanager
    def _surviving(self, what: str) -> Iterator[None]:
        """The queue or the disk may be away for long, so a fault is logged once."""
        try:
            yield
        except Exception as error:
            if self._faults.get(what) != str(error):
                log.warning("Cannot %s: %s", what, error)
            self._faults[what] = str(error)
        else:
            self._faults.pop(what, None)


def _thread(work: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=work, name="tokencx-jobs", daemon=True)
    thread.start()
    return thread
