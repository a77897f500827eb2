"""Welch's t-test, and Holm's correction for running many."""

import warnings
from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import ttest_ind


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
