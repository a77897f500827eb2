"""Matches the rows of a table of labels, boxes, masks or keypoints to a dataset's photos.

A row names a photo by the end of its path, in any letter case, with or without the suffix.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from tokencx_core.datasets.entries import Entry
from tokencx_core.datasets.splits import Split, last_split
from tokencx_core.datasets.tables import plain_number
from tokencx_core.errors import InvalidOption
from tokencx_core.images.files import is_file
from tokencx_core.roots import Roots, inside
from tokencx_core.storage.buckets import as_path, joined
from tokencx_core.text import printable, tidy

Parts = tuple[str, ...]  # the parts of a path, in lower case

_MASK_FOLDER = re.compile(r"(mask|label|annotation|trimap)s?/")
_ABSOLUTE = re.compile(r"[/\\~]|\w+:[/\\]")


class Reference(NamedTuple):
    """How a row names its photo. `alias` is a second, less reliable name."""

    file: str
    split: Split | None = None
    alias: str = ""


class _Photo(NamedTuple):
    entry: Entry
    path: Parts  # the whole path
    depth: int  # how many of its parts lie below the table's or the dataset's folder
    split: Split | None  # its own, or the one that the dataset's folder is named after


@dataclass(frozen=True)
class Matches:
    """The photo of each row, or None where it is absent."""

    table: Path
    entries: list[Entry | None]
    inexact: set[Entry]  # photos that fit only by another suffix, alias or split
    notes: list[str]
    first_absent: str

    def require_any(self, where: object) -> "Matches":
        """Return these matches, or raise an error if the table names none of the photos."""
        if not any(self.entries):
            raise InvalidOption(
                f"No photo of {self.table} is in {where}, such as {self.first_absent!r}."
            )
        return self


def match_rows(
    table: Path,
    rows: Sequence[Reference],
    entries: Iterable[Entry],
    roots: Roots = None,
    start: str = "",
) -> Matches:
    """Find the photo that each row means. A row that fits several photos is an error.

    Args:
        table: The file that holds the rows.
        rows: One reference for each row.
        entries: The photos to choose from.
        roots: The folders in which files may be looked up.
        start: The table's folder, as the start of the photos' relative names.
    """
    index, distinct = _Index(table, entries, start), list(dict.fromkeys(rows))
    found, inexact = index.match(distinct, ())
    notes = []
    if not found and (old := index.former_folder(distinct, roots)):
        found, inexact = index.match(distinct, old)
        notes.append(f"The paths in {table} were read without their start, {'/'.join(old)!r}.")
    absent = list(dict.fromkeys(row.file[:200] for row in distinct if row not in found))
    if absent:
        notes.append(f"{table} names {len(absent)} absent photos, such as {absent[0]!r}.")
    return Matches(table, [found.get(row) for row in rows], inexact, notes, "".join(absent[:1]))


class _Index:
    """The photos by the last parts of their paths, so that a row costs one lookup."""

    def __init__(self, table: Path, entries: Iterable[Entry], start: str) -> None:
        self._table, self._photos = table, []
        folder_parts = cache(lambda folder: _parts(printable(str(as_path(folder).absolute()))))
        folder_split = cache(last_split)
        for entry in entries:
            folder, name = os.path.split(entry.location)
            path = (*folder_parts(folder), tidy(printable(name)).casefold())
            depth = entry.relative.removeprefix(start).count("/") + 1
            split = entry.split or folder_split(path[:-depth])
            self._photos.append(_Photo(entry, path, depth, split))
        self._by_end = cache(self._index_by_end)

    def _index_by_end(self, length: int | None) -> dict[Parts, list[_Photo]]:
        """Index the photos by so many last parts, or with None by their relative paths."""
        index = defaultdict(list)
        for photo in self._photos:
            *folders, name = photo.path[-(length or photo.depth) :]
            stem = name.rpartition(".")[0] or name
            for key in {name, stem, f"/{stem.lstrip('0')}" if stem.isdigit() else name}:
                index[*folders, key].append(photo)
        return index

    def _named(self, parts: Parts, exact: bool, whole: bool) -> list[_Photo]:
        """Return the photos whose path ends so. With `whole`, that must be their relative path.

        An inexact name has another suffix, or is a number whose zeros a spreadsheet dropped.
        """
        index, name = self._by_end(None if whole else len(parts)), parts[-1]
        if not exact and re.fullmatch("0|[1-9][0-9]*", number := plain_number(name)):
            name = f"/{number.lstrip('0')}"
        elif not exact:
            name = re.sub(r"\.[a-z][a-z0-9]{1,4}$", "", name)
        return index.get((*parts[:-1], name), [])

    def match(self, rows: list[Reference], old: Parts) -> tuple[dict[Reference, Entry], set[Entry]]:
        """Match exact names first. An inexact name only gets a photo that no row names exactly."""
        found: dict[Reference, Entry] = {}
        taken: set[Entry] = set()
        for exact in True, False:
            taken = {*found.values()}
            for row in (row for row in rows if row not in found):
                for text in filter(None, [row.file] if exact else [row.file, row.alias]):
                    parts = _parts(text)
                    if parts[: len(old)] != old or len(parts) == len(old):
                        continue
                    rest = parts[len(old) :]
                    named = self._named(rest, True, bool(old)) or self._named(
                        rest, exact, bool(old)
                    )
                    fitting = [p for p in named if p.entry not in taken and _fits(p, row, exact)]
                    if fitting:
                        found[row] = self._choose(fitting, text, row)
                        break
        return found, {*found.values()} - taken

    def _choose(self, photos: list[_Photo], text: str, row: Reference) -> Entry:
        names = [re.split(r"[/\\]", name)[-1] for name in (text, row.alias)]
        preferences: list[Callable[[_Photo], bool]] = [
            lambda photo: photo.depth == len(_parts(text)),
            lambda photo: row.split is not None and photo.split == row.split,
            lambda photo: photo.entry.path.name in names,
            lambda photo: photo.entry.path.stem in names,
            lambda photo: not _MASK_FOLDER.search(photo.entry.relative.casefold()),
        ]
        for is_preferred in preferences:
            if len(photos) > 1:
                photos = list(filter(is_preferred, photos)) or photos
        if len(photos) > 1:
            raise InvalidOption(
                f"{text!r} in {self._table} could be {photos[0].entry.name} or "
                f"{photos[1].entry.name}; give its whole path."
            )
        return photos[0].entry

    def former_folder(self, rows: list[Reference], roots: Roots) -> Parts:
        """Return the folder where the photos were when the table was written, or () if in doubt.

        Of several, it is the one that ends most like the photos' present folder. It is never
        another split's folder, or one that still exists and holds other files.
        """
        seen: dict[Parts, tuple[str, _Photo]] = {}
        for row in rows:
            parts = _parts(row.file)
            for cut in range(1, len(parts)):
                end = parts[cut:]
                if photos := self._named(end, True, True) or self._named(end, False, True):
                    seen.setdefault(parts[:cut], (row.file, photos[0]))
                    break
        shared = {old: _shared_end(old, p.path[: -p.depth]) for old, (_, p) in seen.items()}
        most = max(shared.values(), default=0)
        best = [old for old, count in shared.items() if count == most]
        if len(best) != 1:
            return ()
        (old,), (text, photo) = best, seen[best[0]]
        there = joined(self._table.parent, text)
        if there and (real := inside(there, roots)) and is_file(real):
            return old if real == inside(photo.entry.path, roots) else ()
        has_evidence = most or photo.depth > 1 or _ABSOLUTE.match(text)
        return old if has_evidence and last_split(old) in (None, photo.split) else ()


def _fits(photo: _Photo, row: Reference, exact: bool) -> bool:
    """Whether their splits allow a match. A table may divide a folder `train` anew."""
    if None in (photo.split, row.split) or photo.split == row.split:
        return True
    if len(_parts(row.file)) >= photo.depth > 1:  # the whole path leaves no doubt
        return True
    return not exact and (photo.entry.split, row.split) != ("test", "train")


def _shared_end(one: Parts, other: Parts) -> int:
    pairs = zip(reversed(one), reversed(other), strict=False)
    return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _parts(path: str) -> Parts:
    parts = re.split(r"[/\\]", os.path.normpath(tidy(path).casefold()))
    return tuple(part for part in parts if part not in ("", ".", "..")) or ("",)
