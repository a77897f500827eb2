"""The child process that runs one stored job of any long task.

Its argument is the job's id. It reads the settings from its standard input, and stops in good order
once that input closes.
"""

import json
import logging
import os
import shutil
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from tokencx_bank_store import BankStore
from tokencx_bank_store.job_inputs import first_replaced
from tokencx_core.added_models import mark_as_served
from tokencx_core.catalog import find_model
from tokencx_core.errors import NotFound, TokencxError, UnknownModel, WorkerDied, option, spell
from tokencx_core.images.files import is_file
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.photos import check_lost_photo, has_entries
from tokencx_core.jobs.store import MAX_STARTS, Job, JobRecord, Jobs
from tokencx_core.logs import request_id, start_logging
from tokencx_core.roots import folder_under
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import as_path
from tokencx_core.text import printable
from tokencx_worker.passes.progress import Event, LeftOut, Notice, Progress, Skipped
from tokencx_worker.serving.jobs.launch import Launch, launch

log = logging.getLogger(__name__)

_MOST_NOTES = 50
_SAVE_EVERY_SECONDS = 0.25


class _MustWait(BaseException):
    """An input is away. This is no `Exception`, so that no feature takes it for one photo's."""

    def __init__(self, cause: TokencxError) -> None:
        self.cause = cause


