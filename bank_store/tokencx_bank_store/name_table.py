"""The table in which a bank's concepts are named, in a spreadsheet or by another model."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, cast, get_args

from tokencx_bank_store.bank import Bank
from tokencx_bank_store.names import ConceptNames, clean_name
from tokencx_bank_store.paths import BankIdentity
from tokencx_bank_store.suggestions import Kind, Suggestion, Suggestions
from tokencx_bank_store.words import read_vocabulary
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets.tables import Row, as_label, read_rows
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass, option
from tokencx_core.exports.spreadsheets import table
from tokencx_core.text import fold

TABLE = "names.csv"
_HEADINGS = {
    "bank": ("bank",),
    "class_id": ("classid", "classidx", "classindex"),
    "label": ("label", "class", "classname"),
    "concept": ("concept", "conceptid", "conceptidx"),
    "name": ("name", "conceptname"),
    "kind": ("kind",),
}
_NO_NAME = re.compile(r"[-\u2013\u2014?]*|nan|NaN|NA|N/A|#N/A|None|null|NULL")
_FORMULA_ERROR = re.compile(r"#(NAME\?|VALUE!|REF!|DIV/0!|ERROR!)|Err:\d+")
_TEXT_MARK = re.compile(r"^'(?=[=+@-])")  # a spreadsheet's sign that a cell is no formula


class TableName(NamedTuple):
    name: str
    kind: Kind | None


TableNames = Mapping[int, Mapping[int, TableName]]  # by class, then by concept


def blank_table(
    spec: ModelSpec, bank: BankIdentity, listed: Iterable[tuple[str, int, int]]
) -> bytes:
    """Return a CSV file with a row to fill in for each sheet, class and concept in `listed`."""
    rows = (
        (_identity(bank), sheet, class_id, spec.classes[class_id].label, concept, "", "")
        for sheet, class_id, concept in listed
    )
    return table(("bank", "sheet", "class_id", "label", "concept", "name", "kind"), rows)


def read_name_table(path: Path, spec: ModelSpec, bank: Bank) -> TableNames:
    """Return the names that are filled in. A faulty row raises `InvalidOption` with its line."""
    rows = read_rows(
        path,
        _HEADINGS,
        lambda found: {"concept", "name"} <= {*found} and bool({"class_id", "label"} & {*found}),
        "class_id (or label), concept and name",
    )
    names: dict[int, dict[int, TableName]] = {}
    for row in rows:
        if not (name := _name(row)):
            continue
        if (owner := row.cells.get("bank")) and fold(owner)[-16:] != _identity(bank)[-16:]:
            raise InvalidOption(
                f"{row.place} is for the bank {owner[:90]}, not {_identity(bank)}, whose concepts "
                "differ; name that bank, or draw this one's sheets."
            )
        class_id, concept = _class_id(row, spec, bank), _whole_number(row, "concept")
        if not 0 <= concept < bank.rank:
            raise InvalidOption(
                f"{row.place}: there is no concept {concept}; this bank has 0 to {bank.rank - 1}."
            )
        first = names.setdefault(class_id, {}).setdefault(concept, TableName(name, _kind(row)))
        if first.name != name:
            raise InvalidOption(
                f"{row.place} names concept {concept} of class {class_id} {name!r}, but an earlier "
                f"row names it {first.name!r}; delete one of them."
            )
    if not names:
        raise InvalidOption(f"{path} holds no names; fill in its column `name`.")
    return names


def store_as_own(home: Path, bank: Bank, names: TableNames, *, overwrite: bool) -> None:
    """Store them as the user's names. Unless `overwrite`, none is stored if one would be lost."""
    store = ConceptNames(home)
    before = store.of_bank(bank.model, bank)
    clashes = [
        f"concept {concept} of class {class_id} is {old!r}, not {new.name!r}"
        for class_id, concepts in names.items()
        for concept, new in concepts.items()
        if (old := before.get(class_id, {}).get(concept, new.name)) != new.name
    ]
    if clashes and not overwrite:
        raise InvalidOption(
            f"Nothing was stored, because the table would replace {len(clashes):,} of the existing "
            f"names ({clashes[0]}); empty those cells, or give {option('overwrite', True)}."
        )
    for class_id, concepts in names.items():
        seen = {concept: before.get(class_id, {}).get(concept) for concept in concepts}
        store.update(bank.model, bank, class_id, {k: n.name for k, n in concepts.items()}, seen)


def store_as_suggestions(home: Path, bank: Bank, names: TableNames, labelled_by: str) -> None:
    """Replace the suggestions of each class that has a name in the table.

    The class's other concepts are left without one, since their empty cells are an answer too.
    """
    store, vocabulary = Suggestions(home, bank.model, bank), read_vocabulary()
    suggested = {
        class_id: {
            concept: Suggestion(
                name=name, kind=kind or vocabulary.kind_of(name), labelled_by=labelled_by
            )
            for concept, (name, kind) in sorted(concepts.items())
        }
        for class_id, concepts in names.items()
    }
    store.write_names(store.names() | suggested, store.words())


def _identity(bank: BankIdentity) -> str:
    """A bank that is built again under its old name has other concepts, and another checksum."""
    return f"{bank.name}.{bank.sha256[:16]}"


def _name(row: Row) -> str:
    text = _TEXT_MARK.sub("", row.cells["name"])
    if _FORMULA_ERROR.fullmatch(text):
        raise InvalidOption(
            f"{row.place}: the spreadsheet took the name for a formula and saved {text}; "
            "type it again with an apostrophe in front."
        )
    try:
        return "" if _NO_NAME.fullmatch(text) else clean_name(text)
    except ValueError as error:
        raise InvalidOption(f"{row.place}: {error}.") from None


def _class_id(row: Row, spec: ModelSpec, bank: Bank) -> int:
    if bank.for_all:
        return bank.class_ids[0]
    if "class_id" in row.cells:
        class_id = _whole_number(row, "class_id")
    else:
        try:
            label = as_label(_TEXT_MARK.sub("", row.text("label")))
            class_id = spec.classes.of_folder(label).class_id
        except (UnknownClass, AmbiguousClass) as error:
            raise InvalidOption(f"{row.place}: {error.detail}") from None
    if bank.basis(class_id) is None:
        raise InvalidOption(f"{row.place}: the bank {bank.name!r} has no class {class_id}.")
    return class_id


def _whole_number(row: Row, column: str) -> int:
    if not (number := row.number(column)).is_integer():
        raise InvalidOption(f"{row.place}: {column} is {number:g}, which is not a whole number.")
    return int(number)


def _kind(row: Row) -> Kind | None:
    kind = fold(as_label(row.cells.get("kind", "")))
    if kind and kind not in get_args(Kind):
        raise InvalidOption(
            f"{row.place}: {kind[:40]!r} is no kind; leave the cell empty, or use one of "
            f"{', '.join(get_args(Kind))}."
        )
    return cast(Kind, kind) or None
