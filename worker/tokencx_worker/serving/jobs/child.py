"""The child process of a stored job: settings on standard input, the job's id as its argument.

Each program of `jobs.JOB_RUNNERS` hands its work to `run`.
"""

import json
import logging
import os
import select
import signal
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path

from tokencx_core.errors import NotFound, TokencxError, WorkerDied
from tokencx_core.jobs.store import MAX_STARTS, Job, JobRecord, Jobs
from tokencx_core.logs import request_id, start_logging
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_worker.passes.progress import Event, LeftOut, Notice, OnProgress, Skipped

log = logging.getLogger(__name__)

# It may be killed anywhere, and is then called again. It imports what is heavy when it runs.
JobFunction = Callable[[Settings, Job, JobRecord, OnProgress], None]


class _FolderAway(Exception):
    """No `TokencxError`, which the work would take for one photo's."""


def run(work: JobFunction) -> None:
    job_id = sys.argv[1]
    settings = Settings.model_validate_json(sys.stdin.readline())
    start_logging(settings.log_format)
    request_id.set(job_id)
    job = Jobs(settings.home).get(job_id)
    saving = threading.Lock()
    # A supervisor may signal the whole group. The parent gets it too, and closes our input.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    with job.held(wait=1) as record:
        if record is None:
            return
        threading.Thread(target=_watch, args=(job, saving), daemon=True).start()
        failure, is_away = None, False
        try:
            _require_folder(record)
            _start(job, record, saving)
            work(settings, job, record, _recorder(job, record, saving))
        except _FolderAway:
            is_away = True
        except TokencxError as error:
            failure = error
        except Exception as error:
            log.exception("The job failed.")
            failure = TokencxError(f"The job failed ({type(error).__name__}); see the log.")
        saving.acquire()  # for good: the watcher must not write after this
        if is_away:
            job.hand_back(NotFound("The job's folder is gone. It goes on once that is back."))
        elif failure:
            log.error("%s", failure.detail)
            job.stop_for(failure)
        else:
            log.info("Finished a %s for %s.", record.kind.replace("_", " "), record.model)
            job.end("finished")


def _require_folder(record: JobRecord) -> None:
    if record.folder and not os.path.exists(record.folder):  # noqa: PTH110 (it never raises)
        raise _FolderAway


def _start(job: Job, record: JobRecord, saving: threading.Lock) -> None:
    if record.starts >= MAX_STARTS:
        cure = "lower 'per_class'" if record.kind == "build" else "give it more"
        raise WorkerDied(
            f"The job's process died {MAX_STARTS} times at the same place; see its log, and "
            f"{cure} if memory ran out. The same request resumes it."
        )
    record.state, record.starts, record.error = "running", record.starts + 1, None
    with saving:
        job.save(record)


def _recorder(job: Job, record: JobRecord, saving: threading.Lock) -> OnProgress:
    """Stores progress, and one result line for each photo or class that is skipped."""
    skipped = {json.loads(line)["path"] for line in job.results(record)}
    start, saved_at = f"{Path(record.folder).as_posix()}/" if record.folder else "", 0.0

    def on_progress(event: Event) -> None:
        nonlocal saved_at
        if isinstance(event, Notice):
            log.warning("%s", event.text)
            return
        lines = []
        if isinstance(event, Skipped):
            _require_folder(record)
            path = printable(event.path.as_posix().removeprefix(start))
            if path in skipped:
                return
            skipped.add(path)
            record.failed += not isinstance(event, LeftOut)
            named = {"class": event.label} if isinstance(event, LeftOut) else {}
            error = {"code": event.code, "detail": printable(event.reason)}
            lines.append(json.dumps({"path": path, **named, "error": error}).encode())
        else:
            if event.done > record.done:
                record.starts = 1
            record.total, record.done = event.total, min(max(event.done, record.done), event.total)
            if time.monotonic() - saved_at < 0.25 and event.done < event.total:
                return
        with saving:
            job.save(record, lines)
        saved_at = time.monotonic()

    return on_progress


def _watch(job: Job, saving: threading.Lock) -> None:
    """End the process once the job or the parent has gone. A draft survives that anywhere."""
    while (job.folder / "job.json").exists() and not job.is_cancelled():
        job.heartbeat.beat()
        if select.select([sys.stdin], [], [], 0.2)[0]:
            break
    with saving:
        try:
            if job.is_cancelled():
                job.end("cancelled")
            else:
                job.hand_back()
        finally:
            os._exit(0)
