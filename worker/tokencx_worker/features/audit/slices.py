"""Slices: shortcuts that have no location, such as a style, a scanner, a tint or the scenery.

Each class goes with the side of a `Partition` on which the model gives that class. The evidence is
the accuracy on the photos that go against this, compared within each class with the accuracy on
those that go with it.

A drop in accuracy is not enough. Classes differ in colour and texture by nature, and the hard
photos of any class look like another one. But those lie near the border between the classes, in
one continuous cloud. Two sources or styles form two separate clusters, and a photo that goes
against them is as typical of its cluster as any other. Only that makes a slice strong.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np
from scipy import stats

from tokencx_core.schemas.audit import Rate, Strength
from tokencx_core.tasks import Floats
from tokencx_worker.features.audit import interventions
from tokencx_worker.features.audit.metadata import Groupings
from tokencx_worker.features.audit.partitions import (
    Partition,
    Scores,
    auc,
    category_partitions,
    clusterings,
    predictability,
    property_partitions,
    surroundings_partitions,
)
from tokencx_worker.features.audit.predictions import Flags, Predictions
from tokencx_worker.features.audit.properties import file_format
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate, stratified_gap

MIN_PER_CLASS = 10
_MAX_CLASSES = 24

_FAR_APART, _SEPARATE, _NEARLY_SEPARATE = 6, 4.5, 3.5  # see `Partition.separation`
_HIGH_TYPICALITY, _MIN_TYPICALITY = 0.7, 0.55
_MIN_AGAINST, _MIN_ERRORS = 5, 4
_LARGE_GAP, _NOTABLE_GAP, _CLEAR_GAP, _SMALL_GAP = 0.3, 0.25, 0.2, 0.15  # in accuracy
_SURE_GAP = 0.4  # the least gap that makes up for kinds that are only nearly separate
_SIGNIFICANT, _MAX_P_VALUE = 3.0, 0.001  # strict, since some dozens of partitions are tried
_SUGGESTIVE_P_VALUE = 0.01
_MAX_WRONG_LABELS = 0.2  # the share of photos beyond which wrong labels are no likely cause
_CONFOUNDED, _ASSOCIATED = 0.8, 0.5  # differences between two classes' shares of one kind
_LOW_LEVEL_AUC = 0.97
_MIN_KEPT = 0.4  # beyond chance, of the photos that keep their class with the middle hidden
_SAME = 0.6  # the correlation from which two partitions are one finding
_INSIDE = 0.7  # or the share of one's smaller kind that lies in the other's
_MAX_SLICES, _MAX_SURROUNDINGS = 3, 10

# Why a slice has its strength.
Reason = Literal[
    "fails_against",  # the kinds are separate, and the model fails against them
    "small_gap",  # the kinds are separate, and the model does somewhat worse against them
    "few_errors",  # the model does worse against it, but by too few errors to be sure
    "gradual",  # the model fails against it, but the kinds blend into each other
    "maybe_labels",  # the photos against it could simply have wrong labels
    "maybe_held_out",  # the model fails only when cross-fitted, on photos of unknown origin
    "untested",  # too few photos go against it to tell
    "memorized",  # the photos against it are training photos, which the model may know by heart
    "holds",  # the model does well against it
]


@dataclass(frozen=True, eq=False)
class FoundSlice:
    """A partition, with how the model's predictions follow it.

    Attributes:
        rows: The photos that it was tested on.
        goes_first: For each class of the model, whether it goes with side 0.
        without_middle: For surroundings, how often the class's photos keep it with the middle
            hidden, and how often other classes' photos then take it.
    """

    partition: Partition
    predictions: Predictions
    rows: Indices
    goes_first: Flags
    strength: Strength = "weak"
    reason: Reason = "holds"
    without_middle: tuple[Rate, Rate] | None = None

    @cached_property
    def is_first(self) -> Flags:
        """Like the other arrays, it has one value for each of `rows`."""
        return self.partition.is_first[self.rows]

    @cached_property
    def classes(self) -> Indices:
        return self.predictions.label[self.rows]

    @cached_property
    def is_right(self) -> Flags:
        return self.predictions.is_right[self.rows]

    @cached_property
    def is_against(self) -> Flags:
        return np.asarray(self.is_first != self.goes_first[self.classes])

    @cached_property
    def typicality(self) -> Scores:
        """0 halfway between the two kinds, and 1 at the median of the photo's own kind."""
        scores = self.partition.scores[self.rows]
        first, second = np.median(scores[self.is_first]), np.median(scores[~self.is_first])
        return np.where(self.is_first, 2, -2) * (scores - (first + second) / 2) / (first - second)

    @cached_property
    def association(self) -> float:
        """The largest difference between two classes' shares of photos on side 0."""
        shares = [self.is_first[self.classes == at].mean() for at in np.unique(self.classes)]
        return float(np.ptp(shares))

    @cached_property
    def against(self) -> Indices:
        """The rows that go against it, the likeliest first: typical of their kind, and wrong."""
        margins = self.predictions.margin[self.rows]
        wrongness = -margins / (np.median(np.abs(margins)) + 1e-9)
        order = np.argsort(-self.typicality.clip(max=1) - wrongness.clip(-1, 1) / 2, kind="stable")
        return self.rows[order[self.is_against[order]]]

    @cached_property
    def significance(self) -> float:
        gap, error = self.gap()
        return gap / error

    def gap(self, against: Flags | None = None) -> tuple[float, float]:
        """Return the accuracy with it less that against it, and that figure's standard error."""
        against = self.is_against if against is None else against
        return stratified_gap(self.is_right, self.classes, ~self.is_against, against) or (0.0, 1.0)

    def p_value(self) -> float:
        """Return the chance of so many errors against it, by Fisher's test within each class."""
        chances = np.ones(1)
        for class_id in np.unique(self.classes):
            is_own = self.classes == class_id
            sizes = is_own.sum(), (is_own & ~self.is_right).sum(), (is_own & self.is_against).sum()
            chances = np.convolve(chances, stats.hypergeom.pmf(range(min(sizes) + 1), *sizes))
        return float(chances[(self.is_against & ~self.is_right).sum() :].sum())


