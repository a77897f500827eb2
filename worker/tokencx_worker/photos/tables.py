"""Tables as spreadsheets save them: any usual encoding and delimiter, and titles on top."""

import codecs
import csv
import io
import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from tokencx_core.errors import InvalidOption

# For each column, the headings that stand for it, the likeliest first.
Headings = Mapping[str, tuple[str, ...]]
PHOTO: Headings = {
    "file": ("file", "filename", "relpath", "path", "filepath", "image", "imagepath", "imageid"),
    "class": ("synset", "wnid", "imagenetindex", "class", "classname", "label", "classidx"),
}
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}
_ROWS_ABOVE_HEADER = 50


@dataclass(frozen=True)
class Row:
    place: str  # "boxes.csv, line 3"
    cells: Mapping[str, str]

    def text(self, column: str) -> str:
        if not self.cells.get(column):
            raise InvalidOption(f"{self.place} has no {column}; fill it in or delete the row.")
        return self.cells[column]

    def number(self, column: str) -> float:
        text = unicodedata.normalize("NFKC", self.text(column))
        text = re.sub(r"(?<=[0-9]) (?=[0-9]{3}\b)", "", text)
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


def read_rows(
    path: Path, headings: Headings, enough: Callable[[Collection[str]], bool], wanted: str
) -> list[Row]:
    """The rows under the first line whose known columns are `enough`; `wanted` names those."""
    for lines in _readings(path):
        for _, (_, header) in zip(range(_ROWS_ABOVE_HEADER), lines, strict=False):
            if enough(columns := _columns(header, headings)):
                return list(_rows(path, lines, header, columns))
    raise InvalidOption(f"{path} has no header row with {wanted}; save it as CSV with one.")


def read_text(path: Path) -> str:
    data = path.read_bytes()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidOption(f"{path} is a workbook or an archive; save it as CSV.")
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), None)
    if encoding is None and b"\0" in data[:2]:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    try:
        text = data.decode(encoding or "utf-8-sig")
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")
    return text.lstrip("\ufeff").rstrip("\x1a")


def _readings(path: Path) -> Iterator[Iterator[tuple[int, list[str]]]]:
    """The file's numbered lines of cells, once for each way to split them."""
    if path.suffix.lower() == ".parquet":
        try:
            table = pq.read_table(path)
        except pa.ArrowException as error:
            raise InvalidOption(f"{path} is not a Parquet file: {error}") from None
        body = [["" if v is None else str(v) for v in row.values()] for row in table.to_pylist()]
        yield enumerate([table.column_names, *body])
        return
    text = read_text(path)
    for delimiter in ",;\t|":
        yield _lines(path, text, delimiter)


def _lines(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    reader = csv.reader(io.StringIO(text, newline=None), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in reader:
            yield reader.line_num, [_clean(cell) for cell in cells]
    except csv.Error as error:
        raise InvalidOption(f"{path}, line {reader.line_num} is not CSV: {error}.") from None


def _clean(cell: str) -> str:
    return unicodedata.normalize("NFC", cell).replace("\u200b", "").replace("\ufeff", "").strip()


def _columns(header: list[str], headings: Headings) -> dict[str, int]:
    names = [re.sub(r"[\W_]", "", cell).casefold() for cell in header]
    found = {column: [n for n in known if n in names] for column, known in headings.items()}
    return {column: names.index(known[0]) for column, known in found.items() if known}


def _rows(
    path: Path, lines: Iterator[tuple[int, list[str]]], header: list[str], columns: dict[str, int]
) -> Iterator[Row]:
    for line, cells in lines:
        if not any(cells) or cells == header:
            continue
        if any(cells[len(header) :]):
            raise InvalidOption(
                f"{path}, line {line} has more cells than the header; quote the cell with a comma."
            )
        cells += [""] * len(header)
        yield Row(f"{path}, line {line}", {column: cells[at] for column, at in columns.items()})
