"""What boxes tell: which concepts lie off the object, and whether the model needs the object."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np
import torch
from numpy.typing import NDArray

from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import Survey, Surveyed

_MOST_PHOTOS, _MOST_HIDDEN = 60, 12  # of a class: whose maps count, and which get a further pass
_TOUCHED = 0.05  # of a patch
_DOUBT = 0.5  # photos that speak against a sign, so that a single one cannot make it certain
_TINY = 1e-9


@dataclass(frozen=True)
class Surroundings:
    """Of one class's boxed photos."""

    evidence: NDArray[np.float64]  # [rank]: each concept's shares, summed over the photos
    outside: NDArray[np.float64]  # [rank]: the part of that outside the boxes
    photos: int
    suffice: float  # how often the class is given with the boxes hidden, beyond chance

    @property
    def by_concept(self) -> NDArray[np.float64]:
        """How much of each lies outside."""
        return self.outside / (self.evidence + _TINY)

    def off_object(self, concepts: Sequence[int]) -> float:
        own = list(concepts)
        share = self.outside[own].sum() / (self.evidence[own].sum() + _TINY)
        return float(share * self.photos / (self.photos + _DOUBT))

    def without_object(self, concepts: Sequence[int]) -> float:
        share = self.outside[list(concepts)].sum() / (self.outside.sum() + _TINY)
        return float(share * self.suffice)


def find_surroundings(
    survey: Survey, classes: Sequence[int], stage: Stage
) -> dict[int, Surroundings]:
    """For those of the classes that have a boxed photo."""
    boxed: dict[int, list[Surveyed]] = {}
    taken_for: dict[int, Counter[int | None]] = {}
    for done, class_id in enumerate(classes, start=1):
        own = (photo for photo in survey.explained_for[class_id] if class_id in photo.classes)
        if photos := [*islice((p for p in own if p.subject.in_boxes() is not None), _MOST_PHOTOS)]:
            boxed[class_id] = photos
            taken_for[class_id] = Counter(_class_of_rest(survey, p) for p in photos[:_MOST_HIDDEN])
        stage.reach(done / len(classes))
    everywhere = sum(taken_for.values(), Counter[int | None]())

    def of(class_id: int) -> Surroundings:
        own, others = taken_for[class_id], everywhere - taken_for[class_id]
        # A model gives some class to an empty scene too, and often the same one.
        guess = 1 / len(survey.passes.model.spec.classes)
        chance = (others[class_id] + guess) / (others.total() - others[None] + 1)
        given = own[class_id] / (own.total() + _DOUBT)
        maps = np.stack([survey.maps(photo, class_id) for photo in boxed[class_id]]).astype(float)
        maps /= maps.sum(axis=(1, 2, 3), keepdims=True) + _TINY
        inside = np.array([photo.subject.in_boxes() for photo in boxed[class_id]])[:, None]
        evidence, outside = (part.sum(axis=(0, 2, 3)) for part in (maps, maps * (1 - inside)))
        return Surroundings(
            evidence, outside, len(maps), max(given - chance, 0) / (1 - chance + _TINY)
        )

    return {class_id: of(class_id) for class_id in boxed}


def _class_of_rest(survey: Survey, photo: Surveyed) -> int | None:
    """None where the boxes cover all."""
    hidden = torch.tensor(photo.subject.in_boxes()).flatten() > _TOUCHED
    if hidden.all():
        return None
    return int(survey.passes.logits_without(photo.subject.pixels(), hidden[None]).argmax())
