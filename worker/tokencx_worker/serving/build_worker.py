"""`tokencx build-worker`: an RQ worker that runs long tasks, one at a time."""

import logging
import signal
import threading
from contextlib import suppress
from typing import Any

from redis import Redis, RedisError
from rq import get_current_job
from rq.exceptions import StopRequested
from rq.suspension import is_suspended

from tokencx_core.broker.job_queue import RUN_TASK, TASKS, JobQueue
from tokencx_core.broker.layout import connect
from tokencx_core.broker.presence import Presence
from tokencx_core.errors import TokencxError, UnknownJob, WorkerDied
from tokencx_core.jobs.store import Jobs
from tokencx_core.settings import Settings
from tokencx_worker.serving.jobs.process import due_tasks, is_due, run_in_child
from tokencx_worker.serving.rq_worker import RqWorker

log = logging.getLogger(__name__)


def work_on_builds(settings: Settings, stopping: threading.Event) -> None:
    """Work until `stopping` is set. A running task then stops, and its next worker resumes it.

    This must run in the main thread, since RQ handles SIGTERM and SIGINT while it works.
    """
    queue = JobQueue(TASKS, connect(Redis, settings))
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)}
    with Presence(settings, "build-worker") as presence:
        while not stopping.is_set():
            with suppress(RedisError, OSError, StopRequested):  # `presence` logs an outage
                if not presence.problem:
                    _BuildWorker(settings, queue, presence, stopping).serve()
            for number, handler in handlers.items():
                signal.signal(number, handler)
            stopping.wait(0.5)


class _BuildWorker(RqWorker):
    def __init__(
        self, settings: Settings, queue: JobQueue, presence: Presence, stopping: threading.Event
    ) -> None:
        super().__init__([queue.rq], {RUN_TASK: self._run_task}, settings.worker_lease)
        self._settings, self._jobs, self._job_queue = settings, Jobs(settings.home), queue
        self._presence, self._stopping = presence, stopping
        self._left = threading.Event()
        self._sweeper = threading.Thread(target=self._keep_sweeping, daemon=True)

    def serve(self) -> None:
        """Run RQ's loop until it is stopped, or until an error of Redis ends it."""
        log.info("Ready for builds.")
        self.work(logging_level="WARNING")

    def bootstrap(self, *arguments: Any, **options: Any) -> None:
        super().bootstrap(*arguments, **options)
        self._sweeper.start()

    def teardown(self) -> None:
        self._left.set()
        self._sweeper.join()
        try:
            super().teardown()  # type: ignore[no-untyped-call]
        finally:
            if self.pubsub_thread:  # RQ leaves it running if Redis is away
                self.pubsub_thread.stop()

    def check_for_suspension(self, burst: bool) -> None:
        if self._stopping.is_set() or self._presence.problem:
            raise StopRequested
        super().check_for_suspension(burst)

    def handle_warm_shutdown_request(self) -> None:
        """A task may take hours and can be resumed, so a shutdown does not wait for its end."""
        threading.Thread(target=self._stopping.set).start()  # this thread may hold the event's lock

    def kill_horse(self, sig: signal.Signals = signal.SIGTERM) -> None:
        """Cancel the running task. RQ calls this for `send_stop_job_command`."""
        if job_id := self.get_current_job_id():
            with suppress(TokencxError):
                self._jobs.get(job_id).cancel(wait=0)

    def _run_task(self, job_id: str) -> str | None:
        """The RQ job's function. It returns the stored job's state, or fails as that job did."""
        rq_job = get_current_job()
        assert rq_job
        with suppress(UnknownJob):  # it was purged
            job = self._jobs.get(job_id)
            may_run = not (self._presence.problem or is_suspended(self.connection)) and is_due(job)
            if may_run and (status := run_in_child(self._settings, job, self._stopping)):
                raise WorkerDied(f"The job's process ended with status {status}.")
            record = job.read()
            if record.state == "failed":
                rq_job.retries_left = 0
                raise TokencxError(record.error.detail if record.error else "The job failed.")
            if record.ended_at:
                return record.state
        rq_job.result_ttl = 0  # it has not ended, so a sweep will need its id again
        return None

    def _keep_sweeping(self) -> None:
        while not self._left.wait(min(0.5, self._settings.worker_lease / 4)):
            with suppress(RedisError, OSError):
                self.keep_alive()
                if not (self._presence.problem or self._stopping.is_set()):
                    listed = self._job_queue.sweep(self._jobs, self._settings.worker_lease)
                    for job in due_tasks(self._jobs, but=listed):
                        self._job_queue.add_task(job.id)
