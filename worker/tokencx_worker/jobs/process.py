"""Starts a stored job in a child process, so that its memory, or crash, stays there."""

import logging
import subprocess
import sys
import threading
import time
from contextlib import suppress

from tokencx_core.errors import UnknownJob
from tokencx_core.jobs import PROGRAMS, Jobs
from tokencx_core.settings import Settings

log = logging.getLogger(__name__)


class JobProcess:
    """One job at a time. The child stops when its standard input closes, as on our death."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._child: subprocess.Popen[bytes] | None = None
        self._changing = threading.Lock()

    def is_busy(self) -> bool:
        return self._child is not None and self._child.poll() is None

    def offer(self, job_id: str) -> None:
        """Start the job, unless it needs no one or another is under way here."""
        with self._changing, suppress(UnknownJob):
            if self.is_busy():
                return
            with Jobs(self._settings.home).get(job_id).held(wait=0.5) as record:
                if record is None or record.kind not in PROGRAMS or record.not_before > time.time():
                    return
            self._reap()
            command = [sys.executable, "-P", "-m", PROGRAMS[record.kind], job_id]
            # A session of its own keeps Ctrl-C from it, so that it stops in good order.
            self._child = subprocess.Popen(
                command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True
            )
            assert self._child.stdin
            settings = self._settings.model_dump_json(exclude={"api_keys", "redis_url"})
            with suppress(BrokenPipeError):
                self._child.stdin.write(settings.encode() + b"\n")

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
