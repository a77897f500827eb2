"""A file that names a model's classes, in the order of its outputs."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from tokencx_core.datasets.tables import PHOTO, Table, as_label, columns_of, heading_key, read_text
from tokencx_core.errors import InvalidOption
from tokencx_core.text import tidy

_HEADINGS = {
    "index": ("index", "idx", "classidx", "classindex", "classid", "labelid", "id", ""),
    "label": ("label", "labelname", "classname", "name", "class", "category", *PHOTO["class"]),
}
_KEYS = ("id2label", "names", "label2id", "class_to_idx", "classes", "labels", "label_names")
_NUMBER, _DELIMITER = r'"?(?P<index>[0-9]{1,9})(?:\.0)?"?', r"\s*[,;:|=\t]\s*"
_NUMBERED = (f"{_NUMBER}{_DELIMITER}(?P<label>\\S.*)", f"(?P<label>.*?\\S){_DELIMITER}{_NUMBER}")
_SPACED = (f"{_NUMBER}[.)]?\\s+(?P<label>\\S.*)", f"(?P<label>.*\\S)\\s+{_NUMBER}")


def read_labels(path: Path) -> list[str]:
    """One label a line, perhaps with its index; a table of both; or a list or mapping of them."""
    text, suffix = read_text(path).strip(), path.suffix.lower()
    if not text:
        raise InvalidOption(f"{path} is empty; write one label a line.")
    is_literal = text.startswith("{") or (text.startswith("[") and text.endswith("]"))
    if is_literal or suffix in (".json", ".yaml", ".yml") or re.search("^names:", text, re.M):
        return _structured(path, text)
    lines = [line for raw in text.splitlines() if tidy(line := raw.strip().strip(",;"))]
    if numbered := _in_columns(Table(path, text=text)):
        return _in_order(path, numbered)
    for pattern in _NUMBERED:
        numbered = _numbered(lines, pattern)
        # In `size=1` and `size=2`, the number is a part of the label.
        if len(numbered) > len(lines) / 2 and len({label for _, label in numbered}) > 1:
            first = next(at for at, line in enumerate(lines) if re.fullmatch(pattern, line))
            if odd := [line for line in lines[first:] if not re.fullmatch(pattern, line)]:
                raise InvalidOption(f"The line {odd[0][:60]!r} of {path} has no index; delete it.")
            return _in_order(path, numbered)
    for pattern in _SPACED:  # `0 cat` has an index; `2 stars` and `class 0` are labels
        numbered = sorted(_numbered(lines, pattern))
        indices = [index for index, _ in numbered]
        counts_up = indices in ([*range(len(lines))], [*range(1, len(lines) + 1)])
        distinct = len({label.rstrip("s") for _, label in numbered})  # ImageNet has two cranes
        if counts_up and distinct > max(1, 0.9 * len(lines)):
            return [label for _, label in numbered]
    return [_unquoted(line) for line in lines]


def is_heading(label: str) -> bool:
    """Whether a first line that is one too many may be the header of a single column."""
    return heading_key(label) in (*_HEADINGS["label"], "0")  # pandas numbers a nameless column


def listed_labels(labels: Any) -> list[str]:
    """From a list, or from a mapping of indices to labels or the other way round."""
    if isinstance(labels, dict):
        by_index = {str(key): value for key, value in labels.items()}
        is_reversed = all(str(value).isdigit() for value in labels.values()) and (
            not all(map(str.isdigit, by_index)) or {*map(type, labels.values())} == {int}
        )
        if is_reversed:  # as `class_to_idx`
            by_index = {str(index): label for label, index in labels.items()}
        labels = [by_index[str(index)] for index in range(len(labels))]
    if isinstance(labels, list):  # Keras's class index pairs each synset with a word
        labels = [one[0] if isinstance(one, list) and len(one) == 2 else one for one in labels]
    if not isinstance(labels, list) or not all(isinstance(one, str | int) for one in labels):
        raise TypeError("the labels are not a list of texts")
    return [tidy(str(label)) or f"class {index}" for index, label in enumerate(labels)]


def _structured(path: Path, text: str) -> list[str]:
    try:
        found = _parse(text)
        if isinstance(found, dict):
            found = next((found[k] for k in _KEYS if isinstance(found.get(k), dict | list)), found)
        return listed_labels(found)
    except (yaml.YAMLError, TypeError, LookupError, RecursionError) as error:
        cause = f"it lacks the index {error}" if isinstance(error, KeyError) else error
        raise InvalidOption(
            f"{path} cannot be read ({' '.join(str(cause).split())[:200]}); "
            'write ["cat", "dog"] or {"0": "cat", "1": "dog"}.'
        ) from None


def _parse(text: str) -> Any:
    """JSON, what Python prints, or YAML, in which `no` and `007` must stay text."""
    with suppress(ValueError):
        return json.loads(text)
    with suppress(ValueError, SyntaxError, MemoryError):
        return ast.literal_eval(text)
    return yaml.load(text, yaml.BaseLoader)


def _in_columns(table: Table) -> list[tuple[int, str]]:
    """Under a header that says which column is which."""

    def is_header(cells: list[str]) -> bool:
        return len(columns_of(cells, _HEADINGS)) == 2 and any(cells[1:])

    header, lines = table.under(is_header) or ([], [])
    at = columns_of(header, _HEADINGS)
    rows = [(as_label(cells[at["index"]]), tidy(cells[at["label"]])) for _, cells in lines]
    return [(int(i), label) for i, label in rows] if all(i.isdecimal() for i, _ in rows) else []


def _numbered(lines: list[str], pattern: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(pattern, line) for line in lines)
    return [(int(match["index"]), _unquoted(match["label"])) for match in matches if match]


def _in_order(path: Path, numbered: list[tuple[int, str]]) -> list[str]:
    if blank := [index for index, label in numbered if not label]:
        raise InvalidOption(f"{path} has no label for the index {blank[0]}; fill it in.")
    if sorted(index for index, _ in numbered) != list(range(len(numbered))):
        raise InvalidOption(
            f"{path} must number its lines from 0 to {len(numbered) - 1}, once each."
        )
    return [label for _, label in sorted(numbered)]


def _unquoted(cell: str) -> str:
    is_quoted = re.fullmatch(r'"([^"]|"")*"', cell := tidy(cell))
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell
