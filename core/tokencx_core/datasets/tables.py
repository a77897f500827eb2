"""Tables as people save them: CSV with any delimiter and titles on top, JSON lines, Parquet."""

import csv
import io
import json
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from tokencx_core.errors import InvalidOption, NotFound
from tokencx_core.images.files import opened
from tokencx_core.roots import Roots
from tokencx_core.text import fold, tidy, to_text

# For each column, the headings that stand for it, the likeliest first.
Headings = Mapping[str, tuple[str, ...]]
PHOTO: Headings = {
    "file": (
        *("file", "filename", "relpath", "path", "filepath", "image", "imagepath", "imageid"),
        *("imagename", "imagefile", "filenames", "filepaths", "img", "imgpath", "imgname", "photo"),
    ),
    "class": (
        *("synset", "wnid", "imagenetindex", "class", "classname", "label", "classidx"),
        *("labelname", "labels", "classes", "classid", "labelid"),
    ),
}
_ROWS_ABOVE_HEADER = 50
_MOST_BYTES_ON_A_SERVER = 256 * 2**20

Line = tuple[int, list[str]]  # its number and its cells


@dataclass(frozen=True)
class Row:
    place: str  # "boxes.csv, line 3"
    cells: Mapping[str, str]
    has_decimal_commas: bool = False  # somewhere in its table, so `1.200` is over a thousand

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise InvalidOption(f"{self.place} has no {column}; fill it in or delete the row.")
        return self.cells[column]

    def number(self, column: str) -> float:
        text = unicodedata.normalize("NFKC", self.text(column))
        text = re.sub(r"(?<=[0-9]) (?=[0-9]{3}\b)", "", text)
        if self.has_decimal_commas and re.fullmatch(r"[1-9][0-9]?\.[0-9]{3}(,[0-9]+)?", text):
            text = text.replace(".", "")
        if re.fullmatch(r"[1-9][0-9]?,[0-9]{3}", text):
            raise InvalidOption(
                f"{self.place}: the comma in {column} {text!r} could mark thousands or decimals; "
                "save the numbers without separators, or with a decimal point."
            )
        try:
            value = float(text.replace(",", ".").replace("\N{MINUS SIGN}", "-"))
        except ValueError:
            value = math.nan
        if not math.isfinite(value):
            raise InvalidOption(f"{self.place}: {column} is {text[:40]!r}, which is not a number.")
        return value


