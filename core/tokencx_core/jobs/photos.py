"""Where a job's photos lie, and whether a file is still the one that the job was given."""

import json
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import accumulate, islice, repeat
from pathlib import Path

from tokencx_core.images.files import read_file
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.settings import Settings
from tokencx_core.writes import writing

_STAMPS = "stamps.txt"  # each file's size and time, in the order of the job's paths
_ABSENT = "absent\n"
_STRIDE = 256  # lines between two remembered places of a file


def photo_file(job: Job, record: JobRecord, index: int, path: str) -> Path:
    return job.uploads / str(index) if record.folder is None else Path(record.folder) / path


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


def write_stamps(job: Job, files: Iterable[Path]) -> None:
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


def _stamp(file: Path) -> str:
    try:
        status = file.stat()
    except OSError:
        return _ABSENT
    return f"{status.st_size} {status.st_mtime_ns}\n"
