"""From concepts' maps to masks, and from masks to photos with a thing pasted on or painted over."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage
from torch import Tensor

from tokencx_bank_store import Bank
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.concepts.bases import load_tables
from tokencx_worker.engine.solvers.nnls import Tables, solve
from tokencx_worker.models.loaded import LoadedModel

Mask = NDArray[np.bool_]

_CORE = 0.5  # of the peak: a piece of the map counts if it reaches this
_FRINGE = 0.25  # and it then extends as far as this
_MOST = 0.3  # of the patches, so that a paste leaves most of its photo
_AROUND = np.ones((3, 3), bool)


@dataclass(frozen=True, eq=False)
class Cutout:
    pixels: Pixels  # the whole photo that it comes from, at the model's input size
    patches: Mask  # [rows, columns]


def activations(evidence: Tensor, bank: Bank, classes: Sequence[int]) -> Tensor:
    """evidence: [photos, patches, channels], each for its class -> [photos, rank, patches]."""
    tables = Tables(*(part.to(evidence.device) for part in load_tables(bank, classes)))
    return solve(evidence, tables).cpu()


def concept_maps(
    model: LoadedModel, bank: Bank, class_id: int, photos: Sequence[Pixels]
) -> NDArray[np.float32]:
    """The class's concepts in one batch of photos: [photos, rank, rows, columns]."""
    classes = [class_id] * len(photos)
    evidence = model.evidence(photos, classes, bank.block, bank.recipe).evidence[:, 0]
    return np.asarray(activations(evidence, bank, classes).unflatten(2, model.spec.grid))


def patches_of(maps: NDArray[np.float32], concepts: Sequence[int]) -> Mask:
    """maps: [rank, rows, columns] of one photo -> where these concepts lie together.

    There is a peak in every photo, so this does not say whether the photo shows them.
    """
    joint = maps[list(concepts)].sum(axis=0)
    is_own = np.isin(maps.argmax(axis=0), concepts)
    joint = joint * is_own if (joint * is_own).any() else joint
    floor = max(_FRINGE * joint.max(), np.quantile(joint, 1 - _MOST))
    fringe = (joint > floor) | ((joint == joint.max()) & (joint > 0))
    core = fringe & (joint >= _CORE * joint.max())
    return np.asarray(ndimage.binary_propagation(core, _AROUND, fringe))


def widened(patches: Mask) -> Mask:
    """By one patch all round, since a mark seldom ends where a patch does."""
    return np.asarray(ndimage.binary_dilation(patches, _AROUND))


def cut_out(pixels: Pixels, maps: NDArray[np.float32], concepts: Sequence[int]) -> Cutout:
    return Cutout(pixels, widened(patches_of(maps, concepts)))


def in_pixels(patches: Mask, photo: Pixels) -> Mask:
    """[rows, columns] -> [height, width]."""
    return np.asarray(Image.fromarray(patches).resize(photo.shape[1::-1], Image.Resampling.NEAREST))


def paste(cutout: Cutout, host: Pixels) -> Pixels:
    """At the place that it had in its own photo."""
    return np.where(in_pixels(cutout.patches, host)[..., None], cutout.pixels, host)


def erase(cutout: Cutout) -> Pixels:
    """Its own photo, with the colours around it spread over it. A flat grey would be a new mark."""
    hole = in_pixels(cutout.patches, cutout.pixels)
    if hole.all() or not hole.any():
        return np.where(hole[..., None], np.uint8(128), cutout.pixels)
    nearest = ndimage.distance_transform_edt(hole, return_distances=False, return_indices=True)
    blur = len(hole) / 40
    spread = ndimage.gaussian_filter(cutout.pixels[tuple(nearest)], (blur, blur, 0))
    return np.where(hole[..., None], spread, cutout.pixels)