class Table:
    """A file's lines of cells. Which delimiter it has shows only once a header is sought."""

    def __init__(self, path: Path, roots: Roots = None, *, text: str = "") -> None:
        self.path, self.text = path, text
        self._records: list[Line] | None = None
        if path.suffix.lower() == ".parquet":
            self._records = _as_lines(_parquet(_read_bytes(path, roots), path))
            return
        self.text = text or read_text(path, roots)
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            self._records = _as_lines(_json_lines(self.text, path))

    def readings(self) -> Iterator[Iterator[Line]]:
        """The lines, once for each way to split them."""
        if self._records is not None:
            yield iter(self._records)
        else:
            yield from map(self._lines, ",;\t|")

    def under(self, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[Line]] | None:
        """The first line that is a header, and the rows below it, each as long as the header."""
        for lines in self.readings():
            for _, header in islice(lines, _ROWS_ABOVE_HEADER):
                if is_header(header):
                    return header, list(self._rows(lines, header))
        return None

    def _lines(self, delimiter: str) -> Iterator[Line]:
        file = io.StringIO(self.text, newline=None)
        reader = csv.reader(file, delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                yield reader.line_num, [cell.strip().strip("\u200b\ufeff") for cell in cells]
        except csv.Error as error:
            raise InvalidOption(
                f"{self.path}, line {reader.line_num} is not CSV: {error}."
            ) from None

    def _rows(self, lines: Iterator[Line], header: list[str]) -> Iterator[Line]:
        for number, cells in lines:
            if any(cells[len(header) :]):
                raise InvalidOption(
                    f"{self.path}, line {number} has more cells than the header; "
                    "quote the cell with a comma."
                )
            if any(cells) and cells != header:
                yield number, (cells + [""] * len(header))[: len(header)]


def read_rows(
    path: Path, headings: Headings, enough: Callable[[Collection[str]], bool], wanted: str
) -> list[Row]:
    """The rows under the first line whose known columns are `enough`; `wanted` names those."""
    if not (found := Table(path).under(lambda header: enough(columns_of(header, headings)))):
        raise InvalidOption(f"{path} has no header row with {wanted}; save it as CSV with one.")
    columns = columns_of(found[0], headings)
    rows = {n: {name: tidy(cells[at]) for name, at in columns.items()} for n, cells in found[1]}
    measures = (cell for row in rows.values() for name, cell in row.items() if name not in PHOTO)
    has_commas = any(re.fullmatch(r"[0-9.]+,([0-9]{1,2}|[0-9]{4,})", cell) for cell in measures)
    return [Row(f"{path}, line {number}", cells, has_commas) for number, cells in rows.items()]


def columns_of(header: Sequence[str], headings: Headings) -> dict[str, int]:
    names = list(map(heading_key, header))
    found = {column: [n for n in known if n in names] for column, known in headings.items()}
    return {column: names.index(known[0]) for column, known in found.items() if known}


def heading_key(cell: str) -> str:
    return re.sub(r"\W", "", fold(cell))


def as_label(cell: str) -> str:
    """pandas writes numbers with a gap among them as `2.0` and `nan`; Excel, `2.00E+00`."""
    label = tidy(cell)
    if re.fullmatch(r"\d+([.,]0+|(\.\d+)?[eE][+]\d\d?)?", label) and not re.fullmatch(
        "[0-9]+", label
    ):
        label = f"{float(label.replace(',', '.')):.15g}"
    return "" if label in ("nan", "NaN", "NA", "N/A", "#N/A", "null", "NULL") else label


def is_unlabelled(name: str) -> bool:
    """Roboflow gives such photos a folder or a column, as if they were a class."""
    return fold(name) in ("unlabeled", "unlabelled")


def read_text(path: Path, roots: Roots = None) -> str:
    """A text file that a user names."""
    data = _read_bytes(path, roots)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidOption(f"{path} is a workbook or an archive; save it as CSV.")
    return to_text(data, path).lstrip("\ufeff").rstrip("\x1a")


def _read_bytes(path: Path, roots: Roots) -> bytes:
    try:
        with opened(path, roots) as file:
            data = file.read(-1 if roots is None else _MOST_BYTES_ON_A_SERVER + 1)
    except NotFound as error:
        raise InvalidOption(error.detail) from None
    if roots is not None and len(data) > _MOST_BYTES_ON_A_SERVER:
        raise InvalidOption(f"{path} is over {_MOST_BYTES_ON_A_SERVER:,} bytes; split it.")
    return data


def _parquet(data: bytes, path: Path) -> list[dict[str, Any]]:
    try:
        import pyarrow as pa  # large, and a slim install lacks it
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidOption(f"{path} needs `pip install pyarrow`; or save it as CSV.") from None
    try:
        return list(pq.ParquetFile(pa.BufferReader(data)).read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise InvalidOption(f"{path} is not a Parquet file: {error}") from None


def _json_lines(text: str, path: Path) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            records.append({**json.loads(line.strip().lstrip("\ufeff") or "{}")})
        except (ValueError, TypeError, RecursionError):
            raise InvalidOption(f"{path}, line {number} is not a JSON object; mend it.") from None
    return records


def _as_lines(records: list[dict[str, Any]]) -> list[Line]:
    """Each value as pandas would write it into a CSV."""
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([record.get(key) for key in header] for record in records)
    return list(enumerate([header, *([str(v).strip() * (v is not None) for v in r] for r in rows)]))
