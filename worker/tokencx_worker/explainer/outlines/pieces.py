"""An outline's connected pieces: which to keep, and which holes to fill."""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor

OUTSIDE = -8.0  # log-odds that round to the level 0
_STRAY = 0.15  # of the evidence in the piece that has most
_HOLE = 0.1  # of the object's area. A larger one is a gap, as in a ring or between two legs.


def weighed_pieces(
    odds: Tensor, evidence: Tensor
) -> tuple[NDArray[np.int32], NDArray[np.floating]]:
    """Return each pixel's connected component, or 0 outside, and the evidence in each component."""
    labels, count = ndimage.label(odds.numpy() > 0)
    inside = labels > 0
    return labels, np.bincount(labels[inside], evidence.numpy()[inside], count + 1).astype(float)


def tidied(odds: Tensor, evidence: Tensor, largest_hole: float = _HOLE) -> Tensor:
    """Remove the components that hold little evidence, and fill small holes."""
    labels, weights = weighed_pieces(odds, evidence)
    is_kept = weights >= _STRAY * weights.max()
    is_kept[0] = False
    kept = is_kept[labels]
    gaps, _ = ndimage.label(~kept)
    is_filled = np.bincount(gaps.ravel()) < largest_hole * kept.sum()
    is_filled[np.concatenate([gaps[0], gaps[-1], gaps[:, 0], gaps[:, -1]])] = False
    is_filled[0] = False
    # Mirrored and moved on, so that another threshold does not bring them back at once.
    stray, hole = torch.from_numpy((labels > 0) & ~kept), torch.from_numpy(is_filled[gaps])
    return torch.where(hole, odds.abs() + 2, torch.where(stray, -odds - 2, odds))
