"""Labels from a table: which of those among the photos to believe, and when to believe folders."""

import re
from collections.abc import Sequence
from pathlib import Path

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.finding import Finder
from tokencx_core.datasets.folders import in_class_folders
from tokencx_core.datasets.label_tables import LabelTable, Listed, read_label_table
from tokencx_core.datasets.splits import split_of
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots
from tokencx_core.text import fold

Rows = Sequence[tuple[Entry, Listed]]

_USUAL_NAME = re.compile(r"(.* )?(metadata|ground ?truth)|labels?|classes")
_NEVER = re.compile(r"tokencx .*|.*(submission|predictions?)\b.*")
_MOST_OTHER_TABLES = 20


def give_labels(table: LabelTable, rows: Rows) -> list[str]:
    """A photo with several rows has the labels of them all. Returns a note on where they stand."""
    for entry, row in rows:
        entry.split = row.split or entry.split
        entry.metadata = {**entry.metadata, **row.metadata}
        if table.source:
            entry.labels, entry.class_folder = (), None
    for entry, row in rows:
        entry.labels = tuple(dict.fromkeys((*entry.labels, *row.labels)))
    return [f"The labels are from the {table.source} of {table.path}."] if table.source else []


def has_usual_name(table: Path) -> bool:
    """`metadata.jsonl`, `_classes.csv`, `labels.csv`, `train.csv` and the like."""
    return bool(_USUAL_NAME.fullmatch(fold(table.stem)) or split_of(table.stem))


def label_by_tables(dataset: Dataset, classes: ClassList | None, roots: Roots) -> None:
    """From the tables with a usual name; or else, where the folders say nothing, from any other."""
    usual = list(filter(has_usual_name, dataset.tables))
    if _use(usual, dataset, classes, roots) or in_class_folders(dataset.entries, classes):
        return
    others = [
        table
        for table in dataset.tables
        if not (
            has_usual_name(table) or table.suffix == ".parquet" or _NEVER.match(fold(table.stem))
        )
    ]
    if len(others) <= _MOST_OTHER_TABLES:
        _use(others, dataset, classes, roots)


def _use(paths: list[Path], dataset: Dataset, classes: ClassList | None, roots: Roots) -> bool:
    """Whether any of these tables gave labels. One that cannot be read is only noted."""
    chosen = []
    for path in paths:
        start = "".join(f"{part}/" for part in path.parent.relative_to(dataset.folder).parts)
        near = [entry for entry in dataset.entries if entry.relative.startswith(start)]
        finder = Finder(path, near or dataset.entries, start)
        try:
            table = read_label_table(path, classes, roots)
            if table.has_boxes or (table.is_guess and not _could_be_classes(table)):
                continue
            rows = [(e, row) for row in table.rows if (e := finder.find(row.file, split=row.split))]
            if not rows or not _beats_folders(table, rows, classes):
                if has_usual_name(path) and not in_class_folders(dataset.entries, classes):
                    dataset.notes += (
                        finder.notes(dataset.folder) if table.source else _no_labels(table)
                    )
                continue
            chosen.append((table, rows, near or dataset.entries, finder))
        except InvalidOption as error:
            dataset.notes.append(f"{path.name} was not used: {error.detail}")

    said: dict[Entry, tuple[Path, tuple[str, ...]]] = {}
    for _, rows, near, _ in chosen:  # what a table leaves out is no class: masks, say
        splits = {entry.split for entry, _ in rows}
        for entry in (entry for entry in near if entry.split in splits):
            entry.labels, entry.class_folder = (), None
    for table, rows, _, finder in chosen:
        dataset.notes += give_labels(table, rows) + finder.notes(dataset.folder)
        for entry, _ in rows:
            other, labels = said.setdefault(entry, (table.path, entry.labels))
            if labels != entry.labels:
                raise InvalidOption(
                    f"{other} and {table.path} give {entry.name} different labels; "
                    "name the right table in place of the folder."
                )
    return bool(chosen)


def _no_labels(table: LabelTable) -> list[str]:
    if split_of(table.path.stem) == "test":  # a contest keeps those back
        return []
    return [f"{table.path} has no column of labels; if one holds them, call it `label`."]


def _could_be_classes(table: LabelTable) -> bool:
    """An unknown column that repeats itself, unlike a caption or a measurement."""
    distinct = {row.labels for row in table.rows}
    return has_usual_name(table.path) and len(distinct) <= len(table.rows) / 2


def _beats_folders(table: LabelTable, rows: Rows, classes: ClassList | None) -> bool:
    if not table.source or not in_class_folders((entry for entry, _ in rows), classes):
        return bool(table.source)
    pairs = {(entry.labels, row.labels) for entry, row in rows}
    labels = {label for _, own in pairs for label in own}
    if table.is_guess or (classes and not all(map(classes.find, labels))):
        return False
    # Where both draw the same lines, a folder's name says more than a number.
    agree = len(pairs) == len(dict(pairs)) == len({own for _, own in pairs})
    return not (agree and all(map(str.isdigit, labels)))
