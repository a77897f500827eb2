"""Chunks as RQ jobs. Each thread that takes chunks is an RQ worker of its own.

Those threads share one loaded model. RQ's `work` loop needs the main thread and cannot pass over a
job, so they pick a job from the queue themselves, and hand it to the worker's `execute_job`.
"""

import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from redis import Redis, RedisError
from rq.exceptions import DeserializationError
from rq.job import Job
from rq.suspension import is_suspended
from rq.worker import WorkerStatus

from tokencx_core.broker.job_queue import EXPLAIN_CHUNK, JobQueue, chunk_queue_name, stored_job_id
from tokencx_core.broker.layout import connect
from tokencx_core.errors import UnknownJob
from tokencx_core.jobs.chunks import Chunk, is_to_do
from tokencx_core.jobs.store import MAX_STARTS, Jobs
from tokencx_core.settings import Settings
from tokencx_worker.serving.rq_worker import RqWorker

_TAKEN_UNTIL = "taken_until"  # in an RQ job's `meta`: where a worker has cut the chunk


class RqChunks:
    """A `ChunkQueue`. Its methods raise what the Redis client raises."""

    def __init__(self, settings: Settings) -> None:
        self._jobs, self._lease = Jobs(settings.home), settings.worker_lease
        self._redis = connect(Redis, settings)
        self._queue = cache(lambda model: JobQueue(chunk_queue_name(model), self._redis))
        self._workers: dict[int, RqWorker] = {}  # by thread
        self._renewed_at = 0.0

    def known(self, model: str) -> list[Chunk]:
        queue, chunks = self._queue(model), []
        for id in queue.sweep(self._jobs, self._lease):
            with suppress(DeserializationError, TypeError):  # tokencx did not enqueue it
                if job := queue.rq.fetch_job(id):
                    chunks.append(_chunk(job, model, *job.args))
        return chunks

    def add(self, chunk: Chunk) -> None:
        self._queue(chunk.model).add_chunk(chunk)

    def run_next(
        self, models: Sequence[str], sizes: Mapping[str, int], work: Callable[[Chunk], None]
    ) -> bool:
        worker = self._worker(models)
        for model in models:
            queue = self._queue(model).rq
            for id in queue.get_job_ids():
                size = sizes.get(stored_job_id(id), 1)
                if not size or is_suspended(self._redis):
                    continue
                if queue.remove(id) and (job := queue.fetch_job(id)):
                    worker.functions = {EXPLAIN_CHUNK: partial(self._run, job, model, size, work)}
                    worker.execute_job(job, queue)
                    return True
        return False

    def renew(self) -> None:
        if time.monotonic() - self._renewed_at > min(1, self._lease / 4):
            self._renewed_at = time.monotonic()
            for worker in list(self._workers.values()):
                worker.keep_alive()

    def withdraw(self, job: str, model: str) -> None:
        self._queue(model).withdraw(job)

    def close(self) -> None:
        with suppress(RedisError, OSError):
            for worker in self._workers.values():
                worker.register_death()  # type: ignore[no-untyped-call]

    def _worker(self, models: Sequence[str]) -> RqWorker:
        """Return this thread's worker. Its queues cannot change, so a new model replaces it."""
        thread, queues = threading.get_ident(), [self._queue(model).rq for model in sorted(models)]
        if thread in self._workers and self._workers[thread].queues != queues:
            self._workers.pop(thread).register_death()  # type: ignore[no-untyped-call]
        if thread not in self._workers:
            worker = RqWorker(queues, {}, self._lease)
            worker.register_birth()  # type: ignore[no-untyped-call]
            worker.set_state(WorkerStatus.IDLE)
            self._workers[thread] = worker
        return self._workers[thread]

    def _run(
        self,
        job: Job,
        model: str,
        size: int,
        work: Callable[[Chunk], None],
        job_id: str,
        *numbers: int,
    ) -> None:
        """The RQ job's function: enqueue all but the chunk's front, and work on the front."""
        chunk = _chunk(job, model, job_id, *numbers)
        try:
            if not is_to_do(self._jobs.get(job_id).read(), replace(chunk, stop=chunk.start + 1)):
                return  # it was enqueued twice, and so would its rest be
        except UnknownJob:
            return
        front, rest = chunk.split(1 if chunk.deaths else size)
        job.meta[_TAKEN_UNTIL] = front.stop
        job.save_meta()
        if rest:
            self.add(rest)
        work(front)


def _chunk(job: Job, model: str, job_id: str, start: int, stop: int, deaths: int) -> Chunk:
    """Return the chunk that an RQ job stands for now. Each retry after the cut counts a death."""
    if _TAKEN_UNTIL in job.meta:
        stop, deaths = job.meta[_TAKEN_UNTIL], deaths + MAX_STARTS - (job.retries_left or 0)
    return Chunk(job_id, model, start, stop, deaths)
