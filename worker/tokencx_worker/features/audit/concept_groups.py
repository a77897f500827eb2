"""A *concept group* is one or more concepts of a class that mark the same thing, such as a logo.

A concept's map has a peak in every photo, whether the photo shows it or not, and only the class's
own photos have that map. So a group is recognized by its tokens instead: each concept gives a
*direction*, the usual token under its peaks, and a photo of any class shows the group if some of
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

from tokencx_core.errors import InvalidOption
from tokencx_worker.features.audit.bank import MIN_PHOTOS, BankMaps, sample_of
from tokencx_worker.features.audit.pasting import Mask, widened
from tokencx_worker.features.audit.survey import Survey, Surveyed

_PEAK = 0.5  # of a map's highest value
_ROUNDS = 4
_LOWEST_CUT, _FIRST_CUT, _HIGHEST_CUT = 0.45, 0.7, 0.85  # of the usual score
_LEAST_SPREAD = 0.04
_MOST_SPREADS = 5  # a photo that lies further below the others shows only something like it
_OUTLINE = 0.55  # of the photo's best similarity
_ALIKE, _ALIKE_IF_TOUCHING, _TOUCHING = 0.6, 0.3, 0.6
_APART = 0.4  # in the share that lies outside the boxes
_MOST = 0.3  # of the patches

# How clearly each photo shows a group. A usual photo that shows it has 1.
Clarities = dict[Surveyed, float]


@dataclass(frozen=True, eq=False)
class ConceptGroup:
    class_id: int
    concepts: tuple[int, ...]
    directions: Tensor  # [concepts, channels], each divided by its usual score
    weights: Tensor  # [concepts]: their shares of the group's evidence
    examples: tuple[Surveyed, ...]  # photos where the concepts mark it, the clearest first

    def patches(self, survey: Survey, photo: Surveyed) -> Mask:
        """Return where it lies in a photo of any class that shows it: [rows, columns]."""
        similarity = (survey.patch_features(photo) @ self.directions.T).amax(dim=1)
        floor = max(_OUTLINE * float(similarity.max()), float(similarity.quantile(1 - _MOST)))
        grid = similarity.view(survey.model.network.grid).numpy()
        core = grid >= (floor + grid.max()) / 2
        return np.asarray(ndimage.binary_propagation(core, np.ones((3, 3)), grid >= floor))


@dataclass(frozen=True)
class ClassConcepts:
    """One class's concepts, in some of its photos."""

    class_id: int
    photos: list[Surveyed]
    peaks: Tensor  # [photos, rank, rows, columns]: the maps, where a concept is strong and leads
    directions: Tensor  # [rank, channels], of length 1
    scores: Tensor  # [photos, rank], the best similarity to the direction of the other photos
    trust: Tensor  # [photos, rank]: how much each photo counts for the direction

    def groups(self, outside: NDArray[np.float64] | None) -> list[ConceptGroup]:
        """Join concepts whose tokens are alike. A little is enough where their peaks touch.

        Late tokens of an object and of its background are alike too. `outside`, each concept's
        share outside the objects' boxes, keeps those apart.
        """
        alike, touching = self.directions @ self.directions.T, _touching(self)
        linked = (alike >= _ALIKE) | ((alike >= _ALIKE_IF_TOUCHING) & (touching >= _TOUCHING))
        if outside is not None:
            linked &= torch.from_numpy(abs(outside[:, None] - outside) < _APART)
        count, numbers = connected_components(linked.numpy(), directed=False)
        found = (self.group(np.flatnonzero(numbers == at).tolist()) for at in range(count))
        return [group for group in found if len(group.examples) >= MIN_PHOTOS - 1]

    def group(self, concepts: Sequence[int]) -> ConceptGroup:
        """Return these concepts as one group."""
        own, trust = sorted(concepts), normalize(self.trust, p=1, dim=0)
        usual = (self.scores * trust).sum(dim=0).clamp_min(1e-3)
        weights = normalize(self.trust[:, own].sum(dim=0), p=1, dim=0)
        clarity = (self.scores / usual)[:, own] @ weights
        fit = self.trust[:, own].sum(dim=1) * (clarity >= _cut(clarity.tolist()))
        order = fit.argsort(descending=True, stable=True).tolist()
        examples = tuple(self.photos[at] for at in order if fit[at] > 0)
        directions = (self.directions / usual[:, None])[own]
        return ConceptGroup(self.class_id, tuple(own), directions, weights, examples)


