"""Where a job's photos lie, and whether a file is still the one that the job was given."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import repeat
from pathlib import Path

from tokencx_core.images.files import read_file
from tokencx_core.jobs import Job, JobRecord
from tokencx_core.settings import Settings
from tokencx_core.writes import writing

_STAMPS = "stamps.txt"  # each file's size and time, in the order of the job's paths


def photo_file(job: Job, record: JobRecord, index: int, path: str) -> Path:
    return job.uploads / str(index) if record.folder is None else Path(record.folder) / path


def photo_roots(job: Job, record: JobRecord, settings: Settings) -> Sequence[Path]:
    return [job.uploads.resolve()] if record.folder is None else settings.image_roots


def photo_bytes(job: Job, record: JobRecord, index: int, path: str, settings: Settings) -> bytes:
    file = photo_file(job, record, index, path)
    return read_file(file, settings.max_image_bytes, photo_roots(job, record, settings))


def write_stamps(job: Job, files: Iterable[Path]) -> None:
    with writing(job.folder), (job.folder / _STAMPS).open("w") as stored:
        stored.writelines(map(_stamp, files))


def read_stamps(job: Job) -> Iterator[str | None]:
    """One for each path. Uploads have none, and nor have the jobs of version 0.1.0."""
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


def _stamp(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:
        return "absent\n"
    return f"{status.st_size} {status.st_mtime_ns}\n"
