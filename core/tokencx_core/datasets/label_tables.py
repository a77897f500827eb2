"""Photos and their labels, as Hugging Face, Kaggle, Roboflow or `find` list them."""

import ast
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.classes import ClassList
from tokencx_core.datasets.splits import Split, split_of
from tokencx_core.datasets.tables import (
    PHOTO,
    Table,
    as_label,
    columns_of,
    heading_key,
    is_unlabelled,
)
from tokencx_core.errors import InvalidOption
from tokencx_core.images.files import PHOTO_SUFFIXES
from tokencx_core.roots import Roots

_HEADINGS = {
    "file": (*PHOTO["file"], "imageindex", "idcode", "fname", "id", "name"),
    "class": (
        *PHOTO["class"],
        *("category", "categories", "categoryid", "target", "tags", "choice", "findinglabels"),
        *("diagnosis", "dx", "species", "breed"),
    ),
    "split": ("split", "set", "subset", "dataset", "usage", "partition", "phase"),
    "is_valid": ("isvalid",),
    "box": ("x0", "xmin", "x1", "xtl", "bbox"),
}
_NEVER_LABELS = {"", "index", "unnamed0", "fold", "kfold", "width", "height", "text", "caption"}
_PHOTO_NAME = rf"(?i:.+?(?:{'|'.join(map(re.escape, sorted(PHOTO_SUFFIXES)))}))"
_MARKS = "columns of 0 and 1"
_YES, _NO = {"1", "true"}, {"0", "false", "-1", ""}


@dataclass(frozen=True, slots=True)
class Listed:
    file: str
    labels: tuple[str, ...]
    split: Split | None
    metadata: dict[str, str]


@dataclass(frozen=True)
class LabelTable:
    path: Path
    rows: list[Listed]
    source: str  # of the labels, in words; empty if there are none
    is_guess: bool = False  # no heading says that they are labels
    has_boxes: bool = False


def read_label_table(path: Path, classes: ClassList | None, roots: Roots = None) -> LabelTable:
    """`classes` tell a label with a space or a comma in it from several labels."""
    table = Table(path, roots)
    found = table.under(lambda header: {"file", "class"} <= {*columns_of(header, _HEADINGS)})
    header, lines = found or table.under(_is_header) or _without_header(table)
    if not lines:
        raise InvalidOption(f"{path} lists no photo.")
    columns = [[cells[at] for _, cells in lines] for at in range(len(header))]
    known = columns_of(header, _HEADINGS)
    ordered = [known.get("file", 0), *range(len(header))]
    files = next((at for at in ordered if re.fullmatch(_PHOTO_NAME, columns[at][0])), None)
    files = known.get("file", int(not header[0])) if files is None else files
    for (number, _), file in zip(lines, columns[files], strict=True):
        if not file:
            raise InvalidOption(f"{path}, line {number} has no file; fill it in or delete the row.")

    splits: list[Split | None] = [split_of(path.stem)] * len(lines)
    if "split" in known:
        by_cell = {cell: split_of(cell) for cell in {*columns[known["split"]]}}
        splits = [by_cell[cell] or splits[0] for cell in columns[known["split"]]]
    elif "is_valid" in known:  # as fastai writes it
        splits = ["valid" if c.lower() in _YES else "train" for c in columns[known["is_valid"]]]
    others = {
        header[at]: list(map(as_label, column))
        for at, column in enumerate(columns)
        if at not in (files, known.get("split"), known.get("is_valid"))
    }
    # Roboflow's file has a column for each class, whatever those are called.
    if path.name == "_classes.csv" and (marked := _marked(others, least=1)):
        labels, source, is_guess = marked, _MARKS, False
    else:
        named = header[known["class"]] if "class" in known else None
        labels, source, is_guess = _labels(others, named if named in others else None, classes)
    kept = [at for at, h in enumerate(header) if h in others and h and at != known.get("class")]
    metadata = ({header[at]: cells[at] for at in kept if cells[at]} for _, cells in lines)
    rows = map(Listed, columns[files], labels or [()] * len(lines), splits, metadata)
    return LabelTable(path, list(rows), source, is_guess, "box" in known)


