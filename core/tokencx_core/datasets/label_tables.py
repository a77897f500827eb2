"""Reads a table of photos and labels, as Hugging Face, Kaggle, Roboflow or `find` write it."""

import ast
import re
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tokencx_core.classes import ClassList
from tokencx_core.datasets.splits import Split, split_of, split_of_cell
from tokencx_core.datasets.tables import (
    PHOTO,
    Line,
    Table,
    as_label,
    as_lines,
    columns_of,
    heading_key,
    is_unlabelled,
    without_total,
)
from tokencx_core.errors import InvalidOption
from tokencx_core.images.files import PHOTO_SUFFIXES
from tokencx_core.roots import Roots
from tokencx_core.storage.buckets import without_secrets
from tokencx_core.text import fold, tidy

_FILE = (*PHOTO["file"], "imageindex", "idcode", "fname", "id", "name")
# The headings of a label column. The first group that a table has is the one that counts.
_LABEL = (
    ("label",),
    PHOTO["class"],
    (
        *("category", "categories", "categoryid", "target", "tags", "choice", "findinglabels"),
        *("diagnosis", "dx", "species", "breed"),
    ),
)
_ANY_LABEL = tuple(heading for group in _LABEL for heading in group)
_SPLIT, _MAYBE_SPLIT = ("split", "partition"), ("set", "subset", "dataset", "usage", "phase")
# For columns of true and false: the split of each.
_SPLIT_FLAGS: dict[str, tuple[Split, Split]] = {
    "isvalid": ("valid", "train"),
    "istest": ("test", "train"),
    **dict.fromkeys(("istrain", "istraining", "istrainingimage"), ("train", "test")),
}
_BOX = {"x0", "xmin", "x1", "xtl", "bbox"}
_NEVER_LABELS = {"", "index", "unnamed0", "fold", "kfold", "width", "height", "text", "caption"}
_PHOTO_NAME = rf"(?i:.+?(?:{'|'.join(map(re.escape, sorted(PHOTO_SUFFIXES)))}))"
_YES, _NO, _UNSURE = {"1", "true"}, {"0", "false"}, {"-1", ""}


@dataclass(frozen=True, slots=True)
class Listed:
    """One row of a label table."""

    file: str
    labels: tuple[str, ...]
    split: Split | None
    metadata: dict[str, str]  # the cells that hold neither its file, its labels nor its split
    label_cells: dict[str, str]
    is_negative: bool  # its columns of 0 and 1 say that the photo shows none of the classes


@dataclass(frozen=True)
class LabelTable:
    path: Path
    rows: list[Listed]
    source: str = ""  # the columns that hold the labels, in words; empty if there are none
    is_guess: bool = False  # neither a heading nor the file's name says that they are labels
    is_declared: bool = False  # a heading says so
    is_called_label: bool = False  # that heading has no other meaning, as `species` has
    has_boxes: bool = False
    notes: list[str] = field(default_factory=list)

    def require_rows(self) -> "LabelTable":
        if not self.rows:
            raise InvalidOption(f"{self.path} lists no photo.")
        return self


class _Column(NamedTuple):
    heading: str
    key: str
    cells: list[str]


def read_label_table(path: Path, classes: ClassList | None, roots: Roots = None) -> LabelTable:
    """Read the files, labels, splits and other columns of a table or a plain list of photos.

    Args:
        path: The table.
        classes: A model's classes. They tell which column holds labels, and whether a cell with
            a space or a comma holds one label or several.
        roots: The folders that may be read.
    """
    return _label_table(path, *_read_columns(Table(path, roots)), classes)


def label_table_of(
    path: Path, records: list[dict[str, Any]], classes: ClassList | None, *, has_labels: bool
) -> LabelTable:
    """As `read_label_table`, for rows that hold their photos and so name no file.

    Without `has_labels`, every column but the split's is metadata.
    """
    (_, header), *lines = as_lines(records)
    files, columns = [""] * len(records), _columns(header, lines)
    if has_labels:
        return _label_table(path, files, columns, True, classes)
    splits, columns, notes = _splits(path, columns, len(files))
    rows = zip(splits, _records(columns, len(files)), strict=True)
    return LabelTable(path, [Listed("", (), *row, {}, False) for row in rows], notes=notes)


