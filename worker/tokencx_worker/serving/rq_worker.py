"""RQ's `SimpleWorker`, set up so that a dead worker's job is retried within seconds."""

import logging
import math
import socket
import uuid
from collections.abc import Callable, Mapping, Sequence
from typing import cast

from rq import Queue, SimpleWorker
from rq.job import Job
from rq.serializers import JSONSerializer
from rq.timeouts import TimerDeathPenalty

from tokencx_core.broker.job_queue import RqJob

logging.getLogger("rq.worker").setLevel(logging.WARNING)  # it logs four lines for every job


class RqWorker(SimpleWorker):
    """Runs jobs in its own process, since a fork would lose the model and break CUDA.

    `SimpleWorker` sends no heartbeat during a job, so another thread must call `keep_alive`.
    """

    death_penalty_class = TimerDeathPenalty  # the default one needs the main thread
    max_connection_wait_time = 2.0

    def __init__(
        self, queues: Sequence[Queue], functions: Mapping[str, Callable[..., object]], lease: float
    ) -> None:
        """Set up a worker that runs `functions`, by name, and fails any other job.

        Other workers retry its job once it has sent no heartbeat for `lease` seconds.
        """
        self.functions = functions
        self.lease = math.ceil(lease) + 1  # RQ rounds its clock down to seconds
        super().__init__(
            queues,
            name=f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}",
            connection=queues[0].connection,
            worker_ttl=15,
            job_class=RqJob,
            serializer=JSONSerializer,
        )

    def execute_job(self, job: Job, queue: Queue) -> None:
        try:
            super().execute_job(job, queue)
        finally:
            self.executions.clear()  # RQ keeps one whose end it could not store

    def prepare_job_execution(self, job: Job, remove_from_intermediate_queue: bool = False) -> None:
        super().prepare_job_execution(job, remove_from_intermediate_queue)
        cast(RqJob, job).function = self.functions.get(job.func_name or "")

    def get_heartbeat_ttl(self, job: Job, working_time: float = 0) -> int:
        return self.lease

    def keep_alive(self) -> None:
        """Send RQ's heartbeats, and register again with a Redis that has lost its data."""
        if self.birth_date and self.key not in self.all_keys(self.connection):
            self.register_death()  # type: ignore[no-untyped-call]
            self.register_birth()  # type: ignore[no-untyped-call]
            self.set_state(self.get_state())
        self.heartbeat()
        for execution in list(self.executions.values()):
            self.maintain_heartbeats(execution.job, execution)
