"""From concepts' maps to masks, and from masks to photos with a thing pasted on or painted over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from tokencx_worker.passes.reading import Input

Editable = NDArray[Any]  # a model's input as [height, width, channels], of uint8 or of floats
Mask = NDArray[np.bool_]

_CORE = 0.5  # of the peak: a piece of the map counts if it reaches this
_FRINGE = 0.25  # and it then extends as far as this
_MOST = 0.3  # of the patches, so that a paste leaves most of its photo
_AROUND = np.ones((3, 3), bool)


@dataclass(frozen=True, eq=False)
class Cutout:
    pixels: Editable  # the whole photo that it comes from, at the model's input size
    patches: Mask  # [rows, columns]


def as_editable(image: Input) -> Editable:
    return image if image.dtype == np.uint8 else image.transpose(1, 2, 0)


def as_input(image: Editable) -> Input:
    """Return an image in the layout that the model takes: floats have their channels first."""
    return image if image.dtype == np.uint8 else np.ascontiguousarray(image.transpose(2, 0, 1))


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


def in_pixels(patches: Mask, photo: Editable) -> Mask:
    """[rows, columns] -> [height, width]."""
    return np.asarray(Image.fromarray(patches).resize(photo.shape[1::-1], Image.Resampling.NEAREST))


def paste(cutout: Cutout, host: Editable) -> Editable:
    """Return the host with the cutout pasted at the place that it had in its own photo."""
    return np.where(in_pixels(cutout.patches, host)[..., None], cutout.pixels, host)


def erase(cutout: Cutout) -> Editable:
    """Paint the cutout over with the colours around it, since a flat grey would be a new mark."""
    hole = in_pixels(cutout.patches, cutout.pixels)
    if hole.all() or not hole.any():
        return np.where(hole[..., None], cutout.pixels.mean(), cutout.pixels).astype(
            cutout.pixels.dtype
        )
    nearest = ndimage.distance_transform_edt(hole, return_distances=False, return_indices=True)
    blur = max(len(hole) // 12, 1)
    spread = ndimage.uniform_filter(cutout.pixels[tuple(nearest)], (blur, blur, 0))
    return np.where(hole[..., None], spread, cutout.pixels)
