"""The signs of a shortcut that need no further pass through the model."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokencx_bank_store.suggestions import Suggestion
from tokencx_core.schemas.audit import Accuracies, Signs
from tokencx_worker.features.audit.concept_groups import Thing
from tokencx_worker.features.audit.surroundings import Surroundings
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.validation.rates import rate, sure_gap

_EXAMPLES = 12
_MIDDLE = 0.5
_PART, _COPY = 0.3, 0.6  # of the way from the usual likeness to 1
_LEAST_ROOM = 0.2
_FOREIGN_KINDS = ("artefact", "person", "surroundings")

Masks = NDArray[np.bool_]  # [photos, rows, columns]


def measure(
    survey: Survey,
    thing: Thing,
    shown: Mapping[Surveyed, float],
    accuracy: Accuracies,
    name: float | None,
    around: Surroundings | None,
) -> Signs:
    photos = thing.examples[:: -(-len(thing.examples) // _EXAMPLES)]
    masks = np.stack([thing.patches(survey, photo) for photo in photos])
    return Signs(
        off_object=around.off_object(thing.concepts) if around else None,
        without_object=around.without_object(thing.concepts) if around else None,
        at_edge=at_edge(masks),
        one_place=one_place(masks),
        copies=_copies(survey, photos, masks),
        name=name,
        errors=_errors(survey, thing, shown, accuracy),
        share=_share(survey, thing, photos),
        lift=None,
        flips=None,
        loss=None,
    )


def name_sign(thing: Thing, suggested: Mapping[int, Suggestion]) -> float | None:
    """None where no concept of the thing has a suggested name."""
    if not suggested.keys() & set(thing.concepts):
        return None
    own = zip(map(suggested.get, thing.concepts), thing.weights.tolist(), strict=True)
    return min(sum(weight for one, weight in own if one and one.kind in _FOREIGN_KINDS), 1)


def at_edge(masks: Masks) -> float:
    """0 for what keeps to the middle half of each side, as objects do, and 1 for the rim."""
    outward = _outward(masks)
    own = np.mean([outward[mask].mean() for mask in masks])
    return _between(own, _MIDDLE, 1)


def one_place(masks: Masks) -> float:
    """How much of one photo's patches another's cover, beyond what their sizes would give."""
    flat = masks.reshape(len(masks), -1).astype(float)
    covered = flat @ flat.T / flat.sum(axis=1)
    return _between(covered[~np.eye(len(flat), dtype=bool)].mean(), min(flat.mean(), 0.99), 1)


def _copies(survey: Survey, photos: Sequence[Surveyed], masks: Masks) -> float:
    """How much nearer its patches come to those of other photos than the photos' middles do.

    So it does not matter how alike a model makes all tokens, or how alike all photos are.
    """
    features = torch.stack([survey.features(photo) for photo in photos])
    middle = _outward(masks) <= _MIDDLE
    around = np.stack([middle & ~mask if (middle & ~mask).any() else ~mask for mask in masks])
    own, usual = (_nearness(features, torch.from_numpy(m).flatten(1)) for m in (masks, around))
    return _between((own - usual) / max(1 - usual, _LEAST_ROOM), _PART, _COPY)


def _nearness(features: Tensor, masks: Tensor) -> float:
    """The median, over pairs of photos, of the likeness of one's patches to the other's likest."""
    best = [
        (features @ rows[mask].T).amax(dim=1).sum(dim=1) / mask.sum().clamp_min(1)
        for rows, mask in zip(features, masks, strict=True)
    ]
    return float(torch.stack(best)[~torch.eye(len(best), dtype=torch.bool)].median())


def _outward(masks: Masks) -> NDArray[np.float64]:
    """[rows, columns]: 0 in the centre, and 1 on the rim."""
    down, across = (np.abs(np.linspace(-1, 1, side)) for side in masks.shape[1:])
    return np.maximum(down[:, None], across)


def _errors(
    survey: Survey, thing: Thing, shown: Mapping[Surveyed, float], accuracy: Accuracies
) -> float | None:
    """The class is missed without it, or other classes' photos are taken for the class with it."""
    own = thing.class_id
    others = [p for p in survey.near(own) if p.subject.class_ids and own not in p.classes]
    with_it, without_it = (
        rate(photo.predicted == own for photo in others if (photo in shown) == has_it)
        for has_it in (True, False)
    )
    gaps = sure_gap(accuracy.with_it, accuracy.without_it), sure_gap(with_it, without_it)
    return max((gap for gap in gaps if gap is not None), default=None)


def _share(survey: Survey, thing: Thing, photos: Sequence[Surveyed]) -> float:
    sums = np.stack([survey.maps(photo, thing.class_id).sum(axis=(1, 2)) for photo in photos])
    return _between((sums[:, thing.concepts].sum(axis=1) / sums.sum(axis=1)).mean(), 0, 1)


def _between(value: float | np.floating, low: float | np.floating, high: float) -> float:
    return float(np.clip((value - low) / (high - low), 0, 1))
