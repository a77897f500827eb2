"""Removes the part of a shortcut that is left in a head after it was fitted to balanced groups.

A head memorizes its few counter-examples, so it looks even-handed on its training photos while new
photos still get a higher logit in one group than in another. Held-out logits show that offset. It
is subtracted with a linear detector of the groups, so the result is still one linear layer.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.predictions import Flags
from tokencx_worker.features.repair.examples import Examples, in_chunks
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.linear_heads import Head, fit_logistic

HeadsByFold = Mapping[int, Head]  # each was fitted without the fold that is its key

_INVERSE_PENALTY = 0.1  # of the detector
_WEAKEST = 0.05  # of the detector's best direction: a weaker one would only add noise


@dataclass(frozen=True, eq=False)
class GroupOffsets:
    """Corrects heads that have a row for each of `examples.known`. Only real photos are used."""

    examples: Examples
    features: Floats

    def removed(self, heads: HeadsByFold, fold: int | None = None) -> Head:
        """Return a head whose mean logits within a class are nearly the same in every group.

        An offset that is measured on n counter-examples is uncertain by about 1 / sqrt(n) of its
        size. That part is left, since removing too much would cost the far more numerous others.

        Args:
            heads: The cross-fitted heads.
            fold: Correct this fold's head, by the photos of the other folds. With None, correct
                the mean of the heads, by all photos.
        """
        used = self.examples.without([] if fold is None else [fold]) & self.examples.is_real
        of_detectors, of_heads = (self._covariance(own, used) for own in (self._detectors, heads))
        shares = np.linalg.lstsq(of_detectors, of_heads, rcond=_WEAKEST)[0].T  # [classes, groups]
        shares *= 1 - 1 / np.sqrt(max((used & self.examples.is_against).sum(), 1))
        even = {
            at: Head(*(a - shares @ b for a, b in zip(head, self._detectors[at], strict=True)))
            for at, head in heads.items()
        }
        weight, bias = mean_head(even) if fold is None else even[fold]
        return Head(weight, (bias - self._thresholds(even, used)).astype(np.float32))

    @cached_property
    def _detectors(self) -> dict[int, Head]:
        """Heads that tell the groups apart. All give 0 to the mean photo, whatever they lack."""
        examples, found = self.examples, {}
        rows = np.flatnonzero(examples.is_real & examples.is_training)
        mean = sum(self.features[own].sum(axis=0) for own in in_chunks(rows)) / len(rows)
        for fold in examples.training_folds:
            weights = examples.weights(examples.without([fold]))
            weight = fit_logistic(self.features, examples.groups, weights, _INVERSE_PENALTY).weight
            found[fold] = Head(weight, -weight @ mean)
        return found

    def _covariance(self, heads: HeadsByFold, used: Flags) -> Floats:
        """Return [groups, outputs]: how held-out logits vary with the group, within a class."""
        classes, groups = self.examples.classes, self.examples.groups
        counts = np.zeros((classes.max() + 1, groups.max() + 1))
        np.add.at(counts, (classes[used], groups[used]), 1)
        sizes, total = counts.sum(axis=1, keepdims=True).clip(min=1), np.zeros(())
        for rows, logits in self._held_out(heads, used):
            own = classes[rows]
            centred = (groups[rows, None] == np.arange(counts.shape[1])) - counts[own] / sizes[own]
            total = total + (centred / sizes[own]).T @ logits
        return np.asarray(total, np.float32)

    def _thresholds(self, heads: HeadsByFold, used: Flags) -> Floats:
        """Return the biases to subtract, so that each boundary lies midway between its classes.

        For a softmax this is the least-squares solution over all pairs of classes.
        """
        examples, weights = self.examples, self.examples.weights(used)
        sums, totals = np.zeros((2, 2, len(examples.known)))
        for rows, logits in self._held_out(heads, used):
            own = examples.targets(rows)[:, examples.known]
            sides = np.stack([own, ~own | (not examples.is_multi_label)]) * weights[rows, None]
            sums += (sides * logits).sum(axis=1)
            totals += sides.sum(axis=1)
        return np.asarray((sums / totals.clip(min=1e-9)).mean(axis=0) * totals.all(axis=0))

    def _held_out(self, heads: HeadsByFold, used: Flags) -> Iterator[tuple[Indices, Floats]]:
        for fold, head in heads.items():
            for rows in in_chunks(np.flatnonzero(used & (self.examples.folds == fold))):
                yield rows, head.logits(self.features[rows])


def mean_head(heads: HeadsByFold) -> Head:
    """Return the head whose logits are the mean of these heads' logits."""
    return Head(*(np.mean(parts, axis=0) for parts in zip(*heads.values(), strict=True)))
