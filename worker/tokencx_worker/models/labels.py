"""A model's labels, from a user's file or from its own config."""

import json
import re
import unicodedata
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from tokencx_core.classes import imagenet_classes
from tokencx_core.errors import InvalidOption
from tokencx_worker.photos.tables import read_text

_NUMBERED = re.compile(r'"?(\d{1,9})(?:\.0)?"?\s*[,;:|\t]\s*(\S.*)')  # "2 stars" is a label


def read_labels(path: Path) -> list[str]:
    """One label a line, perhaps after its index; or JSON: a list, or indices and their labels."""
    text = read_text(path).strip()
    if path.suffix.lower() == ".json" or text.startswith("{"):
        try:
            found = json.loads(text)
            return _listed(found.get("id2label", found) if isinstance(found, dict) else found)
        except (ValueError, TypeError, LookupError) as error:
            cause = f"it lacks the index {error}" if isinstance(error, KeyError) else error
            raise InvalidOption(
                f"{path} cannot be read ({cause}); "
                'write ["cat", "dog"] or {"0": "cat", "1": "dog"}.'
            ) from None
    lines = [line for raw in text.splitlines() if _clean(line := raw.strip().rstrip(",;"))]
    numbered = {int(m[1]): m[2] for line in lines if (m := _NUMBERED.fullmatch(line))}
    if len(numbered) > len(lines) / 2:
        if odd := [line for line in lines if not _NUMBERED.fullmatch(line)]:
            raise InvalidOption(f"The line {odd[0][:60]!r} of {path} has no index; delete it.")
        if sorted(numbered) != list(range(len(lines))):
            raise InvalidOption(
                f"{path} must number its lines from 0 to {len(lines) - 1}, once each."
            )
        lines = [numbered[index] for index in range(len(lines))]
    return [_unquoted(_clean(line)) for line in lines]


def choose_labels(
    count: int, given: Sequence[str] | None, config: Mapping[str, Any]
) -> tuple[tuple[str, ...] | None, list[str]]:
    """`ModelSpec.labels` for a head of `count` classes, and notes on what was assumed."""
    if given is not None and len(given) != count:
        cure = "give one for each, with no header" if count else "use `tokencx models probe`"
        raise InvalidOption(
            f"There are {len(given)} labels, and the model's head has {count} classes; {cure}."
        )
    if count == 0:
        return (), []
    stored = config.get("id2label") or config.get("label_names") or []
    labels = list(given) if given else _listed(stored)
    if len(labels) == count:
        return None if _are_imagenet(labels) else tuple(labels), []
    if count == len(imagenet_classes()):
        return None, ["No file names the 1,000 classes, so ImageNet's are assumed: see --labels."]
    note = f"No file names the {count} classes, so they are numbered: see --labels."
    return tuple(f"class {index}" for index in range(count)), [note]


def _listed(labels: Any) -> list[str]:
    if isinstance(labels, dict):
        if all(type(value) is int for value in labels.values()):  # as `class_to_idx`
            labels = {str(index): label for label, index in labels.items()}
        labels = [labels[str(index)] for index in range(len(labels))]
    if not isinstance(labels, list) or not all(isinstance(one, str | int) for one in labels):
        raise TypeError("the labels are not a list of texts")
    return [_clean(str(label)) or f"class {index}" for index, label in enumerate(labels)]


def _are_imagenet(labels: Sequence[str]) -> bool:
    """Lists of ImageNet's classes differ in a few words, so nine in ten must agree."""
    known = imagenet_classes()
    alike = (
        label.partition(",")[0].replace("_", " ").casefold()
        in {name.casefold() for name in (info.synset, info.label, f"{info.synset} {info.label}")}
        for label, info in zip(labels, known, strict=False)
    )
    return len(labels) == len(known) and sum(alike) >= 0.9 * len(known)


def _clean(label: str) -> str:
    text = re.sub("[\0\u200b\ufeff]", "", unicodedata.normalize("NFC", label))
    return " ".join(text.split())


def _unquoted(cell: str) -> str:
    is_quoted = re.fullmatch(r'"([^"]|"")*"', cell)
    return cell[1:-1].replace('""', '"').strip() if is_quoted else cell
