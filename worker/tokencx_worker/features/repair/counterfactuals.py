"""Counterfactual photos: each photo as it is, with an artefact pasted on, and painted over.

Every class gets all three versions, so neither the artefact nor the traces of the editing predict
a class. A paste carries only the artefact's own pixels, with a soft edge, and avoids the object.
"""

import random
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal, get_args

import numpy as np
from scipy import ndimage

from tokencx_core.datasets import photo_seed
from tokencx_core.datasets.boxes import draw_boxes
from tokencx_core.tasks import Floats, Pixels
from tokencx_worker.features.audit.pasting import Cutout, Editable, Mask, erase, in_pixels
from tokencx_worker.features.audit.survey import (
    MIDDLE,
    Survey,
    Surveyed,
    distance_from_centre,
    evenly,
)
from tokencx_worker.features.repair.shortcuts import Artefact
from tokencx_worker.validation.duplicates import Indices

Version = Literal["original", "pasted", "erased"]
VERSIONS: tuple[Version, ...] = get_args(Version)

MAX_EDITED = 1000  # photos, so that the extra passes take a bounded time
_CLEAREST = 0.75  # the share of an artefact's photos that it is cut from
_MAX_DONORS, _DONORS_TRIED = 100, 6
_MIN_CLEAN = 0.3  # the share of the donors that must have a matte for the others to be left out
_MAX_COVERED = 0.2  # of the object, by a paste
_OBJECT_SHARE = 0.2  # of the patches, where no box says how large the object is
_COLOUR_BINS, _PHOTOS_FOR_COLOURS = 16, 40
_MIN_MATTE = 0.03  # of the patches' area: with less, colour does not set the artefact apart


@dataclass(frozen=True, eq=False)
class Case:
    """One photo, and the `donor` photo from which the artefact is pasted on it."""

    photo: Surveyed
    donor: Surveyed
    artefact: int


@dataclass(frozen=True, eq=False)
class Editor:
    """Chooses a donor for each photo, and makes the edited versions when they are asked for."""

    survey: Survey
    artefacts: Sequence[Artefact]

    def cases(self, photos: Sequence[Surveyed], folds: Indices, seed: int) -> list[Case]:
        """Return a case for each photo, or for `MAX_EDITED` of them spread over the classes.

        Donors are among `photos`, and in their host's own fold wherever that has one.
        """
        among = set(photos)
        pools = [[photo for photo in one.photos if photo in among] for one in self.artefacts]
        pools = [self._best_donors(at, pool) for at, pool in enumerate(pools)]
        usable, by_class = [at for at, pool in enumerate(pools) if pool], defaultdict(list)
        for photo in photos if usable else ():
            by_class[photo.class_ids[:1]].append(photo)
        most = len(photos) if len(photos) <= MAX_EDITED else MAX_EDITED // max(len(by_class), 1)
        found: list[Case] = []
        for photo in (photo for own in by_class.values() for photo in evenly(own, max(most, 1))):
            artefact = usable[len(found) % len(usable)]
            others = [donor for donor in pools[artefact] if donor is not photo]
            near = [donor for donor in others if folds[donor.row] == folds[photo.row]]
            pool, draws = near or others or [photo], random.Random(photo_seed(seed, photo.name))
            donors = draws.sample(pool, min(len(pool), _DONORS_TRIED))
            found.append(Case(photo, self._off_object(photo, artefact, donors), artefact))
        return found

    def versions(self, case: Case) -> list[Editable]:
        """Return the `VERSIONS`. A photo without the artefact is painted over all the same."""
        image, alpha = self.survey.image(case.photo), self._alpha(case.artefact, case.donor)
        if (boxes := self._boxes(case.photo)) is not None:
            alpha = alpha * (1 - feathered(boxes, _edge(boxes)))
        own = [self._alpha(at, case.photo) for at in self._shown.get(case.photo, ())]
        hole = np.max(own, axis=0) if own else alpha
        background = erase(Cutout(image, hole > 0.5))
        pasted = blend(image, self.survey.image(case.donor), alpha)
        return [image, pasted, blend(image, background, (2 * hole).clip(max=1))]

    def _best_donors(self, artefact: int, photos: Sequence[Surveyed]) -> list[Surveyed]:
        """Return the clearest photos. If enough of them can be cut out by colour, only those."""
        pool = evenly(photos[: max(round(_CLEAREST * len(photos)), 1)], _MAX_DONORS)
        clean = [photo for photo in pool if self._matte(artefact, photo) is not None]
        return clean if len(clean) >= _MIN_CLEAN * len(pool) else pool

    def _off_object(self, host: Surveyed, artefact: int, donors: Sequence[Surveyed]) -> Surveyed:
        """Return the first donor whose paste leaves the object free, or else the best one."""
        place, covered = self._object(host), {}
        for donor in donors:
            alpha = self._alpha(artefact, donor)
            covered[donor] = float(alpha[in_pixels(place, alpha)].mean())
            if covered[donor] <= _MAX_COVERED:
                return donor
        return min(covered, key=covered.__getitem__)

    def _object(self, photo: Surveyed) -> Mask:
        """Return the boxes, or else the central patches that are least like the photo's border."""
        if (boxes := self._boxes(photo)) is not None:
            return boxes
        features = self.survey.patch_features(photo).numpy()
        distance = distance_from_centre(self.survey.model.network.grid)
        border = features[distance.ravel() == distance.max()].mean(axis=0)
        salience = (1 - features @ border).reshape(distance.shape) * (1.5 - distance)
        return np.asarray(salience >= np.quantile(salience, 1 - _OBJECT_SHARE))

    def _boxes(self, photo: Surveyed) -> Mask | None:
        spec, boxes = self.survey.model.spec, photo.entry.boxes
        inside = draw_boxes(boxes, photo.size, spec) if boxes else None
        return inside if inside is not None and inside.any() else None

    @cached_property
    def _shown(self) -> dict[Surveyed, list[int]]:
        found = defaultdict(list)
        for at, artefact in enumerate(self.artefacts):
            for photo in artefact.photos:
                found[photo].append(at)
        return dict(found)

    def _alpha(self, artefact: int, photo: Surveyed) -> Floats:
        if (found := self._matte(artefact, photo)) is not None:
            return found
        region = in_pixels(self.artefacts[artefact].mask(photo), self.survey.pixels(photo))
        return feathered(region, 2 * _edge(region))

    @cached_property
    def _matte(self) -> Callable[[int, Surveyed], Floats | None]:
        @lru_cache(2 * _MAX_DONORS)
        def cut_out(artefact: int, photo: Surveyed) -> Floats | None:
            own, pixels = self.artefacts[artefact], self.survey.pixels(photo)
            region = in_pixels(own.mask(photo), pixels)
            if own.is_exact:
                return feathered(region, _edge(region))
            return matte(pixels, region, *self._colours[artefact])

        return cut_out

    @cached_property
    def _colours(self) -> list[tuple[Floats, Floats]]:
        """For each artefact, the colours where it lies, and those of training photos without it."""
        survey, found = self.survey, []
        for own in self.artefacts:
            showing, training = set(own.photos), [p for p in survey.photos if not p.is_against]
            inside, bare = (
                evenly([p for p in training if (p in showing) == side], _PHOTOS_FOR_COLOURS)
                for side in (True, False)
            )
            marked = ((survey.pixels(photo), own.mask(photo)) for photo in inside)
            within = histogram([pixels[in_pixels(mask, pixels)] for pixels, mask in marked])
            found.append((within, histogram([survey.pixels(photo) for photo in bare])))
        return found


