"""Drift: how a second set of photos differs from the audited one. Neither needs labels.

Every test compares the prevalence of a *trait*, such as being blurry or showing a concept, in the
two sets. Each kind of trait gets an equal part of the significance level, and Holm's correction
shares that part among its tests, so that a thousand classes do not drown the other kinds.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokencx_core.datasets import Dataset
from tokencx_core.schemas.audit import DriftKind, Rate
from tokencx_worker.features.audit.predictions import NO_LABEL, Flags, Predictions
from tokencx_worker.features.audit.properties import IMAGE_PROPERTIES
from tokencx_worker.features.audit.slices import FoundSlice
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.features.audit.suspects import Candidate
from tokencx_worker.features.statistics import holm
from tokencx_worker.validation import two_samples
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate

SIGNIFICANCE = 0.01  # over all tests together. It is strict, since a gate may run every day.
MIN_PHOTOS = 30  # in each set, to rule drift out
EXTREME, UNFAMILIAR = 0.1, 0.05  # the share of the audited photos that lie beyond each threshold
_MIN_SHIFT, _MIN_SHIFT_IN_CLASS = 0.05, 0.3
_MIN_SHIFT_OF_COPIES = _MIN_SHIFT_IF_MEMORIZED = 0.2
_MIN_FOR_DISTANCES, _MAX_FOR_DISTANCES = 5, 1000  # photos of each set
_ONLY_RISES = "unfamiliar", "duplicates", "overall"


@dataclass(frozen=True, eq=False)
class Trait:
    """Something that a photo has or lacks.

    Attributes:
        kind: The family of tests that it belongs to.
        rows: The photos that are counted, of both sets.
        scores: One for each of `rows`. A photo has the trait if this is positive, and the higher,
            the more clearly.
        subject: The predicted class, the candidate's index, a property's word, or the slice's
            index with "side" or "against".
        class_id: The class within which it is counted, if not among all photos.
        min_shift: The least change of its prevalence that is reported.
        p_value: That of its own test. The default is Fisher's test of the two prevalences.
    """

    kind: DriftKind
    rows: Indices
    scores: NDArray[np.floating]
    subject: Any = None
    class_id: int | None = None
    min_shift: float = _MIN_SHIFT
    p_value: float | None = None


@dataclass(frozen=True)
class FoundShift:
    trait: Trait
    before: Rate
    after: Rate
    p_value: float  # corrected

    @property
    def rise(self) -> float:
        return self.after.value - self.before.value


@dataclass(frozen=True, eq=False)
class TwoSets:
    """The surveyed photos of both sets.

    Attributes:
        is_second: For each photo, whether it is of the second set.
        is_counted: The `representative` photos.
        duplicates: For each photo, its group of near-duplicates.
        groups: The same, merged with the groups of `split_by`.
    """

    survey: Survey
    predictions: Predictions
    is_second: Flags
    is_counted: Flags
    duplicates: Indices
    groups: Indices
    seed: int

    @cached_property
    def rows(self) -> Indices:
        return np.arange(len(self.is_second))

    @cached_property
    def is_tested(self) -> Flags:
        """One photo of each group in each set, since the tests assume independent photos."""
        return self.one_of_each(self.groups)

    @property
    def sizes(self) -> list[int]:
        return [*map(int, np.bincount(self.is_second[self.is_tested], minlength=2))]

    def one_of_each(self, groups: Indices) -> Flags:
        order = np.random.default_rng(self.seed).permutation(self.rows[self.is_counted])
        first = np.unique((2 * groups + self.is_second)[order], return_index=True)[1]
        return np.isin(self.rows, order[first])

    @cached_property
    def has_labels(self) -> bool:
        """Whether nearly all photos of both sets have a label."""
        is_labelled = self.predictions.label != NO_LABEL
        return all(is_labelled[self.is_second == side].mean() >= 0.9 for side in (False, True))

    @cached_property
    def classes(self) -> Indices:
        """The labels, or else the predictions. A mix of both would turn errors into drift."""
        return self.predictions.label if self.has_labels else self.predictions.predicted

    @property
    def is_memorized(self) -> bool:
        """Whether the network may have been tuned on some photos, which changes their features."""
        return bool(self.predictions.is_training.any() and not self.predictions.is_head_only)

    @property
    def min_shift_of_predictions(self) -> float:
        """A model makes no errors on memorized photos, which alone moves its predictions a bit."""
        return _MIN_SHIFT_IF_MEMORIZED if self.is_memorized else _MIN_SHIFT


def representative(photos: Sequence[Surveyed], sampled: Sequence[Dataset], seed: int) -> Flags:
    """Return photos whose classes have the proportions that they have in their whole dataset.

    A limit on the photos of each class evens the classes out, which would pass for drift.
    `sampled` holds both datasets if there was such a limit, and is empty otherwise.
    """
    is_counted = np.ones(len(photos), bool)
    for is_second, dataset in enumerate(sampled):
        totals, rows = Counter(entry.class_id for entry in dataset.entries), defaultdict(list)
        for row in np.random.default_rng(seed).permutation(len(photos)).tolist():
            if photos[row].is_against == is_second:
                rows[photos[row].entry.class_id].append(row)
        share = min(len(own) / totals[class_id] for class_id, own in rows.items())
        for class_id, own in rows.items():
            is_counted[own[round(share * totals[class_id]) :]] = False
    return is_counted


def find_shifts(
    sets: TwoSets, slices: Sequence[FoundSlice], candidates: Sequence[Candidate]
) -> tuple[list[FoundShift], int]:
    """Return the significant shifts, the largest first, and the number of tests."""
    families: dict[DriftKind, list[tuple[Trait, list[Flags]]]] = defaultdict(list)
    for trait in (
        *_classes(sets),
        *_slices(sets, slices),
        *_concepts(sets, candidates),
        *_properties(sets),
        *_distances(sets),
        _duplicates(sets),
    ):
        tested = _sides(
            trait, sets, sets.is_counted if trait.kind == "duplicates" else sets.is_tested
        )
        if all(map(len, tested)) and any(map(np.any, tested)):
            families[trait.kind].append((trait, tested))
    shifts = [one for own in families.values() for one in _shifts(own, sets, len(families))]
    return sorted(shifts, key=lambda shift: -abs(shift.rise)), sum(map(len, families.values()))


def _sides(trait: Trait, sets: TwoSets, is_counted: Flags) -> list[Flags]:
    """Return, for each set, which of its counted photos have the trait."""
    is_second, is_counted = sets.is_second[trait.rows], is_counted[trait.rows]
    return [trait.scores[is_counted & side] > 0 for side in (~is_second, is_second)]


def _shifts(
    family: Sequence[tuple[Trait, list[Flags]]], sets: TwoSets, families: int
) -> Iterator[FoundShift]:
    exact = two_samples.fisher(
        [[*map(np.sum, tested)] for _, tested in family],
        [[*map(len, tested)] for _, tested in family],
    )
    p_values = holm([trait.p_value or p for (trait, _), p in zip(family, exact, strict=True)])
    for (trait, tested), p in zip(family, p_values, strict=True):
        if p * families > SIGNIFICANCE:
            continue
        before, after = map(rate, _sides(trait, sets, sets.is_counted))
        assert before and after
        is_rise = trait.kind in _ONLY_RISES or tested[1].mean() > tested[0].mean()
        if (after.value - before.value) * (1 if is_rise else -1) >= trait.min_shift:
            yield FoundShift(trait, before, after, p * families)


def _classes(sets: TwoSets) -> Iterator[Trait]:
    """The mix of predicted classes. Of two classes, one tells all."""
    predicted = sets.predictions.predicted
    present = np.unique(predicted).tolist()
    for class_id in present[1:] if len(present) == 2 else present:
        logits = sets.survey.logits[:, class_id]
        scores = (logits - logits.min() + 1) * (predicted == class_id)
        yield Trait("class", sets.rows, scores, class_id, min_shift=sets.min_shift_of_predictions)


def _slices(sets: TwoSets, slices: Sequence[FoundSlice]) -> Iterator[Trait]:
    """How common each slice's rarer side is, and how often a photo's class goes against it."""
    for index, found in enumerate(slices):
        if found.partition.source == "column":  # the second set need not have that column
            continue
        scores = found.partition.scores
        yield Trait("slice", sets.rows, scores, (index, "side"))
        rows = sets.rows[np.isin(sets.classes, found.classes)]
        against = scores[rows] * np.where(found.goes_first[sets.classes[rows]], -1, 1)
        least = _MIN_SHIFT if sets.has_labels else sets.min_shift_of_predictions
        yield Trait("slice", rows, against, (index, "against"), min_shift=least)


def _concepts(sets: TwoSets, candidates: Sequence[Candidate]) -> Iterator[Trait]:
    """A concept can also move from one class to another, at the same overall prevalence."""
    by_class = {at: sets.rows[sets.classes == at] for at in np.unique(sets.classes).tolist()}
    for index, one in enumerate(candidates):
        scores = np.zeros(len(sets.rows), np.float32)
        scores[[photo.row for photo in one.shown]] = [*one.shown.values()]
        yield Trait("concept", sets.rows, scores, index)
        for class_id in sets.survey.neighbourhood(one.group.class_id):
            if len(by_class) > 1 and (rows := by_class.get(class_id)) is not None:
                yield Trait("concept", rows, scores[rows], index, class_id, _MIN_SHIFT_IN_CLASS)


def _properties(sets: TwoSets) -> Iterator[Trait]:
    """Only properties of the pixels count, since the model never sees a file's size or format."""
    for prop, values in zip(IMAGE_PROPERTIES, sets.survey.properties.T, strict=False):
        for word, signed in ((prop.low, -values), (prop.high, values)):
            yield Trait("property", sets.rows, _beyond(signed, sets, sets.rows, EXTREME), word)


