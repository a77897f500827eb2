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

from tokencx_core.classes import ClassList
from tokencx_core.errors import InvalidOption, NotFound, TooLarge
from tokencx_core.images.files import PHOTO_SUFFIXES, opened
from tokencx_core.roots import Roots
from tokencx_core.storage.buckets import as_path
from tokencx_core.text import fold, tidy, to_text

# For each column, the headings that stand for it, the likeliest first.
Headings = Mapping[str, tuple[str, ...]]
PHOTO: Headings = {
    "file": (
        *("file", "filename", "relpath", "path", "filepath", "image", "imagepath", "imageid"),
        *("imagename", "imagefile", "filenames", "filepaths", "img", "imgpath", "imgname", "photo"),
    ),
    "class": (
        *("synset", "wnid", "imagenetindex", "label", "class", "classname", "classidx"),
        *("labelname", "labels", "classes", "classid", "labelid"),
    ),
}
_MISSING = ("nan", "NaN", "NA", "N/A", "#N/A", "null", "NULL")
_TOTAL = re.compile(r"(grand |sub)?totals?|sum|summe|gesamt|итого|合計|合计")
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
        if re.fullmatch(r"[1-9][0-9]{0,2}(,[0-9]{3})+\.[0-9]+", text):
            text = text.replace(",", "")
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
    """A file's rows of cells. The delimiter is the one under which a header is found.

    Args:
        path: A CSV, TSV, JSON Lines or Parquet file.
        roots: The folders that may be read.
        text: The file's content, if the caller has read it.
        max_rows: A longer table is refused before it is parsed.
    """

    def __init__(
        self, path: Path, roots: Roots = None, *, text: str = "", max_rows: int | None = None
    ) -> None:
        self.path, self.text = path, text
        self._records: list[Line] | None = None
        if path.suffix.lower() == ".parquet":
            self._records = as_lines(_parquet(read_bytes(path, roots), path, max_rows))
            return
        self.text = text or read_text(path, roots)
        if max_rows is not None:
            filled = re.finditer(r"[^\s,;|][^\r\n]*", self.text)
            if next(islice(filled, max_rows + _ROWS_ABOVE_HEADER, None), None):
                raise _too_long(path, max_rows)
        if path.suffix.lower() in (".jsonl", ".ndjson"):
            self._records = as_lines(_json_lines(self.text, path))

    def under(self, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[Line]] | None:
        """Return the first line that is a header, and the rows below it, padded to its length."""
        for delimiter in ",;\t|":
            for number, header in islice(self.lines(delimiter), _ROWS_ABOVE_HEADER):
                if is_header(header):
                    return header, list(self._rows(delimiter, number, header))
        return None

    def lines(self, delimiter: str = ",", check_after: float = math.inf) -> Iterator[Line]:
        """Yield every line's cells. Below the line `check_after`, an open quote is an error."""
        if self._records is not None:
            yield from self._records
            return
        raw: list[str] = []  # the lines of the record that is being read

        def remembered() -> Iterator[str]:
            for line in io.StringIO(self.text, newline=None):
                raw.append(line)
                yield line

        reader = csv.reader(remembered(), delimiter=delimiter, skipinitialspace=True)
        try:
            for cells in reader:
                if len(raw) > 1 and reader.line_num > check_after:
                    next(csv.reader(raw, delimiter=delimiter, skipinitialspace=True, strict=True))
                raw.clear()
                yield reader.line_num, list(map(_cell, cells))
        except csv.Error as error:
            raise InvalidOption(
                f"{self.path}, line {reader.line_num - len(raw) + 1} is not CSV ({error}); "
                "look for a quote that is not closed."
            ) from None

    def _rows(self, delimiter: str, start: int, header: list[str]) -> Iterator[Line]:
        for number, cells in self.lines(delimiter, start):
            if number <= start or not any(cells) or cells == header:
                continue
            if any(cells[len(header) :]):
                raise InvalidOption(
                    f"{self.path}, line {number} has more cells than the header; "
                    "quote the cell with a comma."
                )
            yield number, (cells + [""] * len(header))[: len(header)]


def _cell(text: str) -> str:
    """Strip a cell, and the apostrophe that keeps spreadsheets from running it as a formula."""
    cell = text.strip().strip("\u200b\ufeff")
    return cell[1:] if cell.startswith(("'=", "'+", "'-", "'@")) else cell


def _too_long(path: Path, max_rows: int) -> TooLarge:
    return TooLarge(f"{path.name} has over {max_rows:,} rows, which is the limit; split it.")


def without_total(lines: list[Line]) -> list[Line]:
    """Drop a last row such as "Total", which a spreadsheet adds below the photos."""
    cells = [cell.casefold() for _, last in lines[-1:] for cell in last if cell]
    names_photo = any(cell.endswith(tuple(PHOTO_SUFFIXES)) for cell in cells)
    is_total = cells and _TOTAL.fullmatch(cells[0].rstrip(":")) and not names_photo
    return lines[:-1] if is_total else lines