def class_concepts(maps: BankMaps, class_id: int) -> ClassConcepts:
    """Find the direction of each of a class's concepts. The class must have surveyed photos."""
    photos = sample_of(maps.survey, class_id)
    own = maps.of(photos, class_id)
    own *= own == own.amax(dim=1, keepdim=True)
    heights = own.amax(dim=(2, 3))
    peaks = own * (own >= _PEAK * heights[..., None, None])
    features = [*map(maps.survey.patch_features, photos)]
    marked = normalize(torch.stack([*map(torch.matmul, peaks.flatten(2), features)]), dim=2)
    # A concept may mark something else where its own thing is absent. Those photos fade out.
    trust = heights
    for _ in range(_ROUNDS):
        others = _left_out(marked, trust)
        trust = heights * (marked * others).sum(dim=2).relu().square()
    others = _left_out(marked, trust)
    scores = [(rows @ rest.T).amax(dim=0) for rows, rest in zip(features, others, strict=True)]
    directions = normalize((marked * trust[..., None]).sum(dim=0), dim=1)
    return ClassConcepts(class_id, photos, peaks, directions, torch.stack(scores), trust)


def clarities(
    survey: Survey, places: Mapping[ConceptGroup, Sequence[Surveyed]]
) -> dict[ConceptGroup, Clarities]:
    """Look for each group in its own list of photos. Each photo's tokens are read once."""
    sought: dict[Surveyed, list[ConceptGroup]] = defaultdict(list)
    for group, photos in places.items():
        for photo in photos:
            sought[photo].append(group)
    found: dict[ConceptGroup, Clarities] = {group: {} for group in places}
    for photo, groups in sought.items():
        directions = torch.cat([group.directions for group in groups])
        best = (survey.patch_features(photo) @ directions.T).amax(dim=0)
        weighted = (best * torch.cat([group.weights for group in groups])).numpy()
        starts = [0, *accumulate(len(group.concepts) for group in groups[:-1])]
        for group, clarity in zip(groups, np.add.reduceat(weighted, starts).tolist(), strict=True):
            found[group][photo] = clarity
    return found


def showing(found: Clarities) -> Clarities:
    """Return the photos that show the group, the clearest first."""
    cut, ranked = _cut([*found.values()]), sorted(found.items(), key=lambda pair: -pair[1])
    return {photo: clarity for photo, clarity in ranked if clarity >= cut}


def locate(maps: BankMaps, class_id: int, concepts: Sequence[int]) -> dict[Surveyed, Mask]:
    """Return the photos of any class that show these concepts, the clearest first, with patches."""
    survey = maps.survey
    label = survey.labels[class_id]
    if len(survey.explained_for.get(class_id, ())) < MIN_PHOTOS:
        raise InvalidOption(
            f"It takes {MIN_PHOTOS} readable photos of {label!r} to find its concepts; add some."
        )
    group = class_concepts(maps, class_id).group(concepts)
    shown = showing(clarities(survey, {group: survey.photos})[group])
    if not group.examples or not shown:
        raise InvalidOption(
            f"The photos of {label!r} do not show concept {' and '.join(map(str, concepts))} of "
            f"the bank {maps.bank.name!r}; check the bank, or give photos that do."
        )
    return {photo: widened(group.patches(survey, photo)) for photo in shown}


def _left_out(marked: Tensor, trust: Tensor) -> Tensor:
    """For each photo, the directions that all the others give: [photos, rank, channels]."""
    weighted = marked * trust[..., None]
    return normalize(weighted.sum(dim=0) - weighted, dim=2)


def _cut(clarities: Sequence[float]) -> float:
    """Return the threshold that is equally many spreads from photos with and without a group."""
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


def _touching(found: ClassConcepts) -> Tensor:
    """Return [rank, rank]: in how many of the photos that show either, the two peaks touch."""
    own = (found.peaks > 0).float()
    around = max_pool2d(own, 3, stride=1, padding=1).flatten(2)
    either = torch.maximum(found.trust[:, :, None], found.trust[:, None])
    touches = around @ own.flatten(2).mT > 0
    return (touches * either).sum(dim=0) / either.sum(dim=0).clamp_min(1e-9)