def testable_rows(predictions: Predictions, is_audited: Flags) -> Indices:
    """Return the labelled photos of the largest classes, or none unless two have enough photos."""
    label = predictions.label
    classes, counts = np.unique(label[is_audited & (label >= 0)], return_counts=True)
    largest = np.argsort(-counts, kind="stable")[:_MAX_CLASSES]
    chosen = classes[largest[counts[largest] >= MIN_PER_CLASS]]
    return np.flatnonzero(is_audited & np.isin(label, chosen if len(chosen) > 1 else []))


def search_slices(
    surveyed: Survey, predictions: Predictions, rows: Indices, columns: Groupings
) -> list[FoundSlice]:
    """Return the slices among the `testable_rows`, from every source of partitions."""
    classes, photos = predictions.label[rows], surveyed.photos

    def candidates() -> Iterator[Partition]:
        yield from clusterings(surveyed.appearance, rows, classes, is_low_level=False)
        yield from clusterings(surveyed.statistics, rows, classes, is_low_level=True)
        yield from property_partitions(surveyed.properties, rows, classes)
        formats = [file_format(photo.name) for photo in photos]
        yield from category_partitions("property", "file format", formats, rows)
        for name, cells in columns.items():
            yield from category_partitions("column", name, cells, rows)
        yield from surroundings_partitions(
            surveyed.surroundings, rows, classes, predictions.folds, surveyed.labels
        )

    @cache
    def without_middle() -> dict[int, list[int]]:
        by_class = {at: rows[classes == at] for at in np.unique(classes).tolist()}
        return interventions.hide_middle(
            surveyed, {at: [photos[row] for row in own] for at, own in by_class.items()}
        )

    def kept(class_id: int) -> tuple[Rate, Rate]:
        given = without_middle()
        own = rate(best == class_id for best in given[class_id])
        others = rate(best == class_id for at in given if at != class_id for best in given[at])
        assert own and others
        return own, others

    return find_slices(candidates(), predictions, rows, surveyed.statistics, kept)


