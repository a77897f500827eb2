"""Where a job's photos lie, and whether a file is still the one that the job was given."""

import json
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import accumulate, islice, repeat
from pathlib import Path

from tokencx_core.errors import NotFound
from tokencx_core.images.files import container_of, read_file, version_of
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import inside
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import BucketPath, as_path
from tokencx_core.writes import writing

_STAMPS = "stamps.txt"  # each file's size and its time or ETag, in the order of the job's paths
_ABSENT = "absent\n"
_SUBFOLDER_SECONDS = 60  # for which a job waits for a part of its folder that has gone
_STRIDE = 256  # lines between two remembered places of a file


def photo_file(job: Job, record: JobRecord, index: int, path: str) -> Path:
    return job.uploads / str(index) if record.folder is None else as_path(record.folder) / path


def photo_roots(job: Job, record: JobRecord, settings: Settings) -> Sequence[Path]:
    return [job.uploads.resolve()] if record.folder is None else settings.image_roots


def photo_bytes(job: Job, record: JobRecord, index: int, path: str, settings: Settings) -> bytes:
    file = photo_file(job, record, index, path)
    return read_file(file, settings.max_image_bytes, photo_roots(job, record, settings))


def paths_of(job: Job, start: int, stop: int) -> list[str]:
    """As `Job.paths` gives them, at a cost that does not grow with the job."""
    return [json.loads(line) for line in _lines(job.folder / "paths.jsonl", start, stop)]


def was_there(job: Job, index: int) -> bool:
    """Whether the file existed when the job was accepted. Without stamps, it is taken to have."""
    stamps = job.folder / _STAMPS
    return not stamps.exists() or _lines(stamps, index, index + 1) != [_ABSENT.encode()]


def write_stamps(job: Job, files: Iterable[Path | None]) -> None:
    """Store a stamp for each of the job's paths. None stands for a photo that was not found."""
    with writing(job.folder), (job.folder / _STAMPS).open("w") as stored:
        stored.writelines(map(_stamp, files))


def read_stamps(job: Job) -> Iterator[str | None]:
    """One for each path. Uploads have none, and nor have jobs of the first format."""
    if (job.folder / _STAMPS).exists():
        with (job.folder / _STAMPS).open() as stored:
            yield from stored
    yield from repeat(None)


def has_changed(record: JobRecord, file: Path, stamp: str | None) -> bool:
    """Whether the file was replaced, edited or removed after the job was submitted."""
    if record.folder is None:
        return False
    if stamp is None:
        return not file.exists() or file.stat().st_mtime > record.created_at
    return _stamp(file) != stamp


def has_entries(folder: Path) -> bool:
    """Whether a folder can be read and holds anything. A lost mount leaves an empty folder."""
    if isinstance(folder, BucketPath):
        return folder.is_dir()  # a prefix exists only as long as it holds something
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return next(entries, None) is not None
    return False


def check_lost_photo(file: Path, roots: Sequence[Path]) -> None:
    """Raise `NotFound` if a photo that could not be found is worth waiting for.

    That is so if its whole folder went within the last minute, or if the photo is already back.
    A bucket cannot be unmounted in part, so an object that it lacks is gone.
    """
    if isinstance(as_path(file), BucketPath):
        return
    if (container := container_of(file)) is not file and container.exists():
        return
    if os.path.isfile(file) and os.access(file, os.R_OK) and inside(file, roots):  # noqa: PTH113
        raise NotFound(f"{file.name!r} could not be read for a moment. The job goes on shortly.")
    if not has_entries(file.parent):
        nearest = next(filter(os.path.exists, file.parents))
        if time.time() - nearest.stat().st_mtime < _SUBFOLDER_SECONDS:
            raise NotFound(
                f"The folder of {file.parent.name + '/' + file.name!r} is gone or empty. The job "
                "waits a minute for it, and then goes on without its photos."
            )


def _lines(file: Path, start: int, stop: int) -> list[bytes]:
    block, skipped = divmod(start, _STRIDE)
    with file.open("rb") as lines:
        if block >= len(places := _places(file)):
            return []
        lines.seek(places[block])
        return list(islice(lines, skipped, skipped + stop - start))


@lru_cache(maxsize=256)
def _places(file: Path) -> list[int]:
    with file.open("rb") as lines:
        return list(islice(accumulate(map(len, lines), initial=0), 0, None, _STRIDE))


def _stamp(file: Path | None) -> str:
    return f"{found[0]} {found[1]}\n" if file and (found := version_of(file)) else _ABSENT
