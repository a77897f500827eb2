"""Pairs two audits' records of the same photos."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from tokencx_core.classes import ClassList
from tokencx_core.schemas.audit import Audit, AuditedPhoto
from tokencx_core.schemas.compare import ComparedPhoto, Prediction


@dataclass(frozen=True, eq=False)
class Pair:
    """One photo, with each model's own prediction.

    Cross-fitted predictions are never used: two heads on one backbone would get the same ones.
    """

    baseline: AuditedPhoto
    candidate: AuditedPhoto
    is_same_class: bool

    @property
    def label(self) -> str | None:
        return self.baseline.label or self.candidate.label

    @cached_property
    def outcomes(self) -> tuple[bool, bool] | None:
        """Whether each model is right. A model that lacks the photo's class is wrong."""
        first, second = self.baseline.correct, self.candidate.correct
        return None if first is None and second is None else (bool(first), bool(second))

    @property
    def change(self) -> Literal["broken", "fixed", "changed"] | None:
        if self.outcomes and self.outcomes[0] != self.outcomes[1]:
            return "broken" if self.outcomes[0] else "fixed"
        return None if self.is_same_class or self.outcomes == (True, True) else "changed"

    def record(self) -> ComparedPhoto:
        baseline, candidate = (
            Prediction(label=own.predicted, probability=own.probability, correct=is_right)
            for own, is_right in zip(
                (self.baseline, self.candidate), self.outcomes or (None, None), strict=True
            )
        )
        return ComparedPhoto(
            index=self.baseline.index,
            path=self.baseline.path,
            label=self.label,
            baseline=baseline,
            candidate=candidate,
            change=self.change,
        )


def pair_up(baseline: Audit, candidate: Audit, classes: ClassList) -> list[Pair]:
    """Return the photos of both audits: the broken, the fixed, the changed and then the rest.

    `classes` are the candidate's. They are matched by label, so their order does not matter.
    """

    def pairs() -> Iterator[Pair]:
        theirs = {photo.path: photo for photo in candidate.photos}
        same = {own: classes.find(own) for own in {photo.predicted for photo in baseline.photos}}
        for first in baseline.photos:
            if second := theirs.get(first.path):
                is_same = same[first.predicted] == classes[second.predicted_id]
                yield Pair(first, second, is_same or first.predicted == second.predicted)

    order = ("broken", "fixed", "changed", None).index
    return sorted(pairs(), key=lambda pair: (order(pair.change), -pair.candidate.probability))
