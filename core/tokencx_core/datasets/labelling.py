"""Gives photos the labels, splits and metadata of tables, and settles conflicts with folders."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.finding import Matches, Reference, match_rows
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


@dataclass(frozen=True)
class _Found:
    """A table that lies among the photos."""

    table: LabelTable
    matches: Matches
    near: list[Entry]  # the photos in and below its folder

    @property
    def rows(self) -> Rows:
        return paired(self.table, self.matches)


def has_usual_name(table: Path) -> bool:
    """Whether it is called `metadata.jsonl`, `_classes.csv`, `labels.csv`, `train.csv` or so."""
    return bool(_USUAL_NAME.fullmatch(fold(table.stem)) or split_of(table.stem))


def references(table: LabelTable) -> list[Reference]:
    return [Reference(row.file, row.split) for row in table.rows]


def paired(table: LabelTable, matches: Matches) -> Rows:
    """Return each row whose photo is present, with that photo."""
    return [(entry, row) for entry, row in zip(matches.entries, table.rows, strict=True) if entry]


def apply_table(table: LabelTable, rows: Rows, classes: ClassList | None) -> list[str]:
    """Give the photos what a table that the user named says of them. Return notes for the user."""
    reason = _why_not_labels(table, rows, classes)
    return _give([(table, rows, reason)])


def add_metadata(entry: Entry, cells: dict[str, str]) -> None:
    """Add a row's cells. Where several rows of one photo differ, their values are joined."""
    merged = dict(entry.metadata)
    for column, cell in cells.items():
        if cell != merged.setdefault(column, cell) and cell not in merged[column].split("; "):
            merged[column] += f"; {cell}"
    entry.metadata = merged


def label_by_tables(dataset: Dataset, classes: ClassList | None, roots: Roots) -> set[Entry]:
    """Apply the tables that lie among the photos, and return the photos that they list.

    Tables with a usual name always count, and one that cannot be read is an error. Other tables
    count only where neither those nor the folders give labels.
    """
    usual = [
        _read(path, dataset, classes, roots) for path in dataset.tables if has_usual_name(path)
    ]
    found = [one for one in usual if _is_about_these_photos(one, dataset)]
    if not any(one.table.source for one in found):
        found += _other_tables(dataset, classes, roots)
    exact = {entry for one in found for entry, _ in one.rows if entry not in one.matches.inexact}
    decided = []
    for one in found:
        rows = [(e, row) for e, row in one.rows if e not in one.matches.inexact or e not in exact]
        decided.append((one.table, rows, _why_not_labels(one.table, rows, classes)))
        dataset.notes += one.matches.notes
    listed = {e for table, rows, reason in decided if table.source and not reason for e, _ in rows}
    for one, (table, rows, reason) in zip(found, decided, strict=True):
        if table.source and not reason:
            splits = {entry.split for entry, _ in rows}
            unlisted = [e for e in one.near if e.split in splits and e.labels and e not in listed]
            dataset.notes += _settle_unlisted(table, rows, unlisted, classes)
    dataset.notes += _give(decided)
    return {entry for _, rows, _ in decided for entry, _ in rows}


def _read(path: Path, dataset: Dataset, classes: ClassList | None, roots: Roots) -> _Found:
    start = "".join(f"{part}/" for part in path.parent.relative_to(dataset.folder).parts)
    near = [e for e in dataset.entries if e.relative.startswith(start)] or dataset.entries
    table = read_label_table(path, classes, roots)
    if table.has_boxes:
        table = replace(table, rows=[])
    return _Found(table, match_rows(path, references(table), near, roots, start), near)


def _is_about_these_photos(found: _Found, dataset: Dataset) -> bool:
    table = found.table
    if found.rows:
        return True
    names = {entry.path.name for entry in found.near}
    is_same_name = (re.split(r"[/\\]", row.file)[-1] in names for row in table.rows)
    if table.source and not split_of(table.path.stem) and any(is_same_name):
        raise InvalidOption(
            f"{table.path} lists files with these photos' names, but in other folders, such as "
            f"{found.matches.first_absent!r}. Correct its paths, or move it away if it is about "
            "other photos."
        )
    why = "it is a table of boxes" if table.has_boxes else "it names none of these photos"
    dataset.notes.append(f"{table.path} gave no labels, since {why}.")
    return False


def _other_tables(dataset: Dataset, classes: ClassList | None, roots: Roots) -> list[_Found]:
    paths = [
        path
        for path in dataset.tables
        if not (has_usual_name(path) or path.suffix == ".parquet" or _NEVER.match(fold(path.stem)))
    ]
    found, has_folders = [], in_class_folders(dataset.entries, classes)
    for path in paths if len(paths) <= _MOST_OTHER_TABLES else ():
        try:
            one = _read(path, dataset, classes, roots)
        except InvalidOption as error:
            dataset.notes.append(f"{path.name} was not used: {error.detail}")
            continue
        if not (one.rows and one.table.is_declared):
            continue
        if not has_folders:
            found.append(one)
        elif differing := _differing(one.rows, classes):
            dataset.notes.append(
                f"The labels are from the folders' names, although {path} gives {len(differing)} "
                "photos other labels. To use that table, name it in place of the folder."
            )
    return found


def _differing(rows: Rows, classes: ClassList | None) -> set[Entry]:
    """Return the photos in class folders that none of their rows gives the folder's class."""

    def key(label: str) -> object:
        return (classes and classes.find(label)) or fold(label)

    foldered = [(entry, row) for entry, row in rows if entry.class_folder]
    agreeing = {entry for entry, row in foldered if key(entry.labels[0]) in map(key, row.labels)}
    return {entry for entry, _ in foldered} - agreeing


