"""Regions that follow an explanation's outline: its objects, and the parts that tile them."""

import base64
import io
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokencx_core.errors import InvalidOption
from tokencx_core.regions.masks import Mask, threshold_map
from tokencx_core.regions.views import enlarged
from tokencx_core.schemas.answer import Box, Concept, Outline
from tokencx_core.tasks import MAX_OUTLINE_SIDE, Pixels

_FINER = 4  # cells for each of a map's own, in which the borders between parts are found
_FINEST = 128
_REACH = 0.01  # the weight of a concept's surroundings, which decide where no concept shows
_ON_THE_OBJECT = 0.2  # of a piece's area. A coarse map spills far over a thin object.


def encode_outline(levels: Pixels) -> str:
    png = io.BytesIO()
    Image.fromarray(levels).save(png, "PNG", compress_level=1)
    return base64.b64encode(png.getvalue()).decode()


def decode_outline(outline: Outline) -> NDArray[np.float32]:
    """[rows, columns] over the whole photo, from 0 to 1."""
    try:
        image = Image.open(io.BytesIO(base64.b64decode(outline.png)), formats=["PNG"])
        if image.mode == "L" and max(image.size) <= MAX_OUTLINE_SIDE:
            return np.asarray(image, np.float32) / np.float32(255)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        pass
    raise InvalidOption("The answer's outline is damaged; explain the photo again.")


def cut_parts(
    whole: Mask, concepts: Sequence[Concept], rough: Mapping[int, Mask], view: Box
) -> dict[int, Mask]:
    """By id: each concept's share of `whole`, and those of its `rough` pieces that lie off it.

    A pixel goes to the concept that is most active there. A concept that shows only off the
    object gets none of it, since it may be a shortcut.
    """
    parts, tiling = {}, []
    for concept in concepts:
        pieces = rough[concept.id].pieces()
        off = [piece for piece in pieces if (piece & whole).area < _ON_THE_OBJECT * piece.area]
        parts[concept.id] = whole.emptied()
        for piece in off:
            parts[concept.id] |= piece - whole
        if len(off) < len(pieces) or not pieces:
            tiling.append(concept)
    if tiling:
        activations = np.stack([_activation(concept, whole, view) for concept in tiling])
        for at, concept in enumerate(tiling[:-1]):
            lead = activations[at] - activations[at + 1 :].max(axis=0)
            share = whole & threshold_map(lead, whole.width, whole.height, 0)
            parts[concept.id] |= share
            whole -= share
        parts[tiling[-1].id] |= whole
    return parts


def _activation(concept: Concept, whole: Mask, view: Box) -> NDArray[np.float64]:
    """Over the whole photo. It is nowhere zero, so that every pixel has a nearest concept."""
    values = np.asarray(concept.heatmap, np.float64) * concept.score
    down, across = (
        np.exp(-np.abs(np.arange(cells)[:, None] - np.arange(cells)) * 14 / cells)
        for cells in values.shape
    )
    values += _REACH * down @ values @ across
    side = min(_FINER * max(values.shape), _FINEST)
    x, y = ((np.arange(side) + 0.5) * length / side for length in (whole.width, whole.height))
    return enlarged(values, view, x, y)
