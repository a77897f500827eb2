"""Rank transfer: whether the methods that do well on one model do well on another."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokencx_worker.features.evaluate.contenders import BASELINES
from tokencx_worker.features.evaluate.reporting.columns import COLUMNS
from tokencx_worker.features.statistics import ByPhoto, Numbers, bootstrap, spearman

_LEAST_METHODS = 3
ByMethod = Mapping[str, ByPhoto]


def rank_transfer(runs: Sequence[tuple[str, Mapping[str, ByMethod]]]) -> dict[str, Any]:
    """For each score, Spearman's r between each two models' rankings, and its mean."""
    transfer = {}
    for name, column in COLUMNS.items():
        pairs = [
            {"models": [one, other], **found}
            for (one, first), (other, second) in combinations(runs, 2)
            if column.better and (found := _pair(first[name], second[name], column.median))
        ]
        if pairs:
            transfer[name] = {"mean": float(np.mean([p["value"] for p in pairs])), "pairs": pairs}
    return transfer


def _pair(first: ByMethod, second: ByMethod, median: bool) -> dict[str, Any] | None:
    """All are ranked on the same photos. A method that has under half of them is left out."""
    shared = {m: first[m].keys() & second[m].keys() for m in first if m in second}
    shared = {m: photos for m, photos in shared.items() if photos and m not in BASELINES}
    most = max(map(len, shared.values()), default=0)
    methods = [m for m, photos in shared.items() if 2 * len(photos) >= most]
    if len(methods) < _LEAST_METHODS:
        return None
    if not (photos := sorted(set.intersection(*(shared[m] for m in methods)))):
        return None
    values = np.array([[[run[m][p] for p in photos] for m in methods] for run in (first, second)])
    middle = np.median if median else np.mean

    def agreement(draws: NDArray[np.int64]) -> Numbers:
        return np.array([spearman(*middle(values[..., places], axis=-1)) for places in draws])

    found = bootstrap(len(photos), agreement)
    return None if np.isnan(found.value) else {"methods": methods, **asdict(found)}
