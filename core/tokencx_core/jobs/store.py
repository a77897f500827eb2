"""Jobs on disk, under `$TOKENCX_HOME/jobs/`, where they outlive every process and Redis itself.

A job of photos is worked off in chunks by many workers at once, and none of them locks it: see
`chunks.py`. Any other kind is run by whoever holds its lock. The system lets the lock go when that
process dies, and another takes up the job from its last saved state.
"""

import json
import os
import re
import secrets
import shutil
import time
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import Any, Literal

from filelock import FileLock, Timeout
from pydantic import BaseModel

from tokencx_core.errors import BucketUnreachable, DiskFull, TokencxError, UnknownJob
from tokencx_core.jobs.heartbeat import Heartbeat
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.schemas.jobs import Failure, Kind, State
from tokencx_core.schemas.task import TaskOptions
from tokencx_core.writes import sync, update_atomically, writing

MAX_STARTS = 4  # of a job whose process dies each time, with no progress in between
_ID = re.compile(r"[0-9a-f]{32}")
_RESERVE_BYTES = 32 * 1024  # given up when the disk is full, to leave room to say so
_PAUSE_SECONDS = 10
_CHUNK_FILE = re.compile(r"([0-9]+)-([0-9]+)\.jsonl")


class JobRecord(BaseModel):
    """`job.json`. Its version is also that of the folder's other files."""

    format_version: Literal[1, 2] = 1  # 2: results go on in `chunks/`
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
    checksums: dict[str, str] = {}  # of what its answers depend on, when it was accepted
    ahead: list[tuple[int, int, int]] = []  # start, stop and failures of what is done past a gap
    chunk_bytes: int = 0
    by_admin: bool | None = None  # whether an admin key submitted it
    notes: list[str] = []  # what the task assumed or left out
    resumes: str | None = None  # the first of the stopped jobs that made the same request

    @property
    def is_task(self) -> bool:
        """Whether the build worker runs it in a child process. A job of photos runs in chunks."""
        return self.kind != "explain"

    @property
    def has_photos(self) -> bool:
        """Whether `Job.paths` lists them."""
        is_listed = self.kind in ("audit", "compare") and self.state == "finished"
        return self.kind == "explain" or is_listed

    @property
    def takes_admin(self) -> bool:
        """Whether only an admin key may stop it."""
        if self.by_admin is not None:
            return self.by_admin
        # An older record does not say, so go by what needed an admin key when it was stored.
        return self.is_task and (self.kind != "audit" or self.bank is None)

    def task_options(self) -> TaskOptions:
        """Return a long task's options, with the meaning that they had when it was stored."""
        kind, given = KINDS[self.kind], dict(self.options)
        if kind.bank_field in kind.options.model_fields:
            given[kind.bank_field] = self.bank
        if self.kind == "audit":
            given.setdefault("new_bank", self.bank is None)
        if self.kind == "build" and "borrow" not in given and given.get("kind") != "place":
            given["recipe"] = given.get("recipe") or "parts"  # the default before `borrow` came
        return kind.options.parse(given)


class Job:
    def __init__(self, root: Path, id: str) -> None:
        self.id = id
        self.folder = root / id
        self.uploads = self.folder / "uploads"
        self.out = self.folder / "out"  # for the report of a kind that has one
        self.cache = self.folder / "cache"  # a task's passes through the model, until it finishes
        self.chunks = self.folder / "chunks"  # results, in a file for each chunk
        self.heartbeat = Heartbeat(self.folder / "alive")  # of a process that runs the whole job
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
            self.keep_reserve()
            (self.folder / "results.jsonl").touch()
            self.chunks.mkdir(exist_ok=True)
            self._marker.touch()
            for path in (*self.uploads.iterdir(), *self.folder.iterdir(), self._marker.parent):
                sync(path)
            update_atomically(self.folder / "job.json", record.model_dump_json().encode)
            sync(self.folder)
            sync(self.folder.parent)

    def keep_reserve(self) -> None:
        """Raises `DiskFull` unless the job has the room to say so later."""
        reserve = self.folder / "reserve"
        if not reserve.exists():
            with writing(self.folder):
                try:
                    reserve.write_bytes(bytes(_RESERVE_BYTES))
                except OSError:
                    reserve.unlink(missing_ok=True)
                    raise

    def update(self, change: Callable[[JobRecord], dict[str, Any] | None]) -> None:
        """Store the fields that `change` gives, unless the job has ended. It may be asked again."""

        def changed() -> bytes | None:
            record = self.read()
            if record.ended_at is not None or (fields := change(record)) is None:
                return None
            return record.model_copy(update=fields).model_dump_json().encode()

        self.read()  # an absent job is not a failure to write
        with writing(self.folder):
            update_atomically(self.folder / "job.json", changed)
        if self.read().ended_at is not None:
            self._marker.unlink(missing_ok=True)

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
            fields = dict(record) | {"result_bytes": size}
            if (self.folder / "job.json").exists():
                self.update(lambda _: fields)
            else:
                stored = JobRecord(**fields).model_dump_json()
                update_atomically(self.folder / "job.json", stored.encode)
        record.result_bytes = size

    def end(self, state: State, error: TokencxError | None = None) -> None:
        failure = error and Failure.of(error)
        self._change(state=state, error=failure, ended_at=time.time())

    def hand_back(self, error: TokencxError | None = None, pause: float | None = None) -> None:
        """An orderly stop, after which any process may go on. After an error, it waits a while."""
        not_before = time.time() + (pause or _PAUSE_SECONDS) if error else 0
        failure = error and Failure.of(error)
        self._change(state="queued", starts=0, error=failure, not_before=not_before)

    def stop_for(self, error: TokencxError) -> None:
        """A full disk or an unreachable bucket only holds a job up."""
        if isinstance(error, DiskFull | BucketUnreachable):
            self.hand_back(error)
        else:
            self.end("failed", error)

    @contextmanager
    def held(self, wait: float = 0) -> Iterator[JobRecord | None]:
        """The record, if the job has not ended and no one else holds it."""
        self.read()  # the lock would make an absent job's folder again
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
            yield record if record.ended_at is None else None
        finally:
            lock.release()

    def cancel(self, wait: float) -> None:
        """End the job. Its holder, if it has one, gets `wait` seconds to stop first."""
        record = self.read()
        if record.ended_at is None and record.is_task:
            with writing(self.folder):
                (self.folder / "cancel").touch()
                with self.held(wait):
                    pass
        self.end("cancelled")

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

    def results(self, record: JobRecord, offset: int = 0) -> Iterator[bytes]:
        """The lines that the record counts, in order, but for the first `offset`."""
        left, at = record.result_bytes, 0
        with (self.folder / "results.jsonl").open("rb") as file:
            while left > 0 and (line := file.readline()):
                left, at = left - len(line), at + 1
                if at > offset:
                    yield line
        at = max(at, offset)
        if record.format_version == 1 or at >= record.done:
            return
        names = map(_CHUNK_FILE.fullmatch, os.listdir(self.chunks))  # noqa: PTH208
        # Files overlap where a worker was killed between storing a chunk and counting it.
        for start, stop in sorted((int(name[1]), int(name[2])) for name in names if name):
            if start <= at < (end := min(stop, record.done)):
                with self.chunk_file(start, stop).open("rb") as file:
                    yield from islice(file, at - start, end - start)
                at = end
        if at < record.done:
            raise TokencxError(f"The job {self.id} has lost results from line {at} on.")

    def chunk_file(self, start: int, stop: int) -> Path:
        return self.chunks / f"{start}-{stop}.jsonl"

    def remove(self) -> None:
        """Delete the job. This takes no lock, and works on a full disk."""
        for _ in range(2):  # a worker may add a file meanwhile
            (self.folder / "job.json").unlink(missing_ok=True)
            shutil.rmtree(self.folder, ignore_errors=True)
        self._marker.unlink(missing_ok=True)

    def _change(self, **changes: Any) -> None:
        try:
            self.update(lambda _: changes)
        except DiskFull:
            (self.folder / "reserve").unlink(missing_ok=True)
            self.update(lambda _: changes)


