"""Both models on the held-out photos: the figures, and what they amount to in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokencx_core.catalog import ModelSpec
from tokencx_core.schemas.audit import Rate
from tokencx_core.schemas.repair import Comparison, Slice
from tokencx_worker.features.repair.counterfactuals import VERSIONS, Case, Version
from tokencx_worker.validation.rates import rate

_WORDS: dict[Slice, str] = {
    "all": "all photos",
    "with_it": "photos with the concept",
    "without_it": "photos without the concept",
    "pasted": "other classes' photos with the concept pasted on",
    "erased": "photos with the concept painted over",
}
_STILL_LEANS = 0.15  # of accuracy, lost by the pasting
_FEW = 30  # held-out photos
_LISTED = 10


def labels_of(cases: Sequence[Case], classes: int) -> Tensor:
    """bool [photos, classes]."""
    labels = torch.zeros(len(cases), classes, dtype=torch.bool)
    for row, case in zip(labels, cases, strict=True):
        row[list(case.photo.classes)] = True
    return labels


@dataclass(frozen=True)
class HeldOut:
    spec: ModelSpec
    cases: Sequence[Case]
    known: Tensor  # bool [classes]: those that the tuning had photos of
    logits: tuple[Tensor, Tensor]  # before and after: [photos, versions, classes]

    def accuracy(self) -> list[Comparison]:
        has_it = [case.own is not None for case in self.cases]
        slices: dict[Slice, tuple[Version, list[bool]]] = {
            "all": ("original", [True] * len(self.cases)),
            "with_it": ("original", has_it),
            "without_it": ("original", [not shows for shows in has_it]),
            "pasted": ("pasted", self._hosts()),
            "erased": ("erased", has_it),
        }
        return [
            Comparison(slice=name, photos=_WORDS[name], before=found[0], after=found[1])
            for name, (version, chosen) in slices.items()
            if (found := self._rates(version, chosen))
        ]

    def classes(self) -> Iterator[Comparison]:
        for class_id in sorted({at for case in self.cases for at in case.photo.classes}):
            label = self.spec.classes[class_id].label
            chosen = [class_id in case.photo.classes for case in self.cases]
            if found := self._rates("original", chosen):
                yield Comparison(
                    slice="class",
                    photos=f"photos of {label}",
                    class_id=class_id,
                    label=label,
                    before=found[0],
                    after=found[1],
                )

    def summary(self) -> str:
        rows = {row.slice: row for row in self.accuracy()}
        said = f"On {len(self.cases)} held-out photos, the accuracy went {_change(rows['all'])}."
        if pasted := rows.get("pasted"):
            said += f" With the concept pasted on other classes, it went {_change(pasted)}."
        return said

    def warnings(self) -> Iterator[str]:
        worse = [
            row for row in (*self.accuracy(), *self.classes()) if row.after.count < row.before.count
        ]
        for row in worse[:_LISTED]:
            yield (
                f"The accuracy got worse on {row.photos}: {row.after.count} of {row.after.photos} "
                f"are right, and {row.before.count} were."
            )
        if worse[_LISTED:]:
            yield f"It got worse in {len(worse) - _LISTED} more classes; see the table."
        plain, pasted = (self._rates(version, self._hosts()) for version in VERSIONS[:2])
        if plain and pasted and plain[1].value - pasted[1].value >= _STILL_LEANS:
            yield (
                "The new model may still lean on the concept: pasting it on other classes' photos "
                f"takes their accuracy from {_percent(plain[1])} to {_percent(pasted[1])}. Check "
                "in the report that the pasted pieces hold all of it and nothing else."
            )
        if lacking := int((~self.known).sum()):
            yield (
                f"{lacking} of the model's {len(self.known)} classes have no photo here, so "
                "nothing shows whether they got worse."
            )
        if len(self.cases) < _FEW:
            yield f"Only {len(self.cases)} photos were held out, so each figure is rough."

    def _hosts(self) -> list[bool]:
        return [case.pasted_class not in case.photo.classes for case in self.cases]

    def _rates(self, version: Version, chosen: Sequence[bool]) -> tuple[Rate, Rate] | None:
        rows, column = torch.tensor(chosen), VERSIONS.index(version)
        before, after = (
            rate(self._are_right(own[:, column])[rows].tolist()) for own in self.logits
        )
        return (before, after) if before and after else None

    def _are_right(self, logits: Tensor) -> Tensor:
        """With several labels a photo, every known class must be judged right."""
        labels = labels_of(self.cases, logits.shape[1])
        if self.spec.multi_label:
            return ((logits > 0) == labels)[:, self.known].all(dim=1)
        return labels.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]


def _percent(found: Rate) -> str:
    return f"{round(100 * found.value)} %"


def _change(row: Comparison) -> str:
    return f"from {_percent(row.before)} to {_percent(row.after)}"
