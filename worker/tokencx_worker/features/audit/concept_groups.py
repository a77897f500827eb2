"""A *thing* is what one or more concepts of a class keep marking: a logo, say, or a bird's head.

A concept's map has a peak in every photo, whether the photo shows it or not, and only the class's
own photos have that map. So a thing is recognised by its tokens instead: each concept gives a
*direction*, the usual token under its peaks, and a photo of any class shows the thing if some of
its patches point that way.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from torch import Tensor
from torch.nn.functional import max_pool2d, normalize

from tokencx_worker.features.audit.pasting import Mask
from tokencx_worker.features.audit.surroundings import Surroundings
from tokencx_worker.features.audit.survey import Survey, Surveyed

LEAST_PHOTOS = 3
_MOST_PHOTOS = 60  # from which a class's directions are taken
_PEAK = 0.5  # of a map's highest value
_ROUNDS = 4
_LOWEST_CUT, _FIRST_CUT, _HIGHEST_CUT = 0.45, 0.7, 0.85  # of the usual score
_LEAST_SPREAD = 0.04
_MOST_SPREADS = 5  # a photo that lies further below the others shows only something like it
_OUTLINE = 0.55  # of the photo's best likeness
_ALIKE, _ALIKE_IF_TOUCHING, _TOUCHING = 0.6, 0.3, 0.6
_APART = 0.4  # in the share that lies outside the boxes
_MOST = 0.3  # of the patches


@dataclass(frozen=True, eq=False)
class Thing:
    class_id: int
    concepts: tuple[int, ...]
    directions: Tensor  # [concepts, channels], each divided by its usual score
    weights: Tensor  # [concepts]: their shares of the thing's evidence
    examples: tuple[Surveyed, ...]  # photos where the concepts mark it, the clearest first

    def patches(self, survey: Survey, photo: Surveyed) -> Mask:
        """Where it lies, in a photo of any class that shows it: [rows, columns]."""
        likeness = (survey.features(photo) @ self.directions.T).amax(dim=1)
        floor = max(_OUTLINE * float(likeness.max()), float(likeness.quantile(1 - _MOST)))
        grid = likeness.view(survey.passes.model.spec.grid).numpy()
        core = grid >= (floor + grid.max()) / 2
        return np.asarray(ndimage.binary_propagation(core, np.ones((3, 3)), grid >= floor))


@dataclass(frozen=True)
class _Concepts:
    """One class's, in some of its photos."""

    photos: list[Surveyed]
    peaks: Tensor  # [photos, rank, patches]: the maps, where a concept is strong and the strongest
    directions: Tensor  # [rank, channels], of length 1
    scores: Tensor  # [photos, rank], the best likeness to the direction of the other photos
    trust: Tensor  # [photos, rank]: how much each photo counts for the direction

    @property
    def usual(self) -> Tensor:
        trust = self.trust / self.trust.sum(dim=0).clamp_min(1e-9)
        return (self.scores * trust).sum(dim=0).clamp_min(1e-3)


def find_things(survey: Survey, class_id: int, around: Surroundings | None) -> list[Thing]:
    """Concepts are one thing if their tokens are alike. A little is enough where they touch.

    Late tokens of an object and of its background are alike too, but boxes tell them apart.
    """
    if len(survey.explained_for[class_id]) < LEAST_PHOTOS:
        return []
    found = _concepts(survey, class_id)
    alike = found.directions @ found.directions.T
    touching = _touching(found, survey.passes.model.spec.grid)
    linked = (alike >= _ALIKE) | ((alike >= _ALIKE_IF_TOUCHING) & (touching >= _TOUCHING))
    if around:
        linked &= torch.from_numpy(abs(around.by_concept[:, None] - around.by_concept) < _APART)
    count, groups = connected_components(linked.numpy(), directed=False)
    things = (_thing(found, class_id, np.flatnonzero(groups == at).tolist()) for at in range(count))
    return [thing for thing in things if len(thing.examples) >= LEAST_PHOTOS - 1]


def thing_of(survey: Survey, class_id: int, concepts: Sequence[int]) -> Thing:
    """For concepts that a person chose. The class must be in `survey.explained_for`."""
    return _thing(_concepts(survey, class_id), class_id, concepts)


def sightings(
    survey: Survey, things: Sequence[Thing], photos: Sequence[Surveyed]
) -> dict[Thing, dict[Surveyed, float]]:
    """For each thing, the photos that show it, the clearest first. A usual one has clarity 1."""
    return sightings_among(survey, dict.fromkeys(things, photos))