def _distances(sets: TwoSets) -> Iterator[Trait]:
    """Photos that are far from all audited ones, and a test of the whole distribution."""
    if min(sets.sizes) < _MIN_FOR_DISTANCES:
        return
    drawn = np.random.default_rng(sets.seed).permutation(sets.rows[sets.is_tested])
    sides = (drawn[sets.is_second[drawn] == side] for side in (False, True))
    rows = np.concatenate([own[:_MAX_FOR_DISTANCES] for own in sides])
    survey, is_second = sets.survey, sets.is_second[rows]
    views = [survey.features, survey.appearance][: 0 if sets.is_memorized else 2]
    views = [two_samples.standardized(view[rows]) for view in (*views, survey.statistics)]
    novelty = two_samples.novelty(views[0], is_second)
    yield Trait("unfamiliar", rows, _beyond(novelty, sets, rows, UNFAMILIAR))
    p_value, witness = two_samples.kernel_test(views, is_second, sets.seed)
    yield Trait("overall", rows, witness, p_value=p_value)


def _duplicates(sets: TwoSets) -> Trait:
    """The other tests count the frames of a frozen camera as one photo, so this one counts all."""
    scores = np.bincount(sets.duplicates)[sets.duplicates] * ~sets.one_of_each(sets.duplicates)
    return Trait("duplicates", sets.rows, scores.astype(float), min_shift=_MIN_SHIFT_OF_COPIES)


def _beyond(
    values: NDArray[np.floating], sets: TwoSets, rows: Indices, share: float
) -> NDArray[np.floating]:
    """Return how far each value lies above all but `share` of the audited photos' values."""
    audited = values[(sets.is_counted & ~sets.is_second)[rows]]
    return np.asarray(values - np.quantile(audited, 1 - share))
