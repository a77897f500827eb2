"""Which photos to explain, and what their results are called."""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count, takewhile
from pathlib import Path

from tokencx_core.datasets import Dataset, join
from tokencx_core.images.files import is_sheet, recorded_photo
from tokencx_core.schemas.answer import ExplainAnswer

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


def without_clashes(parts: Sequence[Dataset], out: Path) -> Iterator[PhotoFile]:
    """Names whose results replace neither each other, in any letter case, nor a user's file."""

    def is_used(name: Path) -> bool:
        return any(os.path.lexists(out / f"{name}{suffix}") for suffix in (".json", ".png"))

    def is_ours(name: Path) -> bool:
        return is_sheet(out / f"{name}.png")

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
            if str(name).casefold() not in taken and (not is_used(name) or is_ours(name))
        )
        name = earlier.get(entry.path) or next(free)
        taken.add(str(name).casefold())
        yield PhotoFile(entry.path, name)


def _names(wanted: str) -> Iterator[Path]:
    for number in count(1):
        yield with_room_for_suffix(Path(wanted if number == 1 else f"{wanted}-{number}"))


def with_room_for_suffix(path: Path) -> Path:
    """A name that `.json` would make too long is cut, and a digest keeps it apart from others."""
    name = os.fsencode(path.name)
    if len(name) + len(".json") <= _LONGEST_NAME:
        return path
    return path.with_name(f"{path.name[:50]}-{hashlib.sha256(name).hexdigest()[:12]}")
