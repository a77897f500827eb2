"""Cross-validation folds that keep near-duplicates, and one patient's photos, together."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import option
from tokencx_worker.validation.duplicates import Indices, merged

FOLDS = 5


def check_split_by(dataset: Dataset, split_by: str | None, keyword: str = "split_by") -> None:
    """Raise unless `split_by` is None or names a metadata column. `keyword` is its option."""
    if split_by is not None and split_by not in dataset.columns:
        columns = ", ".join(map(repr, dataset.columns))
        raise dataset.refusal(
            f"{option(keyword)} names the column {split_by!r}, which {dataset} does not have; "
            + (f"use one of {columns}." if columns else f"give a table with {option('groups')}.")
        )


def holdout_groups(entries: Sequence[Entry], duplicates: Indices, split_by: str | None) -> Indices:
    """Return a group number for each photo. A group is always held out as a whole.

    Args:
        entries: The photos.
        duplicates: Their `near_duplicate_groups`.
        split_by: A metadata column. Photos with the same value in it are in one group, and a
            photo with an empty cell joins no other.
    """
    if split_by is None:
        return duplicates
    numbers: dict[object, int] = {}
    values = (entry.metadata.get(split_by, entry) for entry in entries)
    return merged(duplicates, np.array([numbers.setdefault(v, len(numbers)) for v in values]))


def assign_folds(strata: ArrayLike, groups: Indices, seed: int = 0, count: int = FOLDS) -> Indices:
    """Return each photo's fold, from 0 to `count` - 1, with every stratum spread evenly.

    Groups are dealt out, the largest first, each to the fold that so far has the fewest photos of
    the group's strata. scikit-learn's `StratifiedGroupKFold` does the same, but takes time in
    proportion to groups times classes.

    Args:
        strata: For each photo, its class, or any other value that the folds should share evenly.
        groups: For each photo, its number from `holdout_groups`.
        seed: It orders the groups of one size.
        count: The number of folds. With fewer groups than this, some folds stay empty.
    """
    kinds = np.unique(strata, return_inverse=True)[1]
    order = np.argsort(groups, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(groups[order])) + 1)
    parts = [parts[at] for at in np.random.default_rng(seed).permutation(len(parts))]
    filled, sizes = np.zeros((count, kinds.max() + 1)), np.zeros(count)
    share, folds = 1 / np.bincount(kinds), np.empty(len(groups), np.intp)
    for part in sorted(parts, key=lambda part: -len(part)):
        own = kinds[part]
        fold = folds[part] = np.lexsort((sizes, filled[:, own] @ share[own]))[0]
        np.add.at(filled[fold], own, 1)
        sizes[fold] += len(part)
    return folds


def can_be_held_out(classes: Indices, folds: Indices) -> np.ndarray:
    """Return, for each photo, whether another fold has photos of its class to learn from."""
    cells = np.zeros((classes.max() + 1, folds.max() + 1), bool)
    cells[classes, folds] = True
    return np.asarray(cells.sum(axis=1)[classes] > 1)
