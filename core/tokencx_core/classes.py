"""A model's classes, and how a user's word for one is resolved."""

import difflib
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cache, lru_cache
from importlib.resources import files

from tokencx_core.errors import AmbiguousClass, UnknownClass
from tokencx_core.text import fold


@dataclass(frozen=True)
class ClassInfo:
    class_id: int
    synset: str
    label: str
    aliases: tuple[str, ...] = ()


# The one entry of a bank that serves every photo alike. It is in no model's list.
EVERY_CLASS = ClassInfo(-1, "", "all photos")


class ClassList:
    def __init__(self, classes: Sequence[ClassInfo], like: "ClassList | None" = None) -> None:
        """A class also answers to the synset that its label has in `like`."""
        self._classes = tuple(classes)
        self._by_name: dict[str, list[ClassInfo]] = {}
        by_alias: dict[str, list[ClassInfo]] = {}
        for info in classes:
            full = ", ".join((info.label, *info.aliases))
            for name in {fold(info.synset), fold(info.label), fold(f"{info.synset} {info.label}")}:
                self._by_name.setdefault(name, []).append(info)
            for name in {fold(alias) for alias in (*info.aliases, full)}:
                by_alias.setdefault(name, []).append(info)
            if like and len(same := like._by_name.get(fold(info.label), [])) == 1:
                by_alias.setdefault(same[0].synset, []).append(info)
        self._by_name = by_alias | self._by_name  # a label wins over another class's alias
        self._by_name.pop("", None)
        counts = Counter(info.label for info in classes)
        self._by_label = {info.label: info for info in classes if counts[info.label] == 1}
        self._by_number = {
            Decimal(label): info for label, info in self._by_label.items() if _is_number(label)
        }

    def __len__(self) -> int:
        return len(self._classes)

    def __iter__(self) -> Iterator[ClassInfo]:
        return iter(self._classes)

    def __getitem__(self, class_id: int) -> ClassInfo:
        return EVERY_CLASS if class_id == EVERY_CLASS.class_id else self._classes[class_id]

    def resolve(self, name: str | int) -> ClassInfo:
        """Find a class by index, synset, label or alias, in any letter case."""
        text = str(name).strip()
        if not self._classes:
            raise UnknownClass(
                f"There is no class {text[:80]!r}, since the model has no head; "
                "`tokencx models probe` gives it one."
            )
        # Labels may be numbers, as years or sizes. One that is also an index means the index.
        if isinstance(name, str) and text in self._by_label and not self._is_index(text):
            return self._by_label[text]
        if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
            if 0 <= int(text) < len(self):
                return self[int(text)]
            raise UnknownClass(f"There is no class {text}; use an index from 0 to {len(self) - 1}.")
        matches = self._by_name.get(fold(text), [])
        if len(matches) == 1:
            return matches[0]
        if matches:
            listed = " and ".join(f"{m.class_id} ({m.synset}, {m.label})" for m in matches)
            raise AmbiguousClass(f"{text!r} fits classes {listed}; use the index or the synset.")
        near = difflib.get_close_matches(fold(text[:80]), self._by_name, n=3, cutoff=0.75)
        hint = f" Did you mean {' or '.join(map(repr, near))}?" if near else ""
        raise UnknownClass(f"There is no class {text[:80]!r}; use an index, synset or label.{hint}")

    def of_folder(self, name: str) -> ClassInfo:
        """The class that a folder or a table's cell names.

        As `resolve`, but a number is first of all a label: `02` and `2.0` are the class labelled 2.
        """
        if name in self._by_label or not _is_number(name):
            return self._by_label.get(name) or self.resolve(name)
        if Decimal(name) in self._by_number:
            return self._by_number[Decimal(name)]
        if any(info.class_id != n < len(self) for n, info in self._by_number.items()):
            raise UnknownClass(
                f"No class has the label {name}, and since the model's labels are numbers, "
                "it is not taken for an index."
            )
        if "." in name:
            raise UnknownClass(f"No class has the label {name}.")
        return self.resolve(name)

    def find(self, name: str) -> ClassInfo | None:
        """As `of_folder`, with None for a name that fits no class or several."""
        with suppress(UnknownClass, AmbiguousClass):
            # `resolve` is slow on an unknown word, since it looks for a similar one.
            is_known = self.has_label(name) or _is_number(name) or self.knows(name)
            return self.of_folder(name) if is_known else None
        return None

    def has_label(self, text: str) -> bool:
        """Whether exactly one class has this label, spelled exactly so."""
        return text in self._by_label

    def knows(self, name: str) -> bool:
        """Whether it fits a class, or several."""
        return self.find(name) is not None if _is_number(name) else fold(name) in self._by_name

    def _is_index(self, text: str) -> bool:
        return bool(re.fullmatch(r"0|[1-9][0-9]{0,17}", text)) and int(text) < len(self)

    def search(self, query: str) -> list[ClassInfo]:
        """The classes that an index (`217`, `#217`) or part of a name fits, the best fit first."""
        key = fold(query)
        if not key:
            return list(self)
        fits = ((fit, info) for info in self if (fit := _fit(key, info)) is not None)
        return [info for _, info in sorted(fits, key=lambda pair: pair[0])]


def _fit(key: str, info: ClassInfo) -> tuple[bool, int, int] | None:
    """Lower is better: whole words before parts of words, and then the label before an alias.

    A name's last word says what the thing is, so "car" fits "sports car" better than "car wheel".
    """
    if key.removeprefix("#") == str(info.class_id):
        return False, 0, 1
    words = re.escape(key)
    whole = (f"^{words}$", rf"(?<!\w){words}$", rf"(?<!\w){words}(?!\w)")
    names = [fold(name) for name in (info.label, *info.aliases)]
    names += [] if key.isdigit() else [info.synset]
    return min(
        (
            (False, min(at, 1), place) if place < len(whole) else (True, place, min(at, 1))
            for at, name in enumerate(names)
            if key in name
            for place, pattern in enumerate((*whole, rf"(?<!\w){words}", words))
            if re.search(pattern, name)
        ),
        default=None,
    )


def _is_number(text: str) -> bool:
    return bool(re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]{1,18})?", text))


@lru_cache(maxsize=32)
def named_classes(labels: tuple[str, ...]) -> ClassList:
    """A model's own classes. A label that is an ImageNet synset gets that synset's words."""
    known = {info.synset: info for info in imagenet_classes()}
    return ClassList(
        [
            replace(known[label], class_id=at) if label in known else ClassInfo(at, "", label)
            for at, label in enumerate(labels)
        ],
        like=imagenet_classes(),
    )


class _BothSides(ClassList):
    def of_folder(self, name: str) -> ClassInfo:
        """A label of 1 is the logit's high side, as in training, although that is class 0 here."""
        if _is_number(name) and Decimal(name) in (0, 1) and name not in self._by_label:
            return self[1 - int(Decimal(name))]
        return super().of_folder(name)


@lru_cache(maxsize=32)
def both_sides(label: str) -> ClassList:
    """The classes of one logit: `label` where it is high, and its absence."""
    (high,) = named_classes((label,))
    return _BothSides([high, ClassInfo(1, "", f"not {high.label}")])


@cache
def imagenet_classes() -> ClassList:
    """The 1,000 ILSVRC 2012 classes, with WordNet's words, and aliases where two share a label."""
    lines = files("tokencx_core").joinpath("imagenet.tsv").read_text("utf-8").splitlines()
    classes = []
    for class_id, line in enumerate(lines):
        synset, label, *aliases = line.split("\t")
        classes.append(ClassInfo(class_id, synset, label, tuple(aliases)))
    return ClassList(classes)