class JobRun:
    """One attempt at a job, by the process that holds its lock."""

    def __init__(self, settings: Settings, job: Job, record: JobRecord) -> None:
        self._settings, self._job, self._record = settings, job, record
        self.saving, self._saved_at = threading.Lock(), 0.0
        self._skipped = {json.loads(line)["path"] for line in job.results(record)}

    def run(self) -> None:
        """Run the task, and store how it ended: finished, failed, or waiting for an input."""
        job, record = self._job, self._record
        try:
            self._work()
        except _MustWait as waiting:
            with self.saving:
                job.hand_back(waiting.cause)
        except TokencxError as error:
            log.error("%s", error.detail)
            with self.saving:
                job.stop_for(error)
        except Exception as error:
            log.exception("The job failed.")
            failure = TokencxError(f"The job failed ({type(error).__name__}); see the log.")
            with self.saving:
                job.stop_for(failure)
        else:
            log.info("Finished the %s job for %s.", record.kind.replace("_", " "), record.model)
            shutil.rmtree(job.cache, ignore_errors=True)
            with self.saving:
                job.end("finished")

    def watch(self, parent_left: threading.Event) -> None:
        """Beat the job's heartbeat, and end the process once the job or the parent has gone."""
        job = self._job
        while (job.folder / "job.json").exists() and not job.is_cancelled():
            job.heartbeat.beat()
            if parent_left.wait(0.2):
                break
        with self.saving:
            try:
                if not (job.folder / "job.json").exists():
                    job.remove()  # it was purged, and this process may have written to it since
                elif job.is_cancelled():
                    job.end("cancelled")
                else:
                    job.hand_back()
            finally:
                os._exit(0)

    def _work(self) -> None:
        job, record, roots = self._job, self._record, self._settings.image_roots
        self._require_inputs()
        self._count_start()
        try:
            photos = [folder_under(roots, record.folder)] if record.folder else []
            options = record.task_options().with_paths(lambda path: folder_under(roots, str(path)))
            task = Launch(self._settings, record.model, photos, job.out, self._on_progress, job)
            launch(KINDS[record.kind], task, options)
            if KINDS[record.kind].creates == "model":
                self._serve_new_model(record.options["name"])
        except Exception:
            self._require_inputs()  # an input that is away explains any failure
            raise

    def _serve_new_model(self, name: str) -> None:
        """Have the workers load the job's model. A repair that did not help stores none."""
        home, record = self._settings.home, self._record
        with suppress(UnknownModel):
            if (find_model(home, name).source or "").startswith(
                f"{record.kind} of {record.model} "
            ):
                mark_as_served(home, name, made_from=record.model)

    def _require_inputs(self) -> None:
        """Wait for a folder, model or bank that is missing. Fail if one has been replaced."""
        self._require_paths()
        try:
            replaced = first_replaced(BankStore(self._settings.home), self._record)
        except TokencxError as error:
            raise _MustWait(error) from None
        if replaced:
            raise TokencxError(
                f"The {replaced} was replaced after the job was accepted; submit it again."
            )

    def _require_paths(self) -> None:
        def require(path: Path) -> Path:
            if not (is_file(path) or has_entries(path)):
                raise _MustWait(
                    NotFound(
                        f"The job's folder or file {path.name!r} is gone, empty or unreadable. The "
                        "job goes on once it is back; or cancel the job."
                    )
                )
            return path

        if self._record.folder:
            require(as_path(self._record.folder))
        self._record.task_options().with_paths(require)

    def _count_start(self) -> None:
        record = self._record
        if record.starts >= MAX_STARTS:
            has_limit = "per_class" in KINDS[record.kind].options.model_fields
            advice = f"lower {option('per_class')}" if has_limit else "give it more"
            raise WorkerDied(
                f"The job's process died {MAX_STARTS} times at the same place; see its log, and "
                f"{advice} if memory ran out. The same request resumes it."
            )
        record.state, record.starts, record.error = "running", record.starts + 1, None
        self._save()

    def _on_progress(self, event: Event) -> None:
        """Store the progress, the notes, and a result line for each skipped photo or class."""
        record = self._record
        if isinstance(event, Notice):
            log.warning("%s", note := printable(spell(event.text, "http")).removeprefix("note: "))
            if note not in record.notes and len(record.notes) < _MOST_NOTES:
                record.notes = [*record.notes, note]
                self._save()
        elif isinstance(event, Skipped):
            self._on_skipped(event)
        elif isinstance(event, Progress):
            if event.done > record.done:
                record.starts = 1
            record.total, record.done = event.total, min(max(event.done, record.done), event.total)
            if event.done >= event.total or time.monotonic() > self._saved_at + _SAVE_EVERY_SECONDS:
                self._save()

    def _on_skipped(self, event: Skipped) -> None:
        record = self._record
        self._require_paths()
        if event.code == NotFound.code:
            try:
                check_lost_photo(as_path(event.path), self._settings.image_roots)
            except NotFound as error:
                raise _MustWait(error) from None
        start = f"{as_path(record.folder).as_posix()}/" if record.folder else ""
        path = printable(as_path(event.path).as_posix().removeprefix(start))
        if path not in self._skipped:
            self._skipped.add(path)
            record.failed += not isinstance(event, LeftOut)
            named = {"class": event.label} if isinstance(event, LeftOut) else {}
            failure = {"code": event.code, "detail": printable(spell(event.reason, "http"))}
            self._save(json.dumps({"path": path, **named, "error": failure}).encode())

    def _save(self, *lines: bytes) -> None:
        with self.saving:
            self._job.save(self._record, lines)
        self._saved_at = time.monotonic()


def _when_input_closes() -> threading.Event:
    """Return an event that is set once standard input closes, which a thread waits for."""
    closed, pipe = threading.Event(), os.dup(0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # on Windows, a pending read blocks other users

    def wait() -> None:
        while os.read(pipe, 1024):
            pass
        closed.set()

    threading.Thread(target=wait, daemon=True).start()
    return closed


def main() -> None:
    job_id = sys.argv[1]
    settings = Settings.model_validate_json(sys.stdin.readline())
    start_logging(settings.log_format)
    request_id.set(job_id)
    # A supervisor may signal the whole group. The parent gets it too, and closes our input.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    job = Jobs(settings.home).get(job_id)
    with job.held(wait=1) as record:
        if record is not None:
            run = JobRun(settings, job, record)
            threading.Thread(target=run.watch, args=(_when_input_closes(),), daemon=True).start()
            run.run()
            run.saving.acquire()  # for good, so that the watcher does not write any more


if __name__ == "__main__":
    main()