def is_label_heading(heading: str) -> bool:
    return heading_key(heading) in _ANY_LABEL


def _label_table(
    path: Path,
    files: list[str],
    columns: list[_Column],
    has_header: bool,
    classes: ClassList | None,
) -> LabelTable:
    splits, columns, notes = _splits(path, columns, len(files))
    has_boxes = any(column.key in _BOX for column in columns)
    says_labels = not has_header or bool(re.search("label|truth|classes", fold(path.stem)))
    candidates = [c for c in columns if c.key not in _NEVER_LABELS and any(c.cells)]
    marks = [c for c in candidates if {*map(_flag, {*c.cells})} <= _YES | _NO | _UNSURE]
    named_marks = [c for c in marks if classes and _names_class(c.heading, classes)]
    # Roboflow's file has a column for each class, whatever those are called.
    declared = (
        None if path.name == "_classes.csv" or has_boxes else _declared(path, columns, classes)
    )
    if declared:
        used = [declared]
    elif named_marks or len(marks) > 1 or path.name == "_classes.csv":
        used = marks = named_marks or marks
    elif any(column.key in _ANY_LABEL for column in columns):  # it is empty, or labels boxes
        used = [c for c in candidates if c.key in _ANY_LABEL][:1]
    else:
        used = _undeclared(path, candidates, classes, says_labels)
    negatives = [False] * len(files)
    if used and used is marks:
        labels, source = _marked(marks, classes), "columns of 0 and 1"
        flags = zip(*(map(_flag, column.cells) for column in marks), strict=True)
        negatives = [bool(_NO & {*row}) and not {"-1", *_YES} & {*row} for row in flags]
    elif used:
        labels, source = _labels(path, used[0], classes), f"column {used[0].heading!r}"
        if blank := sorted(
            {c for c, own in zip(used[0].cells, labels, strict=True) if c and not own}
        ):
            notes.append(f"In {path}, the label {blank[0]!r} counts as no label.")
    else:
        labels, source = [()] * len(files), ""
    others = [column for column in columns if column not in used]
    cells = _records(others, len(files)), _records(used, len(files))
    return LabelTable(
        path,
        list(map(Listed, files, labels, splits, *cells, negatives)),
        source,
        is_guess=not (declared or named_marks or says_labels),
        is_declared=bool(declared) or (used is marks and bool(marks)),
        is_called_label=says_labels or bool(declared and declared.key in PHOTO["class"]),
        has_boxes=has_boxes,
        notes=notes,
    )


def read_list(path: Path, roots: Roots = None, max_rows: int | None = None) -> LabelTable:
    """Read only a table's files and splits. One of over `max_rows` is refused unparsed."""
    files, columns, _ = _read_columns(Table(path, roots, max_rows=max_rows))
    rows = zip(files, _splits(path, columns, len(files))[0], strict=True)
    return LabelTable(path, [Listed(file, (), split, {}, {}, False) for file, split in rows])


def read_groups(path: Path, roots: Roots = None) -> list[Listed]:
    """Read a table in which every column but the file's is metadata."""
    files, columns, _ = _read_columns(Table(path, roots))
    if not any(records := _records(columns, len(files))):
        raise InvalidOption(f"{path} needs a column of files, and at least one other column.")
    splits = _splits(path, columns, len(files))[0]
    rows = zip(files, splits, records, strict=True)
    return [Listed(file, (), split, cells, {}, False) for file, split, cells in rows]


def _read_columns(table: Table) -> tuple[list[str], list[_Column], bool]:
    """Return the file of each row, the other columns, and whether the table has a header."""
    wanted = {"file": _FILE, "class": _ANY_LABEL}
    found = table.under(lambda cells: len(columns_of(cells, wanted)) == 2) or table.under(
        _is_header
    )
    header, lines = found or _without_header(table)
    if not (lines := without_total(lines)):
        if found or not table.text.strip():  # as a failed export leaves it
            raise InvalidOption(f"{table.path} lists no photo; fill it in or delete it.")
        return [], [], False
    known = columns_of(header, wanted).get("file")
    ordered = [known or 0, *range(len(header))]
    at = next((at for at in ordered if re.fullmatch(_PHOTO_NAME, lines[0][1][at])), known)
    at = int(not header[0]) if at is None else at
    for number, cells in lines:
        if not cells[at]:
            raise InvalidOption(
                f"{table.path}, line {number} has no file; fill it in or delete the row."
            )
    columns = _columns(header, lines)
    return list(map(without_secrets, columns.pop(at).cells)), columns, found is not None


