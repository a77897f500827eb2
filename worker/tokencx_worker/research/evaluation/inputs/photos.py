"""Which photos an evaluation takes, in what order, and what is known of each."""

import hashlib
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from tokencx_core.classes import ClassList
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass
from tokencx_core.images import find_photos
from tokencx_worker.photos.tables import PHOTO, read_rows
from tokencx_worker.research.evaluation.inputs.boxes import Box, read_boxes
from tokencx_worker.research.evaluation.inputs.masks import read_masks
from tokencx_worker.research.evaluation.plan import Plan


@dataclass(eq=False)
class Entry:
    path: Path
    name: str  # from the folder
    label: str = ""  # what a table calls its class
    class_id: int | None = None
    boxes: list[Box] = field(default_factory=list)
    mask: Path | None = None


def list_photos(plan: Plan, classes: ClassList) -> tuple[list[Entry], list[str]]:
    """All the photos, the classes taking turns, and warnings about marks that found no photo."""
    masks = read_masks(plan.masks, plan.folder) if plan.masks else []
    pictures = {mask.path.resolve() for mask in masks}
    entries = [
        Entry(path, os.fsencode(path.relative_to(plan.folder).as_posix()).decode(errors="replace"))
        for path in find_photos(plan.folder)
        if path.resolve() not in pictures
    ]
    if not entries:
        raise InvalidOption(f"{plan.folder} holds no photo.")
    index = _Index(entries)
    for mask in masks:
        if entry := index.find(plan.masks, mask.file):
            if entry.mask not in (None, mask.path):
                raise InvalidOption(f"{plan.masks} gives {entry.name} two masks; join them.")
            entry.mask, entry.label = mask.path, mask.label
    for box in read_boxes(plan.boxes) if plan.boxes else []:
        if entry := index.find(plan.boxes, box.file):
            entry.boxes.append(box)
    if plan.listing:
        rows = read_rows(plan.listing, PHOTO, lambda names: "file" in names, "the column file")
        listed = {index.find(plan.listing, row.text("file")): row for row in rows}
        entries = [entry for entry in entries if entry in listed]
        for entry in entries:
            entry.label = listed[entry].cells.get("class") or entry.label
    _assign_classes(entries, classes)
    return _in_turns(entries, plan.seed), index.warnings(plan.folder)


def photo_seed(seed: int, name: str) -> int:
    """From the photo's own name, so that every machine and every sample size agree."""
    return int.from_bytes(hashlib.sha256(f"{seed}/{name}".encode()).digest()[:7])


class _Index:
    """Finds the photo that a table means: the one with its name and most of its folders."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            name = _path(entry.name)
            for key in (name.name, name.stem):
                self._by_name[key].append(entry)
        self._matched: set[Path | None] = set()
        self._missing: dict[Path | None, set[str]] = defaultdict(set)

    def find(self, table: Path | None, text: str) -> Entry | None:
        path = _path(text)
        candidates = self._by_name.get(path.name) or self._by_name.get(path.stem, [])
        fitting = [entry for entry in candidates if _path(entry.name).parent == path.parent] or [
            entry for entry in candidates if _same_end(_path(entry.name).parent, path.parent)
        ]
        if len(fitting) > 1:
            raise InvalidOption(
                f"{text!r} in {table} could be {fitting[0].name} or {fitting[1].name}; "
                "give its whole path."
            )
        if not fitting:
            self._missing[table].add(text)
            return None
        self._matched.add(table)
        return fitting[0]

    def warnings(self, folder: Path) -> list[str]:
        lines = []
        for table, names in self._missing.items():
            if table not in self._matched:
                raise InvalidOption(f"No photo of {table} is in {folder}, such as {min(names)!r}.")
            lines.append(f"{table} names {len(names)} absent photos, such as {min(names)!r}.")
        return lines


def _path(text: str) -> PurePosixPath:
    return PurePosixPath(unicodedata.normalize("NFC", text).casefold().replace("\\", "/"))


def _same_end(first: PurePosixPath, second: PurePosixPath) -> bool:
    return all(a == b for a, b in zip(first.parts[::-1], second.parts[::-1], strict=False))


def _assign_classes(entries: list[Entry], classes: ClassList) -> None:
    """From a table, the folder, a synset that starts the name, or boxes that agree."""
    known: dict[str, int | None] = {"": None}

    def resolve(name: str) -> int | None:
        if name not in known:
            known[name] = None
            with suppress(UnknownClass, AmbiguousClass):
                known[name] = classes.resolve(re.sub(r"[.,]0+$", "", name)).class_id
        return known[name]

    for entry in entries:
        boxed = {resolve(box.label) for box in entry.boxes}
        synset = re.match(r"(n[0-9]{8})?", entry.path.name)
        names = entry.label, entry.path.absolute().parent.name, synset[0] if synset else ""
        clues = [*map(resolve, names), *(boxed if len(boxed) == 1 else ())]
        entry.class_id = next((clue for clue in clues if clue is not None), None)
        if entry.class_id is not None and entry.class_id in boxed:
            entry.boxes = [box for box in entry.boxes if resolve(box.label) == entry.class_id]


def _in_turns(entries: list[Entry], seed: int) -> list[Entry]:
    """Any first so many are balanced over the classes."""
    seen: Counter[int | None] = Counter()
    turn = {}
    for entry in sorted(entries, key=lambda entry: photo_seed(seed, entry.name)):
        turn[entry] = seen[entry.class_id]
        seen[entry.class_id] += 1
    return sorted(turn, key=lambda entry: turn[entry])
