"""Runs a stored long task in a child process, so that its memory, or its crash, stays there."""

import logging
import math
import subprocess
import sys
import threading
import time
from collections.abc import Container, Iterator
from contextlib import suppress

from tokencx_core.errors import TokencxError
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.settings import Settings

log = logging.getLogger(__name__)

_FROZEN_LEASES = 4  # a native call may keep a healthy child silent for more than one


def due_tasks(jobs: Jobs, but: Container[str] = ()) -> Iterator[Job]:
    """Yield the long tasks that should start now, oldest first, except for the ids in `but`."""
    for job, record in jobs.unfinished():
        if record.is_task and job.id not in but and is_due(job):
            yield job


def is_due(job: Job) -> bool:
    """Return whether the task is unfinished, is not pausing, and is locked by no process."""
    with suppress(TokencxError, OSError), job.held() as record:
        return record is not None and record.not_before <= time.time()
    return False


def run_in_child(settings: Settings, job: Job, stopping: threading.Event) -> int:
    """Run the task until it ends or `stopping` is set, and return the child's exit status.

    The child stops in good order when its standard input closes, as it does if this process dies.
    """
    job.heartbeat.clear()
    command = [sys.executable, "-P", "-m", "tokencx_worker.serving.jobs.child", job.id]
    # A session of its own keeps Ctrl-C from it, so that it stops in good order.
    child = subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0, start_new_session=True)
    try:
        assert child.stdin
        given = settings.model_dump_json(exclude={"api_keys", "redis_url"})
        with suppress(BrokenPipeError):
            child.stdin.write(given.encode() + b"\n")
        _watch(child, settings, job, stopping)
    finally:
        try:
            child.communicate(timeout=10)
        except subprocess.TimeoutExpired:
            child.kill()
    if status := child.wait():
        log.warning("The process of the job %s ended with status %d.", job.id, status)
    return status


def _watch(
    child: subprocess.Popen[bytes], settings: Settings, job: Job, stopping: threading.Event
) -> None:
    """Kill the child if it freezes. That frees the job's lock, so that it can be resumed."""
    lease, heard_at = settings.worker_lease, time.monotonic()
    while child.poll() is None and not stopping.wait(0.2):
        if (silence := job.heartbeat.age()) < lease:
            heard_at = time.monotonic()
        is_starting = silence == math.inf
        patience = settings.batch_timeout if is_starting else _FROZEN_LEASES * lease
        if time.monotonic() - heard_at > patience:
            log.error("The process of the job %s is frozen; killing it.", job.id)
            child.kill()
