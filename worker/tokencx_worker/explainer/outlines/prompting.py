"""The outline `sam`: which prompts SAM gets, and which of its masks are taken."""

from collections.abc import Callable

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

from tokencx_core.tasks import Pixels, Prompt
from tokencx_worker.engine.maps import EPSILON, resized
from tokencx_worker.explainer.outlines.pieces import tidied, weighed_pieces
from tokencx_worker.models.sam import Candidates, Sam

_SIDE = 128  # of the square on which masks are compared
_MOST_OBJECTS, _PEAKS = 6, 4
_HOLE = 0.02  # of the object's area: SAM means the larger ones
_SOFTER = 2  # SAM's log-odds are so steep that no threshold would move its outline
# Another mask joins if SAM trusts it, and it adds this much that `edges` finds this likely.
_TRUSTED, _ADDED, _LIKELY = 0.5, 0.1, 0.7


def by_prompt(sam: Sam, photo: Pixels, prompt: Prompt) -> Tensor:
    """Return the log-odds, [height, width], of SAM's best mask for an annotator's clicks or box."""
    found = sam.candidates(sam.embed(photo), [prompt])
    odds = _on_photo(found.odds[found.quality.argmax()], photo)
    return tidied(odds, torch.ones_like(odds), _HOLE)


def by_evidence(
    sam: Sam, photo: Pixels, rough: Tensor, evidence: Tensor, between_passes: Callable[[], None]
) -> Tensor:
    """From the log-odds of `edges` and the saliency, to log-odds. All are [height, width].

    A mask often reaches past its prompts, as to a tail. So SAM is prompted again with all that
    either has found, and at last with its own mask alone, which sheds what only `edges` took in.
    """
    first = _prompted_with(sam, photo, rough, evidence)
    between_passes()
    widest = _prompted_with(sam, photo, torch.maximum(first, rough), evidence)
    between_passes()
    return _prompted_with(sam, photo, widest, evidence)


def _prompted_with(sam: Sam, photo: Pixels, rough: Tensor, evidence: Tensor) -> Tensor:
    small, strength = resized(torch.stack([rough, evidence]), (_SIDE, _SIDE))
    labels, weights = weighed_pieces(small, strength)
    if len(weights) == 1:  # too small an object to point at
        return rough
    embedded, taken = sam.embed(photo), []
    for piece in np.argsort(-weights[1:])[:_MOST_OBJECTS] + 1:
        found = sam.candidates(embedded, _prompts(labels == piece, strength.numpy()))
        own = torch.from_numpy(np.isin(labels, (0, piece)))  # the other objects have their turns
        taken += [found.odds[at] for at in _fitting(found, small.sigmoid() * own, strength * own)]
    odds = _on_photo(torch.stack(taken).amax(dim=0), photo)
    return tidied(odds, evidence, _HOLE) if (odds > 0).any() else rough


def _prompts(piece: NDArray[np.bool_], evidence: NDArray[np.float32]) -> list[Prompt]:
    """Return SAM's prompts for one component: peaks that lie well inside it and far apart."""
    depth = ndimage.distance_transform_edt(np.pad(piece, 1))[1:-1, 1:-1]
    worth = (evidence + 0.1) * np.minimum(depth / depth.max(), 0.5)
    (rows, columns), apart = np.indices(piece.shape), np.full(piece.shape, 2.0 * _SIDE)
    peaks: list[tuple[float, float, bool]] = []
    for _ in range(_PEAKS):
        y, x = divmod(int((worth * apart).argmax()), _SIDE)
        peaks.append(((x + 0.5) / _SIDE, (y + 0.5) / _SIDE, True) if worth[y, x] else peaks[0])
        apart = np.minimum(apart, np.hypot(columns - x, rows - y))
    ((down, across),) = ndimage.find_objects(piece.view(np.uint8))
    box = across.start / _SIDE, down.start / _SIDE, across.stop / _SIDE, down.stop / _SIDE
    return [Prompt(tuple(peaks[:-1]), box), Prompt(tuple(peaks)), Prompt((peaks[0],))]


def _fitting(found: Candidates, chance: Tensor, evidence: Tensor) -> list[int]:
    """Return the indices of the best mask and of those that complete it."""
    odds = resized(found.odds, (_SIDE, _SIDE)).flatten(1)
    masks, chance, energy = (odds > 0).float(), chance.flatten(), evidence.flatten().square()
    shared = masks @ chance
    overlap = shared / (masks.sum(dim=1) + chance.sum() - shared)
    steadiness = (odds > 1).sum(dim=1) / (odds > -1).sum(dim=1).clamp_min(1)
    covered = masks @ energy / (energy.sum() + EPSILON)
    best, *others = (
        (2 * overlap + found.quality + steadiness + covered).argsort(descending=True).tolist()
    )
    chosen, joined = [best], masks[best]
    for at in others:
        new = masks[at] * (1 - joined)
        is_large = new.sum() > _ADDED * joined.sum()
        if found.quality[at] > _TRUSTED and is_large and new @ chance > _LIKELY * new.sum():
            chosen.append(at)
            joined = joined + new
    return chosen


def _on_photo(odds: Tensor, photo: Pixels) -> Tensor:
    return resized(odds[None], (photo.shape[0], photo.shape[1]))[0] / _SOFTER