def find_slices(
    partitions: Iterable[Partition],
    predictions: Predictions,
    rows: Indices,
    statistics: Floats,
    hide_middle: Callable[[int], tuple[Rate, Rate]],
) -> list[FoundSlice]:
    """Return the partitions that are worth a look, the strongest first, and each finding once.

    Args:
        partitions: The candidates. Of two that are equally good, the earlier one is kept.
        predictions: The held-out predictions.
        rows: The `testable_rows`.
        statistics: The colour and texture statistics of every surveyed photo.
        hide_middle: Measures `FoundSlice.without_middle` for a class.
    """
    candidates = [
        FoundSlice(partition, predictions, rows, _sides_of_classes(partition, predictions, rows))
        for partition in partitions
        if 0 < partition.is_first[rows].sum() < len(rows)
    ]
    graded = [_graded(one, candidates, statistics) for one in candidates]
    graded = [one for one in graded if one.strength != "weak" or _is_notable(one)]
    kept: list[FoundSlice] = []
    for one in sorted(graded, key=_rank):
        is_scenery = one.partition.source == "surroundings"
        peers = [
            other for other in kept if (other.partition.source == "surroundings") == is_scenery
        ]
        is_full = len(peers) >= (_MAX_SURROUNDINGS if is_scenery else _MAX_SLICES)
        if is_full or any(_repeats(one, other) for other in kept):
            continue
        if one.partition.class_id is not None:
            own, others = measured = hide_middle(one.partition.class_id)
            if own.value - others.value < _MIN_KEPT:
                continue
            one = replace(one, without_middle=measured)
        kept.append(one)
    return kept


def correlation(first: Flags, second: Flags) -> float:
    """Return the phi coefficient of two divisions of the same photos."""
    spread = first.std() * second.std()
    return float(((first & second).mean() - first.mean() * second.mean()) / spread) if spread else 0


def _repeats(one: FoundSlice, earlier: FoundSlice) -> bool:
    """Return whether a slice is nearly an earlier one, the extreme end of it, or its echo.

    Whatever correlates a little with a strong slice shows a gap too, so a gradual one adds nothing.
    """
    is_gradual = one.reason in ("gradual", "few_errors") and one.partition.source != "surroundings"
    if is_gradual and earlier.strength == "strong":
        return True
    own, other = (side if side.mean() < 0.5 else ~side for side in (one.is_first, earlier.is_first))
    is_inside = other[own].mean() >= _INSIDE and one.partition.source != "surroundings"
    return bool(is_inside or abs(correlation(own, other)) >= _SAME)


def _sides_of_classes(partition: Partition, predictions: Predictions, rows: Indices) -> Flags:
    """Give each class the side that its predictions favour.

    The labels would not do: in a balanced test set they favour neither side, and in production
    they may favour the opposite one.
    """
    label, is_first = predictions.label[rows], partition.is_first[rows]
    goes_first, classes = np.zeros(label.max() + 1, bool), np.unique(label)
    if partition.class_id is not None:
        goes_first[partition.class_id] = True
        return goes_first
    given = (is_first[predictions.predicted[rows] == at] for at in classes)
    shares = np.array([(own.sum() + is_first.mean()) / (len(own) + 1) for own in given])
    goes_first[classes] = shares > (shares.min() + shares.max()) / 2
    return goes_first


