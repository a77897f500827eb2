"""The child process of a stored build: settings on standard input, the job's id as its argument."""

import json
import logging
import os
import select
import signal
import sys
import threading
import time
from pathlib import Path

from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import TokencxError, WorkerDied
from tokencx_core.jobs import MAX_STARTS, Job, Jobs, Record, printable
from tokencx_core.logs import request_id, start_logging
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings

log = logging.getLogger("tokencx_worker.building.job")


def main(job_id: str) -> None:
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
        failure = None
        try:
            _build(settings, job, record, saving)
        except TokencxError as error:
            failure = error
        except Exception as error:
            log.exception("The build failed.")
            failure = TokencxError(f"The build failed ({type(error).__name__}); see the log.")
        saving.acquire()  # for good: the watcher must not write after this
        if failure:
            log.error("%s", failure.detail)
            job.stop_for(failure)
        else:
            log.info("Built %s for %s.", record.bank, record.model)
            job.end("finished")


def _build(settings: Settings, job: Job, record: Record, saving: threading.Lock) -> None:
    if record.starts >= MAX_STARTS:
        raise WorkerDied(
            f"The build's process died {MAX_STARTS} times at the same place; see its log, and "
            "lower 'per_class' if memory ran out. The same request resumes it."
        )
    assert record.bank and record.folder
    record.state, record.starts, record.error = "running", record.starts + 1, None
    with saving:
        job.save(record)

    store, spec = BankStore(settings.home), find_model(settings.home, record.model)
    is_built = record.bank in store.names(spec.name)
    if is_built and store.open(spec, record.bank).config.provenance.get("job") == job.id:
        if record.options["activate"]:  # a kill came between the last two steps
            store.activate(spec, record.bank)
        return

    from tokencx_worker.building.build import BuildPlan, build_bank
    from tokencx_worker.building.reading import Progress, Skipped

    folder = folder_under(settings.image_roots, record.folder)
    skipped = {json.loads(line)["path"] for line in job.results(record)}
    saved_at = 0.0

    def report(event: Progress | Skipped) -> None:
        nonlocal saved_at
        lines = []
        if isinstance(event, Skipped):
            path = printable(Path(event.path).relative_to(folder).as_posix())
            if path in skipped:
                return
            skipped.add(path)
            record.failed += 1
            error = {"code": event.code, "detail": printable(event.reason)}
            lines.append(json.dumps({"path": path, "error": error}).encode())
        else:
            if event.done > record.done:
                record.starts = 1
            record.total, record.done = event.total, min(max(event.done, record.done), event.total)
            if time.monotonic() - saved_at < 0.25 and event.done < event.total:
                return
        with saving:
            job.save(record, lines)
        saved_at = time.monotonic()

    roots = settings.image_roots
    plan = BuildPlan(folder, spec.name, record.bank, **record.options, roots=roots, job=job.id)
    build_bank(settings, plan, report)


def _watch(job: Job, saving: threading.Lock) -> None:
    """End the process on a cancel, or once the parent has gone. A draft survives that anywhere."""
    while not (job.is_cancelled() or select.select([sys.stdin], [], [], 0.2)[0]):
        pass
    with saving:
        try:
            if job.is_cancelled():
                job.end("cancelled")
            else:
                job.hand_back()
        finally:
            os._exit(0)


if __name__ == "__main__":
    main(sys.argv[1])
