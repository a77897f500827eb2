"""The signs that a concept group is a shortcut, and the one figure that ranks it.

A shortcut is foreign to the object, and the model relies on it. A bird's head also flips other
birds when it is pasted on them, and a harmless border also keeps to one place, so the two kinds of
sign are multiplied. That the model does without the object is a sign of both kinds.
"""

from collections.abc import Container, Mapping, Sequence
from math import prod

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokencx_bank_store.suggestions import Suggestion
from tokencx_core.schemas.audit import Signs, Strength
from tokencx_worker.features.audit.bank import MIN_PHOTOS, BankMaps
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.interventions import BoxTest
from tokencx_worker.features.audit.survey import Survey, Surveyed, distance_from_centre, evenly
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate, sure_gap

MIN_SUSPICION, POSSIBLE, _STRONG = 0.1, 0.35, 0.6

_EXAMPLES = 12
_INNER, _NEAR_EDGE = 0.5, 0.75
_PART, _COPY = 0.3, 0.6  # of the way from the usual similarity to 1
_LEAST_ROOM = 0.2
_FOREIGN_KINDS = ("artefact", "person", "surroundings")

Masks = NDArray[np.bool_]  # [photos, rows, columns]


def foreignness(signs: Signs) -> float:
    """Return how foreign to the object it seems. Each sign adds to what the others say."""
    chances = (
        0.9 * signs.copies,
        0.8 * (signs.off_object or 0),
        0.5 * (signs.without_object or 0),
        0.6 * (signs.name or 0),
        0.5 * signs.at_edge,
        0.8 * signs.one_place * min(signs.at_edge / _NEAR_EDGE, 1),  # objects keep to the middle
    )
    return 1 - prod(1 - chance for chance in chances)


def reliance(signs: Signs) -> float:
    """Return how much the model seems to rely on it. A share of the evidence says little."""
    pasting = max(signs.lift or 0, signs.flips or 0)
    erasing = max(signs.loss or 0, signs.recovery or 0)
    chances = 0.35 * signs.share, pasting, erasing, signs.errors, signs.without_object
    return 1 - prod(1 - (chance or 0) for chance in chances)


def suspicion(signs: Signs) -> float:
    return float(foreignness(signs) * reliance(signs) ** 0.5)


def strength(signs: Signs) -> Strength:
    found = suspicion(signs)
    return "strong" if found >= _STRONG else "possible" if found >= POSSIBLE else "weak"


def measure(
    maps: BankMaps,
    group: ConceptGroup,
    shown: Container[Surveyed],
    predicted: Indices,
    boxes: BoxTest | None,
) -> Signs:
    """Return the signs that need no further pass through the model, and no name."""
    survey, photos = maps.survey, evenly(group.examples, _EXAMPLES)
    masks = np.stack([group.patches(survey, photo) for photo in photos])
    sums = maps.of(photos, group.class_id).sum(dim=(2, 3))
    share = (sums[:, group.concepts].sum(dim=1) / sums.sum(dim=1)).mean()
    return Signs(
        off_object=boxes.off_object(group.concepts) if boxes else None,
        without_object=boxes.without_object(group.concepts) if boxes else None,
        at_edge=at_edge(masks),
        one_place=one_place(masks),
        copies=_copies(survey, photos, masks),
        name=None,
        errors=_errors(survey, group.class_id, shown, predicted),
        share=_between(float(share), 0, 1),
        lift=None,
        flips=None,
        loss=None,
    )


def name_sign(group: ConceptGroup, suggested: Mapping[int, Suggestion]) -> float | None:
    """Return the group's share that is named as text, a person or scenery, or None if unnamed."""
    if not suggested.keys() & set(group.concepts):
        return None
    own = zip(map(suggested.get, group.concepts), group.weights.tolist(), strict=True)
    return min(sum(weight for one, weight in own if one and one.kind in _FOREIGN_KINDS), 1)


def at_edge(masks: Masks) -> float:
    """Return 0 for what keeps to the middle half of each side, and 1 for the rim."""
    outward = distance_from_centre(masks.shape[1:])
    return _between(np.mean([outward[mask].mean() for mask in masks]), _INNER, 1)


def one_place(masks: Masks) -> float:
    """Return how much of one photo's patches another's cover, beyond what their sizes give."""
    flat = masks.reshape(len(masks), -1).astype(float)
    covered = flat @ flat.T / flat.sum(axis=1)
    return _between(covered[~np.eye(len(flat), dtype=bool)].mean(), min(flat.mean(), 0.99), 1)


def _copies(survey: Survey, photos: Sequence[Surveyed], masks: Masks) -> float:
    """Return how much nearer its patches come to other photos' than the photos' middles do.

    So it does not matter how alike a model makes all tokens, or how alike all photos are.
    """
    features = torch.stack([*map(survey.patch_features, photos)])
    middle = distance_from_centre(masks.shape[1:]) <= _INNER
    around = np.stack([middle & ~mask if (middle & ~mask).any() else ~mask for mask in masks])
    own, usual = (_nearness(features, torch.from_numpy(m).flatten(1)) for m in (masks, around))
    return _between((own - usual) / max(1 - usual, _LEAST_ROOM), _PART, _COPY)


def _nearness(features: Tensor, masks: Tensor) -> float:
    """Return the median, over pairs of photos, of how well the other matches one's patches."""
    best = [
        (features @ rows[mask].T).amax(dim=1).sum(dim=1) / mask.sum().clamp_min(1)
        for rows, mask in zip(features, masks, strict=True)
    ]
    return float(torch.stack(best)[~torch.eye(len(best), dtype=torch.bool)].median())


def _errors(
    survey: Survey, class_id: int, shown: Container[Surveyed], predicted: Indices
) -> float | None:
    """Return how much more often the class is given to photos that show the group, at least.

    That is compared among the class's own photos, and among other classes' photos. Where all of
    those show it, they are compared with the class's own photos that lack it.
    """
    given: dict[tuple[bool, bool], list[bool]] = {
        (a, b): [] for a in (True, False) for b in (True, False)
    }
    for photo in survey.near(class_id):
        if photo.class_ids:
            given[class_id in photo.class_ids, photo in shown].append(
                predicted[photo.row] == class_id
            )
    if len(given[False, False]) < MIN_PHOTOS:
        given[False, False] += given[True, False]
    gaps = (sure_gap(rate(given[own, True]), rate(given[own, False])) for own in (True, False))
    return max((gap for gap in gaps if gap is not None), default=None)


def _between(value: float | np.floating, low: float | np.floating, high: float) -> float:
    return float(np.clip((value - low) / (high - low), 0, 1))
