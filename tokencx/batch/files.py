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


def json_line(path: Path, answer: ExplainAnswer) -> str:
    return json.dumps({"path": str(path), **answer.model_dump()}, separators=(",", ":"))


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
    if path.suffix != ".png":
        return False
    try:
        with path.with_suffix(".json").open("rb") as record:
            return record.read(len(_LINE_START)) == _LINE_START
    except OSError:
        return False