class Jobs:
    def __init__(self, home: Path) -> None:
        self._root = home / "jobs"
        self._listing: tuple[object, list[str]] = None, []
        self._subjects: dict[str, tuple[Kind, str]] = {}  # by id: a job's kind and model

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
        found = []
        for job, record in self._readable(_ids_in(self._root / "_open")):
            if record.ended_at is None:
                found.append((job, record))
            else:
                with suppress(OSError):  # a kill left it
                    (self._root / "_open" / job.id).unlink()
        return found

    def newest_first(
        self, *, before: str | None = None, kinds: Sequence[Kind] = (), model: str | None = None
    ) -> Iterator[tuple[Job, JobRecord]]:
        """Only as many are read as are asked for. `before` is a job's id."""

        def may_fit(id: str) -> bool:
            kind, its_model = self._subjects.get(id, (None, model))
            return (not kinds or kind in (None, *kinds)) and model in (None, its_model)

        ids = self._ids()
        stop = len(ids) if before is None else bisect_left(ids, before)
        older = (ids[at] for at in range(stop - 1, -1, -1))
        for job, record in self._readable(filter(may_fit, older)):
            self._subjects[job.id] = record.kind, record.model
            if may_fit(job.id):
                yield job, record

    def expire(self, retention: float) -> None:
        """Remove jobs that ended `retention` seconds ago, and uploads that a kill left behind."""
        for id in self._ids():
            if id in self._subjects and int(id[:12], 16) / 1e3 + retention > time.time():
                continue
            job = Job(self._root, id)
            with suppress(OSError, UnknownJob):
                if (job.folder / "job.json").exists():
                    record = job.read()
                    self._subjects[id] = record.kind, record.model
                    if record.ended_at and time.time() > record.ended_at + retention:
                        job.remove()
                elif time.time() > max(p.stat().st_mtime for p in job.folder.glob("**/")) + 3600:
                    job.remove()
        for id in set(self._subjects).difference(self._ids()):
            self._subjects.pop(id, None)

    def _ids(self) -> list[str]:
        """Listed again only once the folder has changed."""
        try:
            status = self._root.stat()
        except OSError:
            return []
        stamp, (listed, ids) = (status.st_ino, status.st_nlink, status.st_mtime_ns), self._listing
        if stamp != listed:
            # A second change within the tick of the file system's clock would not show.
            tick = 0.05 if status.st_mtime_ns % 10**9 else 2
            is_settled = time.time() > status.st_mtime + tick
            ids = _ids_in(self._root)
            self._listing = stamp if is_settled else None, ids
        return ids

    def _readable(self, ids: Iterable[str]) -> Iterator[tuple[Job, JobRecord]]:
        for id in ids:
            job = Job(self._root, id)
            with suppress(UnknownJob):
                yield job, job.read()


def _ids_in(folder: Path) -> list[str]:
    try:
        return sorted(filter(_ID.fullmatch, os.listdir(folder)))  # noqa: PTH208 (names are enough)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _unknown(id: str) -> UnknownJob:
    return UnknownJob(f"There is no job {id[:80]!r}; it may have expired. GET /jobs lists them.")