def sightings_among(
    survey: Survey, places: Mapping[Thing, Sequence[Surveyed]]
) -> dict[Thing, dict[Surveyed, float]]:
    """As `sightings`, with photos of its own for each thing. Each photo is read once."""
    sought: dict[Surveyed, list[Thing]] = defaultdict(list)
    for thing, photos in places.items():
        for photo in photos:
            sought[photo].append(thing)
    clarities: dict[Thing, dict[Surveyed, float]] = {thing: {} for thing in places}
    for photo, things in sought.items():
        directions = torch.cat([thing.directions for thing in things])
        best = (survey.features(photo) @ directions.T).amax(dim=0)
        weighted = (best * torch.cat([thing.weights for thing in things])).numpy()
        starts = [0, *accumulate(len(thing.concepts) for thing in things[:-1])]
        for thing, clarity in zip(things, np.add.reduceat(weighted, starts).tolist(), strict=True):
            clarities[thing][photo] = clarity

    def shown(own: dict[Surveyed, float]) -> dict[Surveyed, float]:
        cut, ranked = _cut([*own.values()]), sorted(own.items(), key=lambda pair: -pair[1])
        return {photo: clarity for photo, clarity in ranked if clarity >= cut}

    return {thing: shown(own) for thing, own in clarities.items()}


def _concepts(survey: Survey, class_id: int) -> _Concepts:
    photos = survey.explained_for[class_id]
    photos = photos[:: -(-len(photos) // _MOST_PHOTOS)]
    maps = torch.stack([torch.from_numpy(survey.maps(p, class_id)).flatten(1) for p in photos])
    maps *= maps == maps.amax(dim=1, keepdim=True)
    heights = maps.amax(dim=2)
    peaks = maps * (maps >= _PEAK * heights[..., None])
    features = [survey.features(photo) for photo in photos]
    marked = normalize(torch.stack([*map(torch.matmul, peaks, features)]), dim=2)
    # A concept may mark something else where its own thing is absent. Those photos fade out.
    trust = heights
    for _ in range(_ROUNDS):
        others = _left_out(marked, trust)
        trust = heights * (marked * others).sum(dim=2).relu().square()
    others = _left_out(marked, trust)
    scores = [(own @ rest.T).amax(dim=0) for own, rest in zip(features, others, strict=True)]
    directions = normalize((marked * trust[..., None]).sum(dim=0), dim=1)
    return _Concepts(photos, peaks, directions, torch.stack(scores), trust)


def _left_out(marked: Tensor, trust: Tensor) -> Tensor:
    """For each photo, the directions that all the others give: [photos, rank, channels]."""
    weighted = marked * trust[..., None]
    return normalize(weighted.sum(dim=0) - weighted, dim=2)


def _cut(clarities: Sequence[float]) -> float:
    """Between the photos without a thing and those with it, as many spreads from either."""
    values, cut = np.array(clarities), _FIRST_CUT
    for _ in range(_ROUNDS):
        sides = values[values < cut], values[values >= cut]
        if not all(map(len, sides)):
            break
        spreads = [max(_spread(side), _LEAST_SPREAD) for side in sides]
        between = np.average([*map(np.median, sides)], weights=spreads[::-1])
        lowest = max(np.median(sides[1]) - _MOST_SPREADS * spreads[1], _LOWEST_CUT)
        cut = float(min(max(between, lowest), _HIGHEST_CUT))
    return cut


def _spread(values: NDArray[np.float64]) -> float:
    """A standard deviation that a few strays do not move."""
    return 1.48 * float(np.median(np.abs(values - np.median(values))))


def _touching(found: _Concepts, grid: tuple[int, int]) -> Tensor:
    """[rank, rank]: in how many of the photos that show either, the peaks of the two touch."""
    own = (found.peaks > 0).float()
    around = max_pool2d(own.unflatten(2, grid), 3, stride=1, padding=1).flatten(2)
    either = torch.maximum(found.trust[:, :, None], found.trust[:, None])
    return ((around @ own.mT > 0) * either).sum(dim=0) / either.sum(dim=0).clamp_min(1e-9)


def _thing(found: _Concepts, class_id: int, concepts: Sequence[int]) -> Thing:
    own = list(concepts)
    weights = normalize(found.trust[:, own].sum(dim=0), p=1, dim=0)
    clarity = (found.scores / found.usual)[:, own] @ weights
    fit = found.trust[:, own].sum(dim=1) * (clarity >= _cut(clarity.tolist()))
    order = fit.argsort(descending=True, stable=True).tolist()
    examples = tuple(found.photos[at] for at in order if fit[at] > 0)
    directions = (found.directions / found.usual[:, None])[own]
    return Thing(class_id, tuple(own), directions, weights, examples)
