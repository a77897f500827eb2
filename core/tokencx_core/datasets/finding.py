"""Finds the photo that a table's row means."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from tokencx_core.datasets.entries import Entry
from tokencx_core.datasets.splits import Split
from tokencx_core.errors import InvalidOption
from tokencx_core.text import printable, tidy

_MASK_FOLDER = re.compile(r"(mask|label|annotation|trimap)s?/")


class Finder:
    """A row may give a whole path or its end, in any case, with or without its suffix."""

    def __init__(self, table: Path, entries: Iterable[Entry], start: str = "") -> None:
        """`start` is the part of each photo's name that the table's own paths lack."""
        self._table, self._start = table, printable(start)
        self._by_name: dict[str, list[Entry]] = defaultdict(list)
        for entry in entries:
            name = _parts(entry.name)[-1]
            for key in {name, _bare(name)}:
                self._by_name[key].append(entry)
        self.absent: dict[str, None] = {}
        self.has_found = False

    def find(self, *names: str, split: Split | None = None) -> Entry | None:
        """By the first of `names` that fits. `split` is the row's."""
        unclear = None
        for text in names:
            fitting = self._fitting(text, split)
            if len(fitting) == 1:
                self.has_found = True
                return fitting[0]
            if fitting:
                unclear = (
                    f"{text!r} in {self._table} could be {fitting[0].name} or {fitting[1].name}"
                )
        if unclear:
            raise InvalidOption(f"{unclear}; give its whole path.")
        self.absent[names[-1]] = None
        return None

    def notes(self, where: object) -> list[str]:
        """On absent photos. It is an error if all are."""
        if not self.absent:
            return []
        example = f"such as {min(self.absent)[:200]!r}"
        if not self.has_found:
            raise InvalidOption(f"No photo of {self._table} is in {where}, {example}.")
        return [f"{self._table} names {len(self.absent)} absent photos, {example}."]

    def _fitting(self, text: str, split: Split | None) -> list[Entry]:
        *folders, name = _parts(text)
        # A name may hold dots and still lack its suffix, as `cat.0` does.
        keys = name, name.lstrip("0") if name.isdigit() else _bare(name)
        named = self._by_name.get(keys[0]) or self._by_name.get(keys[1], [])
        own = {entry: _parts(entry.name.removeprefix(self._start))[:-1] for entry in named}
        fitting = [
            entry
            for entry in named
            if all(a == b for a, b in zip(own[entry][::-1], folders[::-1], strict=False))
            and (entry.split, split) != ("test", "train")
        ]
        preferences: list[Callable[[Entry], bool]] = [
            lambda entry: own[entry] == folders,
            lambda entry: entry.split == (split or "train"),
            lambda entry: re.split(r"[/\\]", text)[-1] in (entry.path.name, entry.path.stem),
            lambda entry: not _MASK_FOLDER.search(entry.relative.casefold()),
        ]
        for is_preferred in preferences:
            if len(fitting) > 1:
                fitting = list(filter(is_preferred, fitting)) or fitting
        return fitting


def _parts(path: str) -> list[str]:
    return [p for p in re.split(r"[/\\]", tidy(path).casefold()) if p not in ("", ".", "..")] or [
        ""
    ]


def _bare(name: str) -> str:
    """Without its suffix, and a number without the zeros that a spreadsheet drops."""
    stem, suffix = os.path.splitext(name)  # noqa: PTH122 (a Path for each photo is slow)
    stem = name if suffix[1:].isdigit() and suffix != ".0" else stem
    return stem.lstrip("0") if stem.isdigit() else stem