def _columns(header: list[str], lines: list[Line]) -> list[_Column]:
    return [
        _Column(tidy(heading), heading_key(heading), [cells[place] for _, cells in lines])
        for place, heading in enumerate(header)
    ]


def _is_header(cells: list[str]) -> bool:
    """A header has two columns or more, since a title may be one word such as "Images"."""
    keys = [heading_key(cell) for cell in cells if cell]
    is_data = any(re.fullmatch(_PHOTO_NAME, cell) for cell in cells)
    has_file = any(key in _FILE or re.fullmatch("[a-z]*(uid|imageid)", key) for key in keys)
    return len(keys) > 1 and has_file and not is_data


def _without_header(table: Table) -> tuple[list[str], list[Line]]:
    """Read lines such as `cat/1.jpg`, `1.jpg,cat` or `1.jpg 0` below any titles, or bare ids."""
    shape = rf'(?:[0-9]+[,;\t])?"?({_PHOTO_NAME})"?(?:[\s,;|]+"?(.*?)"?)?[\s,;]*'
    rows: list[Line] = []
    for number, raw in enumerate(table.text.splitlines(), start=1):
        if (line := raw.strip()).startswith("#") and not re.fullmatch(r"\S+", line):
            continue
        if match := re.fullmatch(shape, line):
            rows.append((number, [match[1], match[2] or ""]))
        elif rows and line.strip(",;"):
            rows.append((number, [line, ""]))
    if not rows:
        rows = [(at, [cells[0], ""]) for at, cells in table.lines() if len(cells) == 1 and cells[0]]
    is_header = bool(rows) and heading_key(rows[0][1][0]) in _FILE
    return ["file", "second"], rows[is_header:]


def _records(columns: list[_Column], count: int) -> list[dict[str, str]]:
    """Return each row's cells by heading, without empty cells and pandas' index column."""
    kept = [column for column in columns if column.key != "unnamed0" and column.heading]
    return [{c.heading: c.cells[at] for c in kept if c.cells[at]} for at in range(count)]


def _splits(
    path: Path, columns: list[_Column], count: int
) -> tuple[list[Split | None], list[_Column], list[str]]:
    """Return each row's split, the columns that remain, and notes."""
    by_name = split_of(path.stem)
    for column in sorted(columns, key=lambda column: column.key not in _SPLIT):
        rest = [other for other in columns if other is not column]
        if flags := _SPLIT_FLAGS.get(column.key):
            return [flags[_flag(cell) not in _YES] for cell in column.cells], rest, []
        if column.key not in (*_SPLIT, *_MAYBE_SPLIT):
            continue
        by_cell = {cell: split_of_cell(cell) for cell in {*column.cells}}
        if any(by_cell.values()) or (column.key in _SPLIT and len(by_cell) > 1):
            splits: list[Split | None] = [by_cell[cell] or "other" for cell in column.cells]
            if not (unknown := sorted(cell for cell, split in by_cell.items() if not split)):
                return splits, rest, []
            note = (
                f"The column {column.heading!r} of {path} holds {str(unknown[:5])[1:-1]}. Only "
                "photos whose split is called `train` are trained on."
            )
            return splits, columns, [note]
    return [by_name] * count, columns, []