def histogram(parts: Sequence[Pixels]) -> Floats:
    """Return the smoothed share of each colour bin, as a mean over arrays of [..., 3]."""
    shares = np.zeros(_COLOUR_BINS**3, np.float32)
    for own in parts:
        bins = _bins(own).ravel()
        shares += np.bincount(bins, minlength=len(shares)) / max(len(bins), 1) / len(parts)
    return np.asarray(ndimage.gaussian_filter(shares.reshape((_COLOUR_BINS,) * 3), 0.7).ravel())


def matte(pixels: Pixels, region: Mask, within: Floats, usual: Floats) -> Floats | None:
    """Return an artefact's alpha matte, [height, width], from a coarse region around it.

    A colour belongs to the artefact if it is much more frequent in such regions than in photos
    without it, and than in the middle of this photo, where its object is. The matte follows those
    colours beyond the region, so that it covers the whole artefact. It is None if colour does not
    set the artefact apart.

    Args:
        pixels: The photo.
        region: [height, width].
        within: The `histogram` of the regions of many photos.
        usual: The `histogram` of photos without the artefact.
    """
    edge, middle = _edge(region), distance_from_centre(region.shape) <= MIDDLE
    others = np.maximum(usual, histogram([pixels[middle & ~region]]))
    excess = (1 - others / (within + 1e-9))[_bins(pixels)]
    alpha = ((excess - 0.5) / 0.4).clip(0, 1)
    core = ndimage.binary_opening((alpha > 0.5) & region)
    if core.sum() <= _MIN_MATTE * region.sum():
        return None
    whole = ndimage.binary_propagation(core, mask=ndimage.binary_opening(alpha > 0.5))
    soft_region = ndimage.gaussian_filter(region.astype(np.float32), 2 * edge)
    return feathered(np.maximum(alpha * soft_region, whole), edge)


def _bins(pixels: Pixels) -> Indices:
    levels = np.moveaxis(pixels // (256 // _COLOUR_BINS), -1, 0)
    return np.asarray(np.ravel_multi_index(tuple(levels), (_COLOUR_BINS,) * 3))


def feathered(alpha: Mask | Floats, edge: float) -> Floats:
    """Return `alpha` with a soft rim outside it, so that all of what it marks stays opaque."""
    grown = ndimage.maximum_filter(alpha.astype(np.float32), 2 * round(edge) + 1)
    return np.asarray(np.maximum(ndimage.gaussian_filter(grown, edge), alpha), np.float32)


def blend(below: Editable, above: Editable, alpha: Floats) -> Editable:
    """Return the alpha composite of two images of one shape and type."""
    mixed = below + alpha[..., None] * (above.astype(np.float32) - below)
    return np.asarray(mixed.round() if below.dtype == np.uint8 else mixed).astype(below.dtype)


def _edge(mask: Mask) -> float:
    """The width of a soft edge, in pixels."""
    return max(len(mask) / 112, 0.6)
