"""Tests, correlations and effect sizes that the research commands share."""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from scipy.stats import mannwhitneyu, rankdata, ttest_ind
from torch import Tensor


def welch(first: ArrayLike, second: ArrayLike) -> float:
    """The two-sided p-value. It is 1 where a side has under two values, or all are the same."""
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):  # about constant sides
        p = float(ttest_ind(first, second, equal_var=False).pvalue)
    is_constant = np.ptp(np.append(first, second)) == 0
    return 1.0 if np.isnan(p) or is_constant else p


def holm(p_values: Sequence[float]) -> list[float]:
    """Adjusted p-values, in the order given."""
    order = np.argsort(p_values)
    scaled = np.asarray(p_values, np.float64)[order] * np.arange(len(order), 0, -1)
    adjusted = np.empty(len(order))
    adjusted[order] = np.maximum.accumulate(scaled).clip(max=1)
    return [float(p) for p in adjusted]


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    """NaN if either is constant."""
    pair = np.array([first, second], np.float64)
    return float(np.asarray(np.corrcoef(pair))[0, 1]) if np.ptp(pair, axis=1).all() else np.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(*(rankdata(np.asarray(side, np.float64)) for side in (first, second)))


def cliffs_delta(first: ArrayLike, second: ArrayLike) -> NDArray[np.float64]:
    """(#{a > b} - #{a < b}) / (Na Nb), over all pairs along the last axis. From -1 to 1."""
    pairs = np.shape(first)[-1] * np.shape(second)[-1]
    wins = mannwhitneyu(first, second, axis=-1, method="asymptotic").statistic
    return np.asarray((2 * wins - pairs) / pairs)


def gini(values: Tensor) -> float:
    """The Gini index along the last axis, averaged. All zeros count as 0."""
    ordered, count = values.double().sort().values, values.shape[-1]
    weights = 2 * torch.arange(1, count + 1).to(ordered) - count - 1
    return float((ordered @ weights / (count * ordered.sum(dim=-1)).clamp_min(1e-300)).mean())