def _declared(path: Path, columns: list[_Column], classes: ClassList | None) -> _Column | None:
    """Return the column whose heading says that it holds labels. Two that disagree are an error."""
    candidates = [column for column in columns if column.key in _ANY_LABEL and any(column.cells)]
    groups = ([column for column in candidates if column.key in group] for group in _LABEL)
    if not (best := next(filter(None, groups), None)):
        return None

    def knows(column: _Column) -> bool:
        return not classes or any(classes.find(as_label(c, classes)) for c in {*column.cells})

    def is_numeric(column: _Column) -> bool:
        return all(as_label(cell).isdigit() for cell in {*column.cells} if cell)

    def agree(one: _Column, other: _Column) -> bool:
        pairs = {*zip(one.cells, other.cells, strict=True)}
        return len(pairs) == len({*one.cells}) == len({*other.cells})

    first, *rivals = list(filter(knows, best)) or best
    if rival := next((other for other in rivals if not agree(first, other)), None):
        raise InvalidOption(
            f"The labels in {path} could be its column {first.heading!r} or its column "
            f"{rival.heading!r}. Call the right one `label`, and no other."
        )
    # A column of names says more than a column of numbers for the same classes.
    twins = (c for c in candidates if is_numeric(first) and not is_numeric(c) and agree(first, c))
    return next(filter(knows, twins), first)


def _undeclared(
    path: Path, columns: list[_Column], classes: ClassList | None, says_labels: bool
) -> list[_Column]:
    """Return the one column that can hold the labels although its heading is unknown, if any."""
    naming = [
        column
        for column in columns
        if classes and all(_names_class(cell, classes) for cell in {*column.cells} if cell)
    ]
    if len(naming) == 1:
        return naming
    if len(columns) != 1 or "metadata" in fold(path.stem):
        return []
    repeats = len({*columns[0].cells}) <= len(columns[0].cells) / 2  # unlike a measurement
    return columns if repeats or says_labels else []


def _names_class(text: str, classes: ClassList) -> bool:
    return not text.isdigit() and classes.find(text) is not None


def _flag(cell: str) -> str:
    return "-1" if re.fullmatch(r"-1([.,]0+)?", cell) else as_label(cell).lower()


def _marked(columns: list[_Column], classes: ClassList | None) -> list[tuple[str, ...]]:
    """Return, for each row, the headings of the columns that hold a 1."""
    names = ["" if is_unlabelled(c.heading) else as_label(c.heading, classes) for c in columns]
    rows = zip(*(map(_flag, column.cells) for column in columns), strict=True)
    if classes and len(classes) == 2 and len(names) == 1 and (own := classes.find(names[0])):
        # One column that is named after one of two classes: its 0 is the other class.
        other = classes[1 - own.class_id].label
        return [(names[0],) if c in _YES else (other,) if c in _NO else () for (c,) in rows]
    return [
        tuple(name for name, cell in zip(names, row, strict=True) if name and cell in _YES)
        for row in rows
    ]


def _labels(path: Path, column: _Column, classes: ClassList | None) -> list[tuple[str, ...]]:
    """Return the labels in each cell."""
    if broken := next((cell for cell in column.cells if re.search(r"\n.*[,;\t]", cell)), None):
        raise InvalidOption(
            f"The label {broken[:60]!r} in {path} runs over several rows; close its quote."
        )
    tidied = {cell: as_label(cell, classes) for cell in {*column.cells}}
    separators = _separators({*tidied.values()} - {""}, column.key, classes)
    parts = {cell: _parts(label, separators, classes) for cell, label in tidied.items()}
    return [parts[cell] for cell in column.cells]


def _separators(cells: Collection[str], heading: str, classes: ClassList | None) -> str:
    """A space or a comma separates labels only if the parts are labels, unlike `tiger shark`."""
    for separator in ",", " ":
        several = [_split(c, separator, classes) for c in cells if separator in c and c[0] != "["]
        alone = (
            all(p in cells or p.isdigit() or (classes and classes.find(p)) for p in parts)
            for parts in several
        )
        if several and (heading == "tags" or sum(alone) > len(several) / 2):
            return f"{separator};|"
    return ";|"


def _parts(cell: str, separators: str, classes: ClassList | None) -> tuple[str, ...]:
    if classes and classes.find(cell):
        return (cell,)
    if cell.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _distinct(map(str, ast.literal_eval(cell)), classes)
    return _split(cell, separators, classes)


def _split(cell: str, separators: str, classes: ClassList | None) -> tuple[str, ...]:
    return _distinct(re.split(f"[{separators}]", cell), classes)


def _distinct(parts: Iterable[str], classes: ClassList | None) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, (as_label(part, classes) for part in parts))))
