"""Recognizes the names of a dataset's splits in folders, file names and cells."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Literal

from tokencx_core.text import fold

Split = Literal["train", "valid", "test", "other"]  # "other" is any further part, and is held out

_SPLITS: dict[Split, str] = {
    "train": "train(?:val|ing)?",
    "valid": "val(?:id(?:ation|ate)?)?|dev|eval(?:uation)?",
    "test": "test(?:ing)?|hold ?out|pred|unlabell?ed",
}
_FILLERS = re.compile(r"(?:data|set|split|images?|imgs?|photos?|labels?|seg|v|[ .0-9])*")


def split_of(name: str) -> Split | None:
    """`train`, `Training_set`, `val2017` and `test_images` are splits. `bullet train` is none."""
    split, rest = _parse(name)
    return None if rest else split


def split_of_cell(cell: str) -> Split | None:
    """Return the split that a table's cell names. `PublicTest` and `test_ood` are test splits."""
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", cell)
    split, rest = _parse(words)
    return None if rest and split == "train" else split  # `not_train` must not be trained on


def last_split(folders: Sequence[str]) -> Split | None:
    """Return the split that a path ends with, as `data/train` and `train/images` do."""
    return next((split_of(name) for name in reversed(folders) if not says_nothing(name)), None)


def says_nothing(name: str) -> bool:
    """`images` and `data` are neither a split nor a class."""
    return bool(_FILLERS.fullmatch(fold(name))) and not name.isdigit()


def splits_among(names: Iterable[str]) -> dict[str, Split]:
    """As `split_of`, and also names that differ in nothing else: `signs_train`, `signs_test`."""
    groups: dict[str, dict[str, Split]] = defaultdict(dict)
    for name in names:
        split, rest = _parse(name)
        if split:
            groups[rest][name] = split
    kept = (group for rest, group in groups.items() if not rest or len({*group.values()}) > 1)
    return {name: split for group in kept for name, split in group.items()}


def _parse(name: str) -> tuple[Split | None, str]:
    """Return the split that a word of the name stands for, and the other meaningful words."""
    for split, word in _SPLITS.items():
        rest, count = re.subn(rf"(?<![a-z])(?:{word})(?=\b|\d|set|data|im|label)", "", fold(name))
        if count:
            return split, "" if _FILLERS.fullmatch(rest) else rest
    return None, name
