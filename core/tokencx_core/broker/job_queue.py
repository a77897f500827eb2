"""Stored jobs as RQ jobs: one queue for long tasks, and one for each model's chunks of photos.

An RQ job only points at a stored job, and its id starts with that job's id. The disk is the record
of what is done, so the workers enqueue again whatever Redis has lost.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from redis import Redis
from rq import Queue, Retry
from rq.exceptions import DuplicateJobError, InvalidJobOperation
from rq.job import Job
from rq.registry import StartedJobRegistry
from rq.serializers import JSONSerializer

from tokencx_core.broker.layout import PREFIX
from tokencx_core.errors import TokencxError
from tokencx_core.jobs.chunks import Chunk
from tokencx_core.jobs.store import MAX_STARTS, Jobs

RUN_TASK, EXPLAIN_CHUNK = "tokencx.run_task", "tokencx.explain_chunk"  # the functions' names
TASKS = f"{PREFIX}-tasks"

_FAILURE_SECONDS = 24 * 3600  # for which RQ's registry lists a failed job
_CLAIM_SECONDS = 1.0  # a job is in no list of RQ's between its dequeue and its start


class RqJob(Job):
    """An RQ job that imports nothing by name, so that what lies in Redis cannot choose code."""

    function: Callable[..., object] | None = None  # set by the worker, if the name is its own

    @property
    def func(self) -> Callable[..., object] | None:
        return self.function

    @property
    def success_callback(self) -> None:
        return None

    @property
    def failure_callback(self) -> None:
        return None

    def send_webhooks(self, *_: Any, **__: Any) -> None:
        """Send none, since tokencx attaches none."""


class JobQueue:
    """One RQ queue. Its methods raise what the Redis client raises."""

    def __init__(self, name: str, redis: Redis) -> None:
        self.rq = Queue(name, redis, job_class=RqJob, serializer=JSONSerializer)
        self._refused_at: dict[str, float] = {}  # by id, for jobs that exist but are not listed

    def add_task(self, job_id: str) -> None:
        """Enqueue a long task, unless it is queued or running."""
        self._add(job_id, RUN_TASK, job_id)

    def add_chunk(self, chunk: Chunk) -> None:
        """Enqueue a chunk, unless one with the same start is queued or running."""
        arguments = chunk.job, chunk.start, chunk.stop, chunk.deaths
        self._add(f"{chunk.job}-{chunk.start}", EXPLAIN_CHUNK, *arguments, result_ttl=0)

    def withdraw(self, job_id: str) -> None:
        """Delete a stored job's RQ jobs that have not started."""
        for id in self.rq.get_job_ids():
            if stored_job_id(id) == job_id and self.rq.remove(id):
                self._delete(id)

    def sweep(self, jobs: Jobs, lease: float) -> list[str]:
        """Retry the jobs of dead workers, and return the ids of all queued and running jobs.

        A job that was cancelled through RQ cancels its stored job, or it would be enqueued again.
        """
        for id in self.rq.canceled_job_registry.get_job_ids():
            with suppress(TokencxError):
                jobs.get(stored_job_id(id)).cancel(wait=0)
            self.rq.canceled_job_registry.remove(id)
            self._delete(id)
        started, overdue = StartedJobRegistry(queue=self.rq, job_class=RqJob), []
        if started.get_expired_job_ids():
            started.cleanup()
            # A process that dies inside `cleanup` leaves it locked for five minutes.
            overdue = started.get_expired_job_ids(time.time() - lease)
        listed = [*self.rq.get_job_ids(), *started.get_job_ids(cleanup=False)]
        listed = [id for id in listed if id not in overdue]
        for id in listed:
            self._refused_at.pop(id, None)
        return listed

    def _add(self, id: str, function: str, *arguments: object, **options: Any) -> None:
        def enqueue(*, unique: bool) -> None:
            self.rq.enqueue(
                function,
                args=arguments,
                job_id=id,
                unique=unique,
                job_timeout=-1,  # a signal cannot stop a native call, so workers have watchdogs
                retry=Retry(max=MAX_STARTS, enqueue_at_front=True),
                failure_ttl=_FAILURE_SECONDS,
                **options,
            )

        try:
            enqueue(unique=True)
        except DuplicateJobError:
            if self._is_stranded(id):
                self._delete(id)
                self.rq.intermediate_queue.remove(id)
                enqueue(unique=False)

    def _is_stranded(self, id: str) -> bool:
        """Whether the id has blocked `_add` for longer than a worker needs to start its job.

        That happens when a worker dies just after a dequeue, or when Redis evicts a list.
        """
        now, refused = time.monotonic(), list(self._refused_at.items())
        self._refused_at = {each: at for each, at in refused if now - at < 60}
        if now - self._refused_at.setdefault(id, now) < _CLAIM_SECONDS:
            return False
        self._refused_at.pop(id, None)
        return True

    def _delete(self, id: str) -> None:
        if job := self.rq.fetch_job(id):
            with suppress(InvalidJobOperation):  # another process has just deleted it
                job.delete()


def chunk_queue_name(model: str) -> str:
    return f"{PREFIX}-chunks-{model}"


def stored_job_id(rq_job_id: str) -> str:
    return rq_job_id.partition("-")[0]
