"""The rows that remedies learn from and are scored on, and the choice among the remedies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from scipy import special
from torch import Tensor

from tokencx_core.schemas.repair import RemedyName
from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.validation.duplicates import Indices

HELD_OUT = -1  # the fold of photos that nothing ever learns from
MIN_AGAINST = 5  # real counter-examples, to balance groups by or to judge by
_PRIOR_PHOTOS = 3  # how many real photos a group's edited photos, or similar groups, count for
_LEAD = 0.25  # half the standard deviation of one photo's outcome
_CHUNK = 4096  # rows, whose logits are in memory at once
_BANDWIDTH = 0.7  # of the smoothed accuracy, in standard deviations of the margins


@dataclass(frozen=True)
class Examples:
    """The surveyed photos in their order, and then the edited photos.

    Attributes:
        labels: Each row's classes.
        classes: The one class by which it is grouped. A photo of no class has the class count.
        groups: Its group, counted from 0. Photos in no group form one of their own.
        is_against: It goes against the shortcut.
        versions: Its index in `VERSIONS`, which is 0 for a real photo.
        folds: Its fold, or `HELD_OUT`.
        donor_folds: The fold of the photo that was pasted on it, or else its own.
        class_count: How many classes the model has.
        is_multi_label: Each class is judged on its own.
    """

    labels: Sequence[tuple[int, ...]]
    classes: Indices
    groups: Indices
    is_against: Flags
    versions: Indices
    folds: Indices
    donor_folds: Indices
    class_count: int
    is_multi_label: bool = False

    @cached_property
    def is_real(self) -> Flags:
        return np.asarray(self.versions == 0)

    @cached_property
    def is_training(self) -> Flags:
        return np.asarray(self.folds != HELD_OUT)

    @cached_property
    def cells(self) -> Indices:
        """A number for each pair of a class and a group."""
        pairs = self.classes * (self.groups.max() + 1) + self.groups
        return np.asarray(np.unique(pairs, return_inverse=True)[1])

    @cached_property
    def known(self) -> Indices:
        """The classes with training photos in two folds, so that every fit has some."""
        rows = np.flatnonzero(self.is_training & self.is_real).tolist()
        pairs = {(at, self.folds[row]) for row in rows for at in self.labels[row]}
        return np.flatnonzero(np.bincount([at for at, _ in pairs]) > 1)

    @cached_property
    def training_folds(self) -> list[int]:
        return [int(fold) for fold in np.unique(self.folds[self.is_training])]

    @cached_property
    def can_be_balanced(self) -> bool:
        """Whether enough real training photos go against the shortcut to learn from them."""
        return bool((self.is_training & self.is_real & self.is_against).sum() >= MIN_AGAINST)

    def without(self, folds: Sequence[int]) -> Flags:
        """Return the training rows that hold no pixel of any photo of these folds."""
        is_touched = np.isin(self.folds, folds) | np.isin(self.donor_folds, folds)
        return np.asarray(self.is_training & ~is_touched)

    def targets(self, rows: Indices) -> Flags:
        """Return bool [rows, classes]."""
        found = np.zeros((len(rows), self.class_count), bool)
        for own, row in zip(found, rows, strict=True):
            own[[*self.labels[row]]] = True
        return found

    def margins(self, rows: Indices, logits: Floats) -> Floats:
        """Return how far each row is from being wrong. It is positive exactly if it is right."""
        targets = self.targets(rows)
        if self.is_multi_label:
            return np.asarray(np.where(targets, logits, -logits)[:, self.known].min(axis=1))
        own, rivals = (np.where(side, logits, -np.inf).max(axis=1) for side in (targets, ~targets))
        return np.asarray(own - rivals)

    def weights(self, used: Flags, edited_share: float = 0) -> NDArray[np.float64]:
        """Return weights with the same total for each class, and within it for each group.

        A group of very few photos gets less, so that one photo cannot decide. Edited photos are
        balanced apart, by class and version, so that no trace of the editing predicts a class.

        Args:
            used: The rows that may have a weight.
            edited_share: The share of the total weight that edited photos get.
        """
        used = used & (np.isin(self.classes, self.known) | self.is_multi_label)
        real, edited = used & self.is_real, used & ~self.is_real
        sizes = np.bincount(self.cells, real)[self.cells]
        found = _balanced(real / (sizes + 1), self.classes)
        if edited_share and edited.any():
            extra = _balanced(edited.astype(float), 3 * self.classes + self.versions)
            found = (1 - edited_share) * found + edited_share * extra
        return np.asarray(found * real.sum())


@dataclass(frozen=True)
class Candidate:
    """One setting of a remedy.

    Attributes:
        margins: Each training row's margin under a model that did not learn from it.
        fit: Fits it to all training rows. It returns the new parameters by name, and the margins
            of the `HELD_OUT` rows.
        is_default: It is the remedy's usual setting, which another must beat clearly.
    """

    remedy: RemedyName
    description: str
    margins: Floats
    fit: Callable[[], tuple[dict[str, Tensor], Floats]]
    is_default: bool = True


def in_chunks(rows: Indices) -> list[Indices]:
    """Split rows, so that the logits of a large dataset need not be in memory at once."""
    return np.array_split(rows, len(rows) // _CHUNK + 1)


def score(examples: Examples, margins: Floats, used: Flags) -> float:
    """Return the mean of the worst group's and the average group's smoothed accuracy.

    Counter-examples are few, so their plain accuracy moves in large steps and is noisy. Here a
    photo near the boundary counts in part. Edited photos count for only a few real ones, so they
    decide only in groups that have next to none.
    """
    cells, own, is_real = examples.cells[used], margins[used], examples.is_real[used]
    sizes = np.bincount(cells)
    spread = np.std(own - (np.bincount(cells, own) / sizes.clip(min=1))[cells]) + 1e-9
    right = special.ndtr(own / (_BANDWIDTH * spread))
    real, edited = np.bincount(cells, is_real), np.bincount(cells, ~is_real)
    is_against = np.bincount(cells, examples.is_against[used]) > 0
    sums = np.bincount(cells, right * is_real)
    pooled = [sums[side].sum() / max(real[side].sum(), 1) for side in (~is_against, is_against)]
    on_edited = np.bincount(cells, right * ~is_real) / edited.clip(min=1)
    prior = np.where(edited > 0, on_edited, np.where(is_against, pooled[1], pooled[0]))
    accuracy = ((sums + _PRIOR_PHOTOS * prior) / (real + _PRIOR_PHOTOS))[sizes > 0]
    return float(accuracy.min() + accuracy.mean()) / 2


def best_of(examples: Examples, candidates: Sequence[Candidate], used: Flags) -> Candidate:
    """Return the candidate with the highest `score` on these rows.

    With few counter-examples the best of many settings is mostly the luckiest. So a setting other
    than a default must lead by about half a standard error.
    """
    lead = _LEAD / np.sqrt((used & examples.is_against).sum() + 1)
    return max(candidates, key=lambda c: score(examples, c.margins, used) + lead * c.is_default)


def margins_of_selection(examples: Examples, candidates: Sequence[Candidate]) -> Floats:
    """Return each fold's margins under the candidate that is best on the other folds.

    The best candidate's own margins would be flattered by the choice. These are not, so they
    estimate the whole procedure (compare Tsamardinos and others, Machine Learning 107, 2018).
    """
    found = np.zeros(len(examples.folds), np.float32)
    for fold in examples.training_folds:
        is_own = examples.folds == fold
        found[is_own] = best_of(examples, candidates, examples.without([fold])).margins[is_own]
    return found


def _balanced(weights: NDArray[np.float64], kinds: Indices) -> NDArray[np.float64]:
    """Scale the weights to a total of 1, with the same total for each kind that has any."""
    totals = np.bincount(kinds, weights)
    return np.asarray(weights / np.where(totals, totals, 1)[kinds] / np.count_nonzero(totals))
