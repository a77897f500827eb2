"""Starts a stored job in a child process, so that its memory, or crash, stays there."""

import logging
import math
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tokencx_core.errors import TokencxError
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.settings import Settings

log = logging.getLogger(__name__)

_FROZEN_LEASES = 4  # a native call may keep a sound child silent for more than one


class JobProcess:
    """One job at a time. The child stops when its standard input closes, as on our death."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self._jobs = settings, Jobs(settings.home)
        self._child: subprocess.Popen[bytes] | None = None
        self._job: Job | None = None
        self._heard_at = 0.0
        self._changing = threading.Lock()

    def is_busy(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def look(self) -> None:
        """Start the oldest job that no one holds, unless one is under way here. Call it often."""
        with self._changing:
            self._jobs.offer_to_build()
            if self.is_busy():
                self._kill_if_frozen()
                return
            for job, record in self._jobs.unfinished():
                if record.is_task and record.not_before <= time.time() and _is_free(job):
                    self._start(job)
                    return

    def _start(self, job: Job) -> None:
        self._reap()
        job.heartbeat.clear()
        command = [sys.executable, "-P", "-m", "tokencx_worker.serving.jobs.child", job.id]
        # A session of its own keeps Ctrl-C from it, so that it stops in good order.
        self._child = subprocess.Popen(
            command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
        )
        self._job, self._heard_at = job, time.monotonic()
        assert self._child.stdin
        settings = self._settings.model_dump_json(exclude={"api_keys", "redis_url"})
        with suppress(BrokenPipeError):
            self._child.stdin.write(settings.encode() + b"\n")

    def _kill_if_frozen(self) -> None:
        """Its death frees the job's lock, and the job goes on from its last saved state."""
        assert self._child and self._job
        silence, lease = self._job.heartbeat.age(), self._settings.worker_lease
        if silence < lease:
            self._heard_at = time.monotonic()
        is_starting = silence == math.inf
        patience = self._settings.batch_timeout if is_starting else _FROZEN_LEASES * lease
        if time.monotonic() - self._heard_at > patience:
            log.error("The process of the job %s is frozen; killing it.", self._job.id)
            self._child.kill()

    def stop(self) -> None:
        with self._changing:
            self._reap()

    def _reap(self) -> None:
        if self._child is None:
            return
        try:
            self._child.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            self._child.kill()
        if code := self._child.wait():
            log.warning("A job's process ended with status %d.", code)
        self._child = None


def _is_free(job: Job) -> bool:
    with suppress(TokencxError, OSError), job.held() as record:
        return record is not None
    return False
