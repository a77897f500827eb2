"""Jobs on disk, under `$TOKENCX_HOME/jobs/`, where they outlive every process and Redis itself.

Whoever holds a job's lock works on it and alone writes to it. The system lets the lock go when
that process dies, and another takes up the job from its last saved state.
"""

import json
import os
import re
import secrets
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from tokencx_core.errors import DiskFull, TokencxError, UnknownJob
from tokencx_core.text import printable as printable  # released under this path
from tokencx_core.writes import sync, write_atomically, writing

State = Literal["queued", "running", "finished", "failed", "cancelled"]
Kind = Literal["explain", "build", "concept_test", "exemplars", "naming"]

# The kinds that the build worker takes, and the program that it runs for each in a child process.
PROGRAMS: dict[Kind, str] = {
    "build": "tokencx_worker.jobs.build",
    "concept_test": "tokencx_worker.research.concept_tests.job",
    "exemplars": "tokencx_worker.jobs.exemplars",
    "naming": "tokencx_worker.jobs.naming",
}

MAX_STARTS = 4  # of a job whose process dies each time, with no progress in between
_ID = re.compile(r"[0-9a-f]{32}")
_RESERVE_BYTES = 32 * 1024  # given up when the disk is full, to leave room to say so
_PAUSE_SECONDS = 10


class Failure(BaseModel):
    code: str
    detail: str

    @classmethod
    def of(cls, error: TokencxError) -> "Failure":
        return cls(code=error.code, detail=printable(error.detail))


class JobRecord(BaseModel):
    """`job.json`. Its version is also that of the folder's other files."""

    format_version: Literal[1] = 1
    kind: Kind
    model: str
    bank: str | None  # that explains, or that is being built
    options: dict[str, Any]
    folder: str | None  # None: the photos were uploaded
    created_at: float
    state: State = "queued"
    total: int | None = None
    done: int = 0
    failed: int = 0
    result_bytes: int = 0  # what lies beyond them in the file was cut short by a kill
    starts: int = 0  # since the last progress or orderly stop
    not_before: float = 0
    error: Failure | None = None  # why it failed, or why it waits
    ended_at: float | None = None


Record = JobRecord  # its released name


