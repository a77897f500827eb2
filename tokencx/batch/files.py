"""Which photos to explain, and what their results are called."""

import json
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path

from tokencx_core.images import find_photos
from tokencx_core.schemas import ExplainAnswer

_LINE_START = b'{"path":'


@dataclass(frozen=True)
class Item:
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


def starts_with(path: Path, start: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(start)) == start
    except OSError:
        return False


def list_photos(path: Path) -> list[Item]:
    """A file stands for itself. In a folder, the sheets of earlier runs are passed over."""
    if not path.is_dir():
        return [Item(path, Path(path.name))]
    photos = [photo for photo in find_photos(path) if not _is_sheet(photo)]
    return [Item(photo, photo.relative_to(path)) for photo in photos]


def without_clashes(items: Sequence[Item], out: Path) -> Iterator[Item]:
    """Names whose results replace neither each other, in any letter case, nor a user's file."""
    taken = set()
    for item in items:
        for number in count(1):
            name = item.name if number == 1 else Path(f"{item.name}-{number}")
            record, sheet = out / f"{name}.json", out / f"{name}.png"
            is_free = not (os.path.lexists(record) or os.path.lexists(sheet)) or _is_sheet(sheet)
            if is_free and str(name).casefold() not in taken:
                taken.add(str(name).casefold())
                yield Item(item.path, name)
                break


def _is_sheet(path: Path) -> bool:
    return path.suffix == ".png" and starts_with(path.with_suffix(".json"), _LINE_START)
