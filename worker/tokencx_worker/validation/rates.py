"""Proportions of photos, their confidence intervals, and how they are written."""

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from tokencx_core.schemas.audit import Rate

_Z = 1.959963984540054  # for intervals at 95 %


def rate(outcomes: Iterable[object]) -> Rate | None:
    """Return the proportion of true outcomes with Wilson's interval, or None if there are none."""
    if not (listed := [*map(bool, outcomes)]):
        return None
    count, photos = sum(listed), len(listed)
    centre = (count + _Z**2 / 2) / (photos + _Z**2)
    half = _Z * math.sqrt(count * (photos - count) / photos + _Z**2 / 4) / (photos + _Z**2)
    interval = centre - half if count else 0.0, centre + half if count < photos else 1.0
    return Rate(count=count, photos=photos, value=count / photos, interval=interval)


def sure_gap(higher: Rate | None, lower: Rate | None) -> float | None:
    """Return Newcombe's lower bound for the first rate less the second, and at least 0."""
    if higher is None or lower is None:
        return None
    slack = (higher.value - higher.interval[0]) ** 2 + (lower.interval[1] - lower.value) ** 2
    return max(higher.value - lower.value - math.sqrt(slack), 0)


def stratified_gap(
    is_right: NDArray[np.bool_],
    classes: NDArray[np.intp],
    first: NDArray[np.bool_],
    second: NDArray[np.bool_],
) -> tuple[float, float] | None:
    """Return the accuracy on the photos `first` less that on `second`, and its standard error.

    It is the Mantel-Haenszel mean over the classes, so a hard class does not pass for a gap. It is
    None if no class has photos on both sides.
    """
    counts, rights = (
        np.array([np.bincount(classes, side * own) for side in (first, second)])
        for own in (1, is_right)
    )
    counts, rights = counts[:, counts.all(axis=0)], rights[:, counts.all(axis=0)]
    if not counts.size:
        return None
    weights = counts.prod(axis=0) / counts.sum(axis=0)
    weights /= weights.sum()
    # Agresti and Caffo's added success and failure keep a few photos from seeming certain.
    added = 1 / counts.shape[1]
    smoothed = (rights + added) / (counts + 2 * added)
    variance = weights**2 @ (smoothed * (1 - smoothed) / (counts + 2 * added)).sum(axis=0)
    higher, lower = rights / counts
    return float(weights @ (higher - lower)), float(np.sqrt(variance))


def percent(share: float) -> str:
    """Return a whole percentage. Halves are rounded up, as the web page rounds them."""
    return f"{_points(share)} %"


def in_words(found: Rate) -> str:
    """Return a rate with its counts and its interval."""
    low, high = found.interval
    counts = f"{found.count} of {found.photos}"
    return f"{percent(found.value)} ({counts}; 95 % CI {_points(low)} to {percent(high)})"


def _points(share: float) -> int:
    return math.floor(100 * share + 0.5)
