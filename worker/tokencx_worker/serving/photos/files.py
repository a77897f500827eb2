"""All that a chunk needs but the model: its photos to tasks, and their outcomes to result lines.

It runs in a decoder's process, and imports no torch.
"""

import logging
import os
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import cache, lru_cache, partial
from pathlib import Path

import orjson
from filelock import FileLock

from tokencx_bank_store import ConceptNames
from tokencx_core import images
from tokencx_core.answers import NamesOf
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import (
    DamagedImage,
    NotAnImage,
    NotFound,
    TokencxError,
    TooLarge,
    WorkerDied,
)
from tokencx_core.images.files import read_file
from tokencx_core.jobs.chunks import Chunk, Written
from tokencx_core.jobs.photos import (
    check_lost_photo,
    has_entries,
    paths_of,
    photo_file,
    photo_roots,
    was_there,
)
from tokencx_core.jobs.store import MAX_STARTS, JobRecord, Jobs
from tokencx_core.preparing import PreparedPhoto, prepare_photo
from tokencx_core.roots import inside
from tokencx_core.schemas.answer import COMPUTED_FIELDS
from tokencx_core.schemas.jobs import Failure
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import BucketPath, as_path
from tokencx_core.storage.threads import concurrently
from tokencx_core.tasks import Outcome, Task
from tokencx_core.text import printable
from tokencx_core.writes import writing

log = logging.getLogger(__name__)

_MOST_BYTES_A_PIXEL = 64  # that decoding takes
_ONE_PHOTOS_FAULT = NotFound, NotAnImage, DamagedImage, TooLarge
_ADDED_ON_READING = {"explanations": {"__all__": COMPUTED_FIELDS}}


class CannotFinish(Exception):
    """Waiting will not help."""


class ChunkFiles:
    """A `TokencxError` is no photo's own, and holds up the job."""

    def __init__(
        self, settings: Settings, memory_bytes: int, lock: Path, chunk: Chunk, record: JobRecord
    ) -> None:
        """A photo that takes more than `memory_bytes` to decode holds the file `lock` meanwhile."""
        self._settings, self._memory_bytes, self._lock = settings, memory_bytes, lock
        self._job, self._chunk, self._record = Jobs(settings.home).get(chunk.job), chunk, record
        self._roots = photo_roots(self._job, record, settings)
        self._folder = as_path(record.folder or self._job.uploads)
        self._paths = dict(enumerate(paths_of(self._job, chunk.start, chunk.stop), chunk.start))
        self._photos: dict[int, PreparedPhoto | TokencxError] = {}
        self._read_at = 0.0
        if len(self._paths) != chunk.stop - chunk.start:
            raise CannotFinish("The job's list of photos is damaged; submit it again.")

    def read(self, spec: ModelSpec, make_task: partial[Task]) -> list[Task]:
        """One task for each photo that can be decoded."""
        each = concurrently if isinstance(self._folder, BucketPath) else map
        for index, data in zip(self._paths, each(self._bytes, self._paths), strict=True):
            if isinstance(data, TokencxError):
                self._photos[index] = data
            else:
                self._photos[index] = self._prepared(data, spec, make_task)
        self._read_at = time.perf_counter()
        return [photo.task for photo in self._photos.values() if isinstance(photo, PreparedPhoto)]

    def write(self, results: Sequence[Outcome | TokencxError]) -> Written:
        """`results` has one for each task of `read`."""
        file, failed = self._job.chunks / f".{uuid.uuid4().hex}.partial", 0
        with writing(self._job.folder):
            try:
                self._job.chunks.mkdir(exist_ok=True)
                with file.open("wb", buffering=2**18) as out:
                    for index, answer in self._answers(iter(results)):
                        line = {"index": index, "path": printable(self._paths[index])}
                        if isinstance(answer, TokencxError):
                            failed += 1
                            answer = orjson.dumps({"error": Failure.of(answer).model_dump()})
                        out.writelines((orjson.dumps(line)[:-1], b",", answer[1:], b"\n"))
                    out.flush()
                    os.fsync(out.fileno())
                    return Written(file, failed, out.tell())
            except BaseException:
                file.unlink(missing_ok=True)
                raise

    def _answers(
        self, results: Iterator[Outcome | TokencxError]
    ) -> Iterator[tuple[int, bytes | TokencxError]]:
        names_of = _names_for(self._job.id, self._settings.home)
        away_ms = (time.perf_counter() - self._read_at) * 1e3
        for index, photo in self._photos.items():
            if isinstance(photo, TokencxError):
                yield index, photo
            elif isinstance(outcome := next(results), TokencxError):
                yield index, outcome
            else:
                try:
                    answer = photo.answer(outcome, away_ms, names_of)
                    yield index, answer.model_dump_json(exclude=_ADDED_ON_READING).encode()
                except Exception as error:
                    yield index, failure_of(error)

    def _bytes(self, index: int) -> bytes | TokencxError:
        if self._chunk.deaths >= MAX_STARTS:
            return WorkerDied(f"A process died each of {MAX_STARTS} times that it took this photo.")
        file = photo_file(self._job, self._record, index, self._paths[index])
        read = partial(read_file, file, self._settings.max_image_bytes, self._roots)
        try:
            with suppress(NotFound):
                return read()
        except _ONE_PHOTOS_FAULT as error:
            return error
        self._require_folders(index, file)
        try:
            return read()  # its folder may have come back just now
        except _ONE_PHOTOS_FAULT as error:
            failure = error
        self._require_folders(index, file)
        return failure

    def _require_folders(self, index: int, file: Path) -> None:
        """A photo that is gone fails alone. A folder that is gone may come back."""
        folder = self._folder
        # A list may name photos in several roots, and its job's folder then lies above them.
        if not (inside(folder, self._roots) or any(r.is_relative_to(folder) for r in self._roots)):
            raise NotFound(
                "The job's folder is not under this worker's TOKENCX_IMAGE_ROOTS; add it there."
            )
        if isinstance(folder, BucketPath) and not inside(folder, self._roots):
            return  # no request goes beyond the roots
        if not has_entries(folder):  # a disk that is not mounted leaves an empty one
            raise NotFound(
                "The job's folder is gone, empty or unreadable. It goes on once the photos are "
                "back; or cancel it."
            )
        is_on_disk = not isinstance(file, BucketPath)
        if is_on_disk and not has_entries(file.parent) and was_there(self._job, index):
            check_lost_photo(file, self._roots)

    def _prepared(
        self, data: bytes, spec: ModelSpec, make_task: partial[Task]
    ) -> PreparedPhoto | TokencxError:
        most = self._settings.max_pixels
        try:
            with suppress(TooLarge):  # most photos are too small to need an estimate
                small = min(most, self._memory_bytes // _MOST_BYTES_A_PIXEL)
                return prepare_photo(data, spec, make_task, small)
            with self._room(images.probe(data, max_pixels=most, at_least=spec.photo_side)):
                return prepare_photo(data, spec, make_task, most)
        except Exception as error:
            return failure_of(error)

    def _room(self, header: images.Header) -> AbstractContextManager[object]:
        return FileLock(self._lock) if header.decode_bytes > self._memory_bytes else nullcontext()


@lru_cache(maxsize=16)
def _names_for(job: str, home: Path) -> NamesOf:
    """Read once for a job. The API gives later names when the results are read."""
    return cache(ConceptNames(home).with_suggestions)


def failure_of(error: Exception) -> TokencxError:
    if isinstance(error, TokencxError):
        return error
    log.error("Work on a job failed.", exc_info=error)
    return TokencxError(f"The worker failed ({type(error).__name__}); see its log.")