class Job:
    def __init__(self, root: Path, id: str) -> None:
        self.id = id
        self.folder = root / id
        self.uploads = self.folder / "uploads"
        self.out = self.folder / "out"  # for the report of a kind that has one
        self._marker = root / "_open" / id

    def read(self) -> JobRecord:
        try:
            return JobRecord.model_validate_json((self.folder / "job.json").read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise _unknown(self.id) from None
        except ValueError:
            raise UnknownJob(f"The job {self.id} is damaged, or needs a newer tokencx.") from None

    def submit(self, record: JobRecord) -> None:
        """From here on the job is accepted, and survives a power cut."""
        with writing(self.folder):
            (self.folder / "reserve").write_bytes(bytes(_RESERVE_BYTES))
            (self.folder / "results.jsonl").touch()
            self._marker.touch()
            for path in (*self.uploads.iterdir(), *self.folder.iterdir(), self._marker.parent):
                sync(path)
            self.save(record)
            sync(self.folder)
            sync(self.folder.parent)

    def save(self, record: JobRecord, lines: Sequence[bytes] = ()) -> None:
        """Add result lines and store the record, both or neither."""
        size = record.result_bytes
        with writing(self.folder):
            if lines:
                with (self.folder / "results.jsonl").open("r+b") as file:
                    file.seek(size)
                    file.writelines(line + b"\n" for line in lines)
                    size = file.truncate()
                    file.flush()
                    os.fsync(file.fileno())
            stored = record.model_copy(update={"result_bytes": size}).model_dump_json()
            write_atomically(self.folder / "job.json", stored.encode())
        record.result_bytes = size

    def end(self, state: State, error: TokencxError | None = None) -> None:
        failure = error and Failure.of(error)
        self._change(state=state, error=failure, ended_at=time.time())
        self._marker.unlink(missing_ok=True)

    def hand_back(self, error: TokencxError | None = None) -> None:
        """An orderly stop, after which any process may go on. After an error, it waits a while."""
        not_before = time.time() + _PAUSE_SECONDS if error else 0
        failure = error and Failure.of(error)
        self._change(state="queued", starts=0, error=failure, not_before=not_before)

    def stop_for(self, error: TokencxError) -> None:
        """A full disk only holds a job up."""
        if isinstance(error, DiskFull):
            self.hand_back(error)
        else:
            self.end("failed", error)

    @contextmanager
    def held(self, wait: float = 0) -> Iterator[JobRecord | None]:
        """The record, if the job has not ended and no one else holds it."""
        lock = FileLock(self.folder / "lock", thread_local=False)
        try:
            lock.acquire(timeout=wait)
        except Timeout:
            yield None
            return
        try:
            record = self.read()
            if record.ended_at is None and self.is_cancelled():
                self.end("cancelled")
                record = self.read()
            if record.ended_at is not None:
                self._marker.unlink(missing_ok=True)
            yield record if record.ended_at is None else None
        finally:
            lock.release()

    def cancel(self, wait: float) -> None:
        """Ask the holder to stop, and wait a little for it."""
        with writing(self.folder):
            (self.folder / "cancel").touch()
        with self.held(wait):
            pass

    def is_cancelled(self) -> bool:
        return (self.folder / "cancel").exists()

    def write_paths(self, paths: Iterator[str]) -> int:
        count = 0
        with writing(self.folder), (self.folder / "paths.jsonl").open("w") as file:
            for path in paths:
                file.write(json.dumps(path) + "\n")
                count += 1
        return count

    def paths(self) -> Iterator[str]:
        """Each photo's path from the job's folder, or the name that it was uploaded under."""
        with (self.folder / "paths.jsonl").open() as file:
            yield from map(json.loads, file)

    def results(self, record: JobRecord) -> Iterator[bytes]:
        left = record.result_bytes
        with (self.folder / "results.jsonl").open("rb") as file:
            while left > 0 and (line := file.readline()):
                left -= len(line)
                yield line

    def remove(self) -> None:
        (self.folder / "job.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        self._marker.unlink(missing_ok=True)

    def _change(self, **changes: Any) -> None:
        record = self.read().model_copy(update=changes)
        try:
            self.save(record)
        except DiskFull:
            (self.folder / "reserve").unlink(missing_ok=True)
            self.save(record)


class Jobs:
    def __init__(self, home: Path) -> None:
        self._root = home / "jobs"

    def new(self) -> Job:
        """A folder to fill. Ids sort by time, and cannot be guessed."""
        job = Job(self._root, f"{time.time_ns() // 10**6:012x}{secrets.token_hex(10)}")
        with writing(self._root):
            (self._root / "_open").mkdir(parents=True, exist_ok=True)
            job.uploads.mkdir(parents=True)
        return job

    def get(self, id: str) -> Job:
        if not _ID.fullmatch(id):
            raise _unknown(id)
        return Job(self._root, id)

    def unfinished(self) -> list[tuple[Job, JobRecord]]:
        """The oldest first."""
        found = _readable(self._listed(self._root / "_open"))
        return [(job, record) for job, record in found if record.ended_at is None]

    def newest_first(self) -> Iterator[tuple[Job, JobRecord]]:
        return _readable(self._listed(self._root)[::-1])

    def expire(self, retention: float) -> None:
        """Remove jobs that ended `retention` seconds ago, and uploads that a kill left behind."""
        for job in self._listed(self._root):
            with suppress(OSError, UnknownJob):
                if (job.folder / "job.json").exists():
                    ended = job.read().ended_at
                    if ended and time.time() > ended + retention:
                        job.remove()
                elif time.time() > max(p.stat().st_mtime for p in job.folder.glob("**/")) + 3600:
                    job.remove()

    def _listed(self, folder: Path) -> list[Job]:
        ids = sorted(path.name for path in folder.glob("*"))
        return [Job(self._root, id) for id in ids if _ID.fullmatch(id)]


def _readable(jobs: Sequence[Job]) -> Iterator[tuple[Job, JobRecord]]:
    for job in jobs:
        with suppress(UnknownJob):
            yield job, job.read()


def _unknown(id: str) -> UnknownJob:
    return UnknownJob(f"There is no job {id[:80]!r}; it may have expired. GET /jobs lists them.")
