"""Keeps the model busy with chunks: while one is computed, others are read and written.

Each decoder has a thread that takes a chunk and runs it to its end. One more thread sends the
heartbeats and watches the decoders, and another enqueues whatever the jobs on disk still need.
"""

import logging
import os
import tempfile
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

from tokencx_core.errors import InvalidOption, NotReady, TokencxError, UnknownJob
from tokencx_core.jobs.chunks import Chunk, ChunkDied, ChunkQueue, is_to_do, offer
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.logs import request_id, traffic
from tokencx_core.schemas.jobs import Failure
from tokencx_core.settings import Settings
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.photos.decoder import Decoder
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
        self._stalled: Chunk | None = None  # the last one whose job was told that it hangs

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
            with ExitStack() as turn:
                turn.enter_context(self._taking)
                self._run_next(partial(self._run, decoder, turn))
        decoder.stop()

    def _run_next(self, work: Callable[[Chunk], None]) -> None:
        """Run the next chunk, or wait a moment if there is none."""
        held = {chunk.job for chunk in list(self._in_hand.values())}
        sizes = dict.fromkeys(held, 0) | {
            job: 0 if job in held and seconds > _SLOW_SECONDS else size
            for job, (size, seconds) in list(self._paces.items())
        }
        if sorted(self._order) != (ready := self._ready()):
            self._order = deque(ready)
        with self._surviving("take a chunk"):
            if ready and self._queue.run_next(list(self._order), sizes, work):
                return
        with self._changed:
            if held == {chunk.job for chunk in list(self._in_hand.values())}:
                self._changed.wait(_IDLE_SECONDS)

    def _run(self, decoder: Decoder, turn: ExitStack, chunk: Chunk) -> None:
        """Work on a chunk. Closing `turn` lets the next thread take one."""
        self._order.rotate(-self._order.index(chunk.model) - 1)
        self._in_hand[decoder] = chunk
        if chunk.deaths:  # it runs alone, so that if it kills again, no other chunk is blamed
            with self._changed:
                self._changed.wait_for(lambda: len(self._in_hand) == 1)
        else:
            turn.close()
        request_id.set(chunk.job)
        started, died, goes_on = time.monotonic(), False, False
        with self._surviving("store a job's state"), suppress(Withdrawn, UnknownJob):
            try:
                goes_on = self._explain(self._jobs.get(chunk.job), chunk, decoder)
            except ChunkDied:
                log.error("A decoder died on photos %d to %d.", chunk.start, chunk.stop - 1)
                died = True
        died |= bool(self._models.lost)
        if not (goes_on or died or self._stopping.is_set()):
            with self._surviving("withdraw a job"):
                self._queue.withdraw(chunk.job, chunk.model)
        took_ms = round((time.monotonic() - started) * 1e3)
        fields = {"start": chunk.start, "stop": chunk.stop, "ms": took_ms}
        traffic.info("chunk", extra={"fields": fields})
        with self._changed:
            del self._in_hand[decoder]
            self._changed.notify_all()
        if died:
            raise ChunkDied(self._models.lost or "The chunk's decoder died.")

    def _explain(self, job: Job, chunk: Chunk, decoder: Decoder) -> bool:
        """Return whether the job goes on. Whatever is not stored is enqueued again."""

        def is_wanted() -> bool:
            return not (self._stopping.is_set() or job.id in self._ended)

        record = job.read()
        if record.ended_at is not None or record.not_before > time.time():
            return False
        try:
            if is_to_do(record, chunk):
                self._chunks.explain(job, record, chunk, decoder, is_wanted)
            return True
        except (Withdrawn, ChunkDied):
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
            with self._surviving("watch the decoders"):
                for decoder in self._decoders:
                    self._watch(decoder)
            with self._surviving("send heartbeats"):
                self._queue.renew()

    def _watch(self, decoder: Decoder) -> None:
        """Kill a decoder that hangs, so that its photos are retried.

        On that retry it gets the whole batch timeout, since a slow disk is no fault of a photo's.
        The job says meanwhile why it does not move.
        """
        if decoder.busy_seconds() > self._settings.batch_timeout:
            decoder.kill("it has outlasted TOKENCX_BATCH_TIMEOUT")
        elif decoder.stalled_seconds() > self._settings.worker_lease:
            chunk = self._in_hand.get(decoder)
            if chunk and chunk.deaths and decoder.has_chunk and not self._stopping.is_set():
                self._report_stall(chunk)
            else:
                decoder.kill("it has been frozen or blocked for TOKENCX_WORKER_LEASE")

    def _report_stall(self, chunk: Chunk) -> None:
        if self._stalled == chunk:
            return
        self._stalled, job = chunk, self._jobs.get(chunk.job)
        cause = NotReady(
            f"Reading photo {chunk.start} of the job, or writing its result, hangs; check the "
            "storage. The worker tries again after TOKENCX_BATCH_TIMEOUT."
        )

        def report() -> None:
            with suppress(TokencxError):
                job.update(lambda _: {"error": Failure.of(cause)})

        _thread(report)  # the home may be what hangs, and the heartbeats must go on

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