def read_rows(
    path: Path,
    headings: Headings,
    enough: Callable[[Collection[str]], bool],
    wanted: str,
    roots: Roots = None,
) -> list[Row]:
    """Return the rows below the first line whose known columns are `enough`.

    `wanted` names those columns, for the error where no line has them.
    """
    table = Table(path, roots)
    if not (found := table.under(lambda header: enough(columns_of(header, headings)))):
        raise InvalidOption(f"{path} has no header row with {wanted}; save it as CSV with one.")
    columns, lines = columns_of(found[0], headings), without_total(found[1])
    rows = {n: {name: tidy(cells[at]) for name, at in columns.items()} for n, cells in lines}
    measures = (cell for row in rows.values() for name, cell in row.items() if name not in PHOTO)
    has_commas = any(re.fullmatch(r"[0-9.]+,([0-9]{1,2}|[0-9]{4,})", cell) for cell in measures)
    return [Row(f"{path}, line {number}", cells, has_commas) for number, cells in rows.items()]


def columns_of(header: Sequence[str], headings: Headings) -> dict[str, int]:
    names = list(map(heading_key, header))
    found = {column: [n for n in known if n in names] for column, known in headings.items()}
    return {column: names.index(known[0]) for column, known in found.items() if known}


def heading_key(cell: str) -> str:
    return re.sub(r"\W", "", fold(cell))


def plain_number(text: str) -> str:
    """Return `2` for pandas' `2.0` and Excel's `2.00E+00`, and any other text as it is."""
    is_respelled = re.fullmatch(r"\d+([.,]0+|(\.\d+)?[eE][+]\d\d?)?", text)
    if is_respelled and not re.fullmatch("[0-9]+", text):
        return f"{float(text.replace(',', '.')):.15g}"
    return text


def as_label(cell: str, classes: ClassList | None = None) -> str:
    """Return the label in a cell, or "" for a missing value. A model's own label stays as it is."""
    label = tidy(cell)
    if classes and classes.has_label(label):
        return label
    return "" if label in _MISSING else plain_number(label)


def is_unlabelled(name: str) -> bool:
    """Roboflow gives such photos a folder or a column, as if they were a class."""
    return fold(name) in ("unlabeled", "unlabelled")


def read_text(path: Path, roots: Roots = None) -> str:
    """Read a user's text file, whatever its encoding."""
    data = read_bytes(path, roots)
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidOption(f"{path} is a workbook or an archive; save it as CSV.")
    text = to_text(data, path).lstrip("\ufeff").rstrip("\x1a")
    if text.startswith("```"):  # it was pasted from Markdown
        return text.partition("\n")[2].rstrip().removesuffix("```")
    return text


def read_bytes(path: Path, roots: Roots) -> bytes:
    """Read a file. With `roots`, it must be a regular file under them, of a limited size."""
    try:
        with opened(as_path(path), roots) as file:
            data = file.read(-1 if roots is None else _MOST_BYTES_ON_A_SERVER + 1)
    except NotFound as error:
        raise InvalidOption(error.detail) from None
    if roots is not None and len(data) > _MOST_BYTES_ON_A_SERVER:
        raise InvalidOption(f"{path} is over {_MOST_BYTES_ON_A_SERVER:,} bytes; split it.")
    return data


def _parquet(data: bytes, path: Path, max_rows: int | None) -> list[dict[str, Any]]:
    try:
        import pyarrow as pa  # large, and a slim install lacks it
        import pyarrow.parquet as pq
    except ImportError:
        raise InvalidOption(f"{path} needs `pip install pyarrow`; or save it as CSV.") from None
    try:
        file = pq.ParquetFile(pa.BufferReader(data))
        if max_rows is not None and file.metadata.num_rows > max_rows:
            raise _too_long(path, max_rows)
        return list(file.read().to_pylist())
    except (pa.ArrowException, OSError) as error:
        raise InvalidOption(f"{path} is not a Parquet file: {error}") from None


def _json_lines(text: str, path: Path) -> list[dict[str, Any]]:
    records = []
    for number, line in enumerate(io.StringIO(text, newline=None), start=1):
        try:
            records.append({**json.loads(line.strip().lstrip("\ufeff") or "{}")})
        except (ValueError, TypeError, RecursionError):
            raise InvalidOption(
                f"{path}, line {number} is not a JSON object; correct it."
            ) from None
    return records


def as_lines(records: list[dict[str, Any]]) -> list[Line]:
    """Each value as pandas would write it into a CSV."""
    header = list(dict.fromkeys(key for record in records for key in record))
    rows = ([record.get(key) for key in header] for record in records)
    return list(enumerate([header, *([str(v).strip() * (v is not None) for v in r] for r in rows)]))
