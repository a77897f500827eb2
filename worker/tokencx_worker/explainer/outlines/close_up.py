"""A second look at a small object, whose first outline took in its surroundings.

A ball's lawn is faint evidence for the ball, as a dog's body is beside its face. But it is fainter.
"""

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from tokencx_worker.engine.outlines.likeness import Likeness
from tokencx_worker.engine.outlines.snapping import snap
from tokencx_worker.explainer.outlines.pieces import OUTSIDE, tidied

# These were chosen on ImageNet photos with small boxes, and on the tuning half of the masks.
_CORE = 0.35  # of the saliency's peak
_CONTRAST = 4.4  # the core's mean saliency, over that of the rest of the outline
_WIDER, _LEAST_SIDE = 2, 0.35  # the close-up, in sides of the core and of the view


def narrowed(odds: Tensor, evidence: Tensor, colours: Tensor) -> Tensor:
    """Return the log-odds, redrawn around the core if it stands out. Maps are [height, width]."""
    above = evidence - _CORE * evidence.max()
    core = tidied(above, above.relu(), largest_hole=0) > 0
    rest = (odds > 0) & ~core
    if not rest.any() or evidence[core].mean() <= _CONTRAST * evidence[rest].mean():
        return odds
    (box,) = ndimage.find_objects(core.numpy().astype(np.uint8))
    rows, columns = map(_around, box, odds.shape)
    close, found = colours[:, rows, columns], torch.full_like(odds, OUTSIDE)
    # A patch is too coarse here for its token to help.
    found[rows, columns] = snap(above[rows, columns].relu(), Likeness(close, None), close)
    return tidied(found, above.relu())


def _around(part: slice, length: int) -> slice:
    middle = (part.start + part.stop) / 2
    reach = max(_WIDER * (part.stop - part.start), _LEAST_SIDE * length) / 2
    return slice(max(int(middle - reach), 0), int(middle + reach) + 1)