def _why_not_labels(table: LabelTable, rows: Rows, classes: ClassList | None) -> str:
    """Return why the class folders win over the table, or "" if the table gives the labels.

    Raises:
        InvalidOption: Either of them could be meant.
    """
    if not table.source or not in_class_folders((entry for entry, _ in rows), classes):
        return ""
    pairs = {(entry.labels, row.labels) for entry, row in rows if row.labels}
    folders = {label for own, _ in pairs for label in own}
    labels = {label for _, own in pairs for label in own}
    if all(map(str.isdigit, folders)):  # such folders may be shards, so they decide nothing
        return "no heading says that it holds labels" if table.is_guess else ""
    are_numbers = all(map(str.isdigit, labels))
    is_renaming = len(pairs) == len(dict(pairs)) == len({own for _, own in pairs}) > 1
    # As indices, the numbers may name the folders' classes in another order, which is a conflict.
    may_swap = classes and {*map(classes.find, labels)} == {*map(classes.find, folders)}
    if are_numbers and is_renaming and not (may_swap and _differing(rows, classes)):
        return "it only gives each folder a number"
    if not (differing := _differing(rows, classes)):
        return ""
    if classes and are_numbers and not table.is_guess:
        is_doubtful = len(differing) > len(rows) / 2
    elif table.is_guess:
        if {*map(fold, labels)}.isdisjoint(map(fold, folders)):
            return "no heading says that it holds labels"
        is_doubtful = True
    else:
        is_foreign = classes is not None and not any(map(classes.find, labels))
        is_doubtful = is_foreign and len(labels) > 1
        if is_foreign and not table.is_called_label:
            return "it names none of the model's classes"
    if is_doubtful:
        entry, row = next((entry, row) for entry, row in rows if entry in differing)
        raise InvalidOption(
            f"The labels could be the folders' names or the {table.source} of {table.path}: "
            f"{entry.name} is {entry.labels[0]!r} by one and {', '.join(row.labels)!r} by the "
            "other. To use the table, write the classes' names in a column called `label`. To "
            "use the folders, move the table away."
        )
    return ""


def _settle_unlisted(
    table: LabelTable, rows: Rows, unlisted: list[Entry], classes: ClassList | None
) -> list[str]:
    """Let the photos that a table leaves out keep their folder's label, if that is a class."""
    if not unlisted:
        return []
    everything = [*unlisted, *(entry for entry, _ in rows)]
    folders = {fold(entry.labels[0]) for entry in everything if entry.class_folder}
    if in_class_folders(everything, classes):
        if all(map(str.isdigit, folders)):
            are_classes = len(_differing(rows, classes)) <= len(rows) / 10
        else:
            labels = (fold(label) for _, row in rows for label in row.labels)
            are_classes = classes is not None or not folders.isdisjoint(labels)
        if are_classes and any(row.split == "train" for _, row in rows):
            for entry in unlisted:  # the table says which photos to train on
                entry.split = entry.split or "other"
        if are_classes:
            return [
                f"{len(unlisted)} photos that {table.path} does not list keep their folder's "
                "label. To leave them out, name the table in place of the folder."
            ]
        if len(unlisted) > len(rows):
            raise InvalidOption(
                f"{table.path} does not list {len(unlisted)} of the photos, such as "
                f"{unlisted[0].name}, so their folder could be their class or they could have "
                "none. List them, or name the table in place of the folder to leave them out."
            )
    for entry in unlisted:
        entry.labels, entry.class_folder = (), None
    return [f"{table.path} does not list {len(unlisted)} photos, such as {unlisted[0].name}."]


def _give(decided: Sequence[tuple[LabelTable, Rows, str]]) -> list[str]:
    """Apply each table's rows. A table that comes with a reason gives no labels."""
    notes: list[str] = []
    said: dict[Entry, dict[tuple[Path, object], tuple[str, ...]]] = defaultdict(dict)
    held_out: set[Entry] = set()
    for table, rows, reason in decided:
        for entry, row in rows:
            if row.split and entry not in held_out:  # a photo of two splits is not trained on
                entry.split = row.split
                held_out.update([entry] * (row.split != "train"))
            add_metadata(entry, {**row.metadata, **row.label_cells} if reason else row.metadata)
            if table.source and not reason:
                earlier = said[entry].get((table.path, row.split), ())
                said[entry][table.path, row.split] = tuple(dict.fromkeys((*earlier, *row.labels)))
                entry.is_negative = row.is_negative
        notes += table.notes
        if reason:
            notes.append(
                f"The labels are from the folders' names, and not from the {table.source} of "
                f"{table.path}, since {reason}."
            )
        elif table.source:
            notes.append(f"The labels are from the {table.source} of {table.path}.")
        elif split_of(table.path.stem) != "test" and any(row.metadata for _, row in rows):
            notes.append(
                f"{table.path} has no column of labels; if one holds them, call it `label`."
            )
    for entry, by_table in said.items():
        if len({frozenset(labels) for labels in by_table.values()}) > 1:
            tables = " and ".join(dict.fromkeys(str(path) for path, _ in by_table))
            raise InvalidOption(
                f"Rows of {tables} give {entry.name} different labels; name the right table in "
                "place of the folder, or give each row its photo's whole path."
            )
        entry.labels, entry.class_folder = next(iter(by_table.values())), None
        entry.is_negative &= not entry.labels
    return notes
