"""Intervals, tests, correlations and effect sizes that the research commands share."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy import stats
from torch import Tensor

LEAST_PHOTOS = 10  # under this, a bootstrap interval is far too narrow, and none is given

ByPhoto = Mapping[str, float]
Numbers = NDArray[np.float64]


@dataclass(frozen=True)
class Estimate:
    photos: int
    value: float
    interval: tuple[float, float] | None


def bootstrap(count: int, statistic: Callable[[NDArray[np.int64]], Numbers]) -> Estimate:
    """Return a statistic with its 95 % percentile bootstrap interval over photos.

    `statistic` maps [draws, count] places of photos to [draws].
    """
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
    """Return first minus second, with a paired interval over the photos that both have."""
    if not (photos := sorted(first.keys() & second.keys())):
        return None
    a, b = (np.array([scores[photo] for photo in photos]) for scores in (first, second))
    return bootstrap(len(photos), lambda at: _middle(a[at], median) - _middle(b[at], median))


def _middle(values: Numbers, median: bool) -> Numbers:
    found: Numbers = np.median(values, axis=-1) if median else values.mean(axis=-1)
    return found


def welch(first: ArrayLike, second: ArrayLike) -> float:
    """Return Welch's two-sided p-value, or 1 where the test is undefined."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about constant sides
        p = float(stats.ttest_ind(first, second, equal_var=False).pvalue)
    is_constant = np.ptp(np.append(first, second)) == 0
    return 1.0 if np.isnan(p) or is_constant else p


def holm(p_values: Sequence[float]) -> list[float]:
    """Return the p-values after Holm's correction, in the order given."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values, np.float64)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return [float(p) for p in adjusted]


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    """Return Pearson's r, or NaN if either side is constant."""
    pair = np.array([first, second], np.float64)
    return float(np.asarray(np.corrcoef(pair))[0, 1]) if np.ptp(pair, axis=1).all() else np.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(*(stats.rankdata(np.asarray(side, np.float64)) for side in (first, second)))


def cliffs_delta(first: ArrayLike, second: ArrayLike) -> Numbers:
    """Return Cliff's delta, (#{a > b} - #{a < b}) / (Na Nb), along the last axis."""
    pairs = np.shape(first)[-1] * np.shape(second)[-1]
    wins = stats.mannwhitneyu(first, second, axis=-1, method="asymptotic").statistic
    return np.asarray((2 * wins - pairs) / pairs)


def gini(values: Tensor) -> float:
    """Return the mean Gini index along the last axis. A row of zeros counts as 0."""
    ordered, count = values.double().sort().values, values.shape[-1]
    weights = 2 * torch.arange(1, count + 1).to(ordered) - count - 1
    return float((ordered @ weights / (count * ordered.sum(dim=-1)).clamp_min(1e-300)).mean())
