"""Concepts that a user picks from a bank as `LABEL:ID`, checked before any model is loaded."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.saved import concept_names
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, UnknownBank

_PICK = re.compile(r"(.+):\s*([0-9]{1,4}(?:\s*,\s*[0-9]{1,4})*)\s*", re.DOTALL)


@dataclass(frozen=True)
class BankConcepts:
    """Those of one class that a concept test takes."""

    bank: ConceptBank
    class_id: int
    by_name: dict[str, list[int]]  # concepts that are tested together


def concepts_by_class(
    bank: ConceptBank, spec: ModelSpec, given: Sequence[str]
) -> dict[int, list[int]]:
    """Return the concepts that a repair is to remove, by class and in rising order."""
    _require_token_cx(bank)
    found = dict[int, set[int]]()
    for class_id, concepts in (_parsed(spec, bank, text) for text in given):
        found.setdefault(class_id, set()).update(concepts)
    return {class_id: sorted(found[class_id]) for class_id in sorted(found)}


def picked_in(
    bank: ConceptBank | None,
    spec: ModelSpec,
    target: int,
    given: Sequence[str],
    others: Iterable[str],
) -> BankConcepts | None:
    """Return a concept test's `given` concepts of a bank, if any. `others` name its other ones."""
    if not given:
        return None
    if bank is None:
        raise UnknownBank(f"{spec.name} has no bank that {given[0][:80]!r} could be in; build one.")
    _require_token_cx(bank)
    label = spec.classes[target].label
    picks = [_parsed(spec, bank, text) for text in given]
    if any(class_id != target for class_id, _ in picks):
        raise InvalidOption(
            f"A bank's concept is cut from the photos of the tested class; pick one of {label!r}."
        )
    stem = " ".join(re.findall(r"[\w'-]+", label))[:30]
    names = [f"{stem} concept {'+'.join(map(str, concepts))}"[:64] for _, concepts in picks]
    names = concept_names([*names, *others])[: len(picks)]
    return BankConcepts(bank, target, {n: own for n, (_, own) in zip(names, picks, strict=True)})


def _require_token_cx(bank: ConceptBank) -> None:
    if bank.kind != "token_cx":
        raise InvalidOption(
            f"The bank {bank.name!r} is a PLACE bank, which explains no class; name another."
        )


def _parsed(spec: ModelSpec, bank: ConceptBank, text: str) -> tuple[int, list[int]]:
    """`LABEL:ID` or `LABEL:ID,ID`."""
    if not (match := _PICK.fullmatch(text)):
        raise InvalidOption(
            f"The concept {text[:200]!r} is not LABEL:ID, as in {spec.classes[0].label}:2."
        )
    info, concepts = spec.classes.resolve(match[1]), sorted({*map(int, match[2].split(","))})
    if info.class_id not in bank.class_ids:
        raise InvalidOption(
            f"The bank {bank.name!r} has no concepts of {info.label!r}; name the bank that has."
        )
    if concepts[-1] >= bank.rank:
        raise InvalidOption(
            f"{info.label!r} has no concept {concepts[-1]}; the bank {bank.name!r} has 0 to "
            f"{bank.rank - 1}."
        )
    return info.class_id, concepts
