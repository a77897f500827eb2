"""Percentile bootstrap intervals, at 95 %. Photos are what is drawn again."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import stats

LEAST_PHOTOS = 10  # under this, a bootstrap interval is far too narrow, and none is given

ByPhoto = Mapping[str, float]
Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    photos: int
    value: float
    interval: tuple[float, float] | None


def bootstrap(count: int, statistic: Callable[[NDArray[np.int64]], Numbers]) -> Estimate:
    """`statistic` maps [draws, count] places of photos to [draws]."""
    value = float(statistic(np.arange(count)[None])[0])
    if count < LEAST_PHOTOS or np.isnan(value):
        return Estimate(count, value, None)
    with warnings.catch_warnings(action="ignore", category=stats.DegenerateDataWarning):
        draws = stats.bootstrap(
            [np.arange(count)],
            lambda places, axis: statistic(places),
            n_resamples=2000,
            batch=100,
            method="percentile",
            random_state=np.random.default_rng(0),
        ).bootstrap_distribution
    low, high = np.nanquantile(draws, (0.025, 0.975)).tolist()  # scipy's are NaN if one draw is
    return Estimate(count, value, (low, high))


def average(scores: ByPhoto, *, median: bool) -> Estimate:
    values = np.array([scores[photo] for photo in sorted(scores)])
    return bootstrap(len(values), lambda places: _middle(values[places], median))


def difference(first: ByPhoto, second: ByPhoto, *, median: bool) -> Estimate | None:
    """First minus second, paired: over the photos that both have, drawn together."""
    if not (photos := sorted(first.keys() & second.keys())):
        return None
    a, b = (np.array([scores[photo] for photo in photos]) for scores in (first, second))
    return bootstrap(len(photos), lambda at: _middle(a[at], median) - _middle(b[at], median))


def _middle(values: Numbers, median: bool) -> Numbers:
    found: Numbers = np.median(values, axis=-1) if median else values.mean(axis=-1)
    return found