def _is_header(cells: list[str]) -> bool:
    """Of two columns or more, since a title may be one word such as "Images"."""
    keys = [heading_key(cell) for cell in cells if cell]
    is_data = any(re.fullmatch(_PHOTO_NAME, cell) for cell in cells)
    return (
        len(keys) > 1
        and not is_data
        and any(
            key in _HEADINGS["file"] or re.fullmatch("[a-z]*(uid|imageid)", key) for key in keys
        )
    )


def _without_header(table: Table) -> tuple[list[str], list[tuple[int, list[str]]]]:
    """`cat/1.jpg`, `1.jpg,cat` or `1.jpg 0`, below any titles; or just ids."""
    shape = rf'(?:[0-9]+[,;\t])?"?({_PHOTO_NAME})"?(?:[\s,;|]+"?(.*?)"?)?[\s,;]*'
    rows: list[tuple[int, list[str]]] = []
    for number, raw in enumerate(table.text.splitlines(), start=1):
        if (line := raw.strip()).startswith("#") and not re.fullmatch(r"\S+", line):
            continue
        if match := re.fullmatch(shape, line):
            rows.append((number, [match[1], match[2] or ""]))
        elif rows and line.strip(",;"):
            rows.append((number, [line, ""]))
    if not rows:
        plain = next(table.readings())
        rows = [(at, [cells[0], ""]) for at, cells in plain if len(cells) == 1 and cells[0]]
    is_header = bool(rows) and heading_key(rows[0][1][0]) in _HEADINGS["file"]
    return ["file", "second"], rows[is_header:]


def _labels(
    columns: dict[str, list[str]], named: str | None, classes: ClassList | None
) -> tuple[list[tuple[str, ...]], str, bool]:
    """Each row's labels, where they stand, and whether that is a guess."""
    is_guess = named is None
    if named is None:
        columns = {
            h: c for h, c in columns.items() if heading_key(h) not in _NEVER_LABELS and any(c)
        }
        if marked := _marked(columns, least=2):
            return marked, _MARKS, False
        if len(columns) != 1:
            return [], "", False
        (named,) = columns
    distinct = {*columns[named]} - {""}
    separator = _separator(distinct, heading_key(named), classes)
    parts = {cell: _parts(cell, separator, classes) for cell in distinct}
    labels = [parts.get(cell, ()) for cell in columns[named]]
    return labels, f"column {named!r}" if distinct else "", is_guess


def _marked(columns: dict[str, list[str]], least: int) -> list[tuple[str, ...]]:
    """For each row, the headings of the columns that hold a 1, if so many hold only 0 and 1."""
    flags = {h: c for h, c in columns.items() if h and {cell.lower() for cell in c} <= _YES | _NO}
    names = ["" if is_unlabelled(heading) else as_label(heading) for heading in flags]
    return [
        tuple(name for name, cell in zip(names, row, strict=True) if name and cell.lower() in _YES)
        for row in zip(*flags.values(), strict=True)
        if len(flags) >= least
    ]


def _separator(cells: Collection[str], heading: str, classes: ClassList | None) -> str:
    """A space or a comma parts labels only if the parts are labels: `golden retriever` is one."""
    for separator in ",", " ":
        several = [_split(c, separator) for c in cells if separator in c and c[0] != "["]
        alone = (
            all(p in cells or p.isdigit() or (classes and classes.find(p)) for p in parts)
            for parts in several
        )
        if several and (heading == "tags" or sum(alone) > len(several) / 2):
            return f"{separator};|"
    return ";|"


def _parts(cell: str, separator: str, classes: ClassList | None) -> tuple[str, ...]:
    if classes and classes.find(cell):
        return (cell,)
    if cell.startswith("["):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _distinct([str(part) for part in ast.literal_eval(cell)])
    return _split(cell, separator)


def _split(cell: str, separator: str) -> tuple[str, ...]:
    return _distinct(re.split(f"[{separator}]", cell))


def _distinct(parts: Sequence[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(as_label, parts))))