def _graded(one: FoundSlice, candidates: Sequence[FoundSlice], statistics: Floats) -> FoundSlice:
    partition, predictions = one.partition, one.predictions
    separation, (gap, error) = partition.separation or 0, one.gap()
    is_separate, typicality = separation >= _SEPARATE, _relative_typicality(one)
    errors = int((one.is_against & ~one.is_right).sum())
    # A few errors can be far beyond chance, if the model makes next to none with the slice.
    fails = gap >= _SIGNIFICANT * error or (is_separate and one.p_value() <= _MAX_P_VALUE)
    if fails and errors >= _MIN_ERRORS and typicality >= _MIN_TYPICALITY:
        is_far_apart = separation >= _FAR_APART and typicality >= _HIGH_TYPICALITY
        # The network's own features can split along its decision, which predicts any errors.
        is_extreme = partition.is_low_level and separation >= _NEARLY_SEPARATE
        is_extreme &= gap - 1.96 * error >= _SURE_GAP
        if is_extreme or (is_separate and gap >= (_CLEAR_GAP if is_far_apart else _LARGE_GAP)):
            if predictions.is_guess and predictions.is_cross_fitted.any():
                return replace(one, strength="possible", reason="maybe_held_out")
            if _could_be_wrong_labels(one, candidates):
                return replace(one, strength="possible", reason="maybe_labels")
            return replace(one, strength="strong", reason="fails_against")
        if gap >= (_SMALL_GAP if is_separate else _NOTABLE_GAP):
            return replace(
                one, strength="possible", reason="small_gap" if is_separate else "gradual"
            )
    # Weaker evidence is no finding, but against kinds that follow the labels it is no all-clear.
    is_suggestive = separation >= _NEARLY_SEPARATE and one.association >= _ASSOCIATED
    is_suggestive &= gap >= _CLEAR_GAP and typicality >= _MIN_TYPICALITY
    if is_suggestive and one.p_value() <= _SUGGESTIVE_P_VALUE:
        return replace(one, strength="possible", reason="few_errors")

    # No failure was shown. That clears a slice only if enough clear cases could have shown one.
    is_clear_case = one.is_against & (one.typicality >= 0.5)
    is_memorized = predictions.may_be_memorized[one.rows]
    gap, error = one.gap(is_clear_case & ~is_memorized)
    is_mostly_memorized = is_memorized[is_clear_case].sum() >= _MIN_AGAINST
    is_confounded = one.association >= (_ASSOCIATED if is_mostly_memorized else _CONFOUNDED)
    is_distinct = separation >= _SEPARATE or partition.source == "surroundings"
    if is_distinct and is_confounded and gap + 1.96 * error >= _LARGE_GAP:
        folds = predictions.folds[one.rows]
        if (
            partition.is_low_level
            or predictability(statistics[one.rows], one.is_first, folds) >= _LOW_LEVEL_AUC
        ):
            reason: Reason = "memorized" if is_mostly_memorized else "untested"
            return replace(one, strength="possible", reason=reason)
    return one


def _relative_typicality(one: FoundSlice) -> float:
    """Return how typical of their kind the photos against it are, relative to the others."""
    capped = one.typicality.clip(0, 1)
    if one.is_against.all() or not one.is_against.any():
        return 1.0
    return float(capped[one.is_against].mean() / capped[~one.is_against].mean())


def _could_be_wrong_labels(one: FoundSlice, candidates: Sequence[FoundSlice]) -> bool:
    """Return whether the two kinds may be the true classes, with some labels swapped.

    They are not if pixel statistics or metadata fall into the same two kinds. Nor are they if,
    within a kind, the model is less sure of its errors than of its right answers.
    """
    if one.is_against.mean() > _MAX_WRONG_LABELS:
        return False
    for other in candidates:
        is_separate = (
            other.partition.is_low_level and (other.partition.separation or 0) >= _SEPARATE
        )
        if is_separate and abs(correlation(one.is_first, other.is_first)) >= _SAME:
            return False
    margins = one.predictions.margin[one.rows]
    towards_kind = np.where(one.is_against, -margins, margins)
    is_typical = (one.typicality >= 0.5) & (towards_kind > 0)
    against = int((one.is_against & is_typical).sum())
    area = auc(towards_kind[is_typical], ~one.is_against[is_typical])
    return bool((area - 0.5) * np.sqrt(12 * against) < 2)


def _is_notable(one: FoundSlice) -> bool:
    """Return whether a harmless partition follows the classes closely enough to be reported."""
    partition = one.partition
    is_defined = partition.source != "appearance" or (partition.separation or 0) >= _SEPARATE
    return is_defined and partition.is_low_level and one.association >= _ASSOCIATED


def _rank(one: FoundSlice) -> tuple[int, bool, float]:
    is_measured = one.reason not in ("untested", "memorized", "holds")
    level = ("strong", "possible", "weak").index(one.strength)
    evidence = one.significance if is_measured else one.association
    clarity = min(one.partition.separation or _NEARLY_SEPARATE, 2 * _SEPARATE)
    return level, not is_measured, -evidence * clarity
