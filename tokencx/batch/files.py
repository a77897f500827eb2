"""Which photos to explain, and what their results are called."""

import hashlib
import json
import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from tokencx_core.datasets import Dataset, join
from tokencx_core.images.files import container_of, is_sheet, recorded_photo
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.storage.buckets import BucketPath, is_url

SCORES_FILE = "tokencx-scores.csv"
_LONGEST_NAME = 255  # bytes, on the usual file systems


@dataclass(frozen=True)
class PhotoFile:
    path: Path
    name: Path  # below the output folder; each result adds its own suffix


def json_line(path: Path, answer: ExplainAnswer, stamp: str) -> str:
    """`stamp` stands for the photo's bytes and everything else that the answer depends on."""
    record = {"path": str(path), "format_version": 1, "stamp": stamp, **answer.model_dump()}
    return json.dumps(record, separators=(",", ":"))


def read_record(path: Path, stamp: str | None = None) -> ExplainAnswer | None:
    """An earlier answer, unless it is missing, damaged, of another version or of another stamp."""
    try:
        record = json.loads(path.read_bytes())
        if record["format_version"] == 1 and stamp in (None, record["stamp"]):
            return ExplainAnswer.model_validate(record)
    except (OSError, ValueError, KeyError, TypeError):
        pass
    return None


def other_records(out: Path, own: Collection[Path]) -> Iterator[tuple[Path, ExplainAnswer]]:
    """Yield the photo and the answer of each record in `out` that is not among `own`."""
    for folder, subfolders, names in os.walk(out):
        if SCORES_FILE in names and Path(folder) != out:  # another run's output folder
            subfolders.clear()
            continue
        subfolders.sort()
        for file in (Path(folder, name) for name in sorted(names) if name.endswith(".json")):
            if file not in own and is_sheet(file.with_suffix(".png")):
                photo, answer = recorded_photo(file), read_record(file)
                if photo and answer:
                    yield photo, answer


def without_clashes(parts: Sequence[Dataset], out: Path) -> Iterator[PhotoFile]:
    """Names whose results replace neither each other, in any letter case, nor a user's file."""

    def is_used(name: Path) -> bool:
        return any(os.path.lexists(out / f"{name}{suffix}") for suffix in (".json", ".png"))

    def is_ours(name: Path) -> bool:
        return is_sheet(out / f"{name}.png")

    def is_free_for(photo: Path, name: Path) -> bool:
        """The results of another photo of the same name stay, as long as that photo exists."""
        if not is_used(name):
            return True
        recorded = recorded_photo(out / f"{name}.json")
        return not (recorded and _is_another(recorded, photo)) and is_ours(name)

    # A photo keeps its results where an earlier run put them, even outside its folder's own.
    earlier = {
        entry.path: name
        for entry in (entry for part in parts if len(parts) > 1 for entry in part.entries)
        for name in takewhile(is_used, _names(entry.relative))
        if is_ours(name) and recorded_photo(out / f"{name}.json") == entry.path
    }
    taken = {str(name).casefold() for name in earlier.values()}
    for entry in join(parts).entries:
        free = (
            name
            for name in _names(entry.relative)
            if str(name).casefold() not in taken and is_free_for(entry.path, name)
        )
        name = earlier.get(entry.path) or next(free)
        taken.add(str(name).casefold())
        yield PhotoFile(entry.path, name)


def _is_another(recorded: Path, photo: Path) -> bool:
    """Whether an earlier run's photo is not this one, and still exists. One in a bucket may."""
    if isinstance(recorded, BucketPath):
        return recorded != photo
    with suppress(OSError, ValueError):
        file = container_of(recorded)
        return file.exists() if is_url(photo) else not file.samefile(container_of(photo))
    return False


def _names(wanted: str) -> Iterator[Path]:
    for number in count(1):
        yield with_room_for_suffix(Path(wanted if number == 1 else f"{wanted}-{number}"))


def with_room_for_suffix(path: Path) -> Path:
    """A name that `.json` would make too long is cut, and a digest keeps it apart from others."""
    name = os.fsencode(path.name)
    if len(name) + len(".json") <= _LONGEST_NAME:
        return path
    return path.with_name(f"{path.name[:50]}-{hashlib.sha256(name).hexdigest()[:12]}")
