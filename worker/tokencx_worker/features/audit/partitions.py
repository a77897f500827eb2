"""Candidate slices: ways to divide the photos into two kinds, found without the model's errors."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats
from sklearn.utils.extmath import randomized_svd

from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.properties import PROPERTIES, Property
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.linear_heads import cross_fitted_logits, fit_logistic

Scores = NDArray[np.float64]
Source = Literal["appearance", "surroundings", "property", "column"]

_COMPONENTS, _PHOTOS_A_COMPONENT = 10, 12
_STARTS_FROM_AXES = 3
_MAX_PHOTOS = 4000  # that a partition is fitted to
_MIN_SHARE, _MIN_PHOTOS = 0.02, 5  # of the smaller kind
_MAX_VALUES = 12  # of one column
_MIN_PROPERTY_AUC, _MIN_SURROUNDINGS_AUC = 0.8, 0.85
_PENALTY = 0.01  # scikit-learn's C, for a head on standardized statistics


@dataclass(frozen=True, eq=False)
class Partition:
    """Two kinds of photo.

    Attributes:
        source: What divides them.
        scores: For every surveyed photo, positive on side 0 and negative on side 1. The further
            from 0, the more typical the photo is of its side.
        separation: The distance between the kinds' means, in standard deviations within a kind.
            Cutting one normal distribution in half gives 2.6. It is None where the kinds were not
            found by clustering.
        name: The property or the column.
        sides: What to call the sides, where they have names.
        class_id: For surroundings, the class whose usual surroundings are side 0.
        is_low_level: It is made from pixel statistics or metadata, and not from the network's
            features, in which the classes themselves could be the two kinds.
    """

    source: Source
    scores: Scores
    separation: float | None = None
    name: str = ""
    sides: tuple[str, str] = ("kind A", "kind B")
    class_id: int | None = None
    is_low_level: bool = True

    @property
    def is_first(self) -> NDArray[np.bool_]:
        return self.scores > 0


def clusterings(
    values: Floats, rows: Indices, classes: Indices, *, is_low_level: bool
) -> Iterator[Partition]:
    """Yield mixtures of two normal distributions in the leading principal components.

    The fits start from each of the first components, and from each class. From there on they see
    no label, so a fit stays with a class only if its photos really form a cluster.

    Args:
        values: [photos, channels], for every surveyed photo.
        rows: The photos to fit to.
        classes: The class of each of `rows`.
        is_low_level: See `Partition`.
    """
    step = -(-len(rows) // _MAX_PHOTOS)
    rows, classes = rows[::step], classes[::step]
    sample = values[rows]
    mean, spread = sample.mean(axis=0), sample.std(axis=0) + 1e-6

    def standardized(part: Floats) -> Floats:
        return np.asarray(((part - mean) / spread).clip(-4, 4))

    count = min(_COMPONENTS, max(len(rows) // _PHOTOS_A_COMPONENT, 1))
    axes = randomized_svd(standardized(sample), count, random_state=0)[2]
    chunks = np.array_split(values, -(-len(values) // _MAX_PHOTOS))
    points = np.concatenate([standardized(chunk) @ axes.T for chunk in chunks]).astype(float)
    points -= points[rows].mean(axis=0)
    present = np.unique(classes)
    starts = [*(points[rows, :_STARTS_FROM_AXES] > 0).T]
    starts += [classes == at for at in (present if len(present) > 2 else present[:1])]
    for start in starts:
        if found := _mixture(points, rows, start):
            scores = -found[0] if np.median(found[0][rows]) > 0 else found[0]  # side 0 is the rarer
            yield Partition("appearance", scores, found[1], is_low_level=is_low_level)


def property_partitions(values: Floats, rows: Indices, classes: Indices) -> Iterator[Partition]:
    """Yield each property's two clusters, and a threshold where the property follows a class."""
    for prop, column in zip(PROPERTIES, values.T.astype(float), strict=True):
        known = column[rows][np.isfinite(column[rows])]
        if len(known) < 0.9 * len(rows) or known.std() < 1e-3:
            continue
        own = (np.nan_to_num(column, nan=np.median(known)) - known.mean()) / known.std()
        own -= own[rows].mean()
        if found := _mixture(own[:, None], rows, own[rows] > 0):
            yield _by_property(prop, rows, *found)
        areas = {at: auc(own[rows], classes == at) for at in np.unique(classes)}
        best = max(areas, key=lambda at: abs(areas[at] - 0.5))
        if abs(areas[best] - 0.5) >= _MIN_PROPERTY_AUC - 0.5:
            middle = np.mean([np.median(own[rows][(classes == best) == side]) for side in (0, 1)])
            yield _by_property(prop, rows, own - middle, None)


def category_partitions(
    source: Source, name: str, cells: Sequence[str | None], rows: Indices
) -> Iterator[Partition]:
    """Yield each common value of a column against all its other values."""
    counts = Counter(cells[row] for row in rows)
    common = [value for value, count in counts.most_common(_MAX_VALUES) if value]
    for value in common[: 1 if len(counts) == 2 else None]:
        if min(counts[value], len(rows) - counts[value]) >= _MIN_PHOTOS:
            rest = [other for other in counts if other != value]
            sides = value, rest[0] if len(rest) == 1 and rest[0] else f"not {value}"
            scores = np.array([1.0 if cell == value else -1.0 for cell in cells])
            yield Partition(source, scores, np.inf, name, sides)


def surroundings_partitions(
    values: Floats, rows: Indices, classes: Indices, folds: Indices, labels: Sequence[str]
) -> Iterator[Partition]:
    """Yield, for each class that the outer part of a photo gives away, its usual surroundings."""
    step = -(-len(rows) // _MAX_PHOTOS)
    rows, (present, targets) = rows[::step], np.unique(classes[::step], return_inverse=True)
    spread = values[rows].std(axis=0) + 1e-6
    scaled = values[rows] / spread
    head = fit_logistic(scaled, targets, inverse_penalty=_PENALTY)
    logits = head._replace(weight=head.weight / spread).logits(values).astype(float)
    for part, held_out in cross_fitted_logits(scaled, targets, folds[rows], _PENALTY):
        logits[rows[part]] = held_out
    for at, class_id in enumerate(present.tolist()[: 1 if len(present) == 2 else None]):
        scores = logits[:, at] - np.delete(logits, at, axis=1).max(axis=1)
        if auc(scores[rows], targets == at) >= _MIN_SURROUNDINGS_AUC:
            other = labels[present[1]] if len(present) == 2 else "other classes"
            sides = f"surroundings of {labels[class_id]}", f"surroundings of {other}"
            yield Partition("surroundings", scores, sides=sides, class_id=class_id)


def predictability(values: Floats, is_first: NDArray[np.bool_], folds: Indices) -> float:
    """Return the cross-validated AUC with which `values` tell the two kinds apart."""
    step = -(-len(values) // _MAX_PHOTOS)
    values, is_first, folds = values[::step], is_first[::step], folds[::step]
    scaled, scores = values / (values.std(axis=0) + 1e-6), np.zeros(len(values))
    for part, logits in cross_fitted_logits(scaled, is_first.astype(np.intp), folds, 10 * _PENALTY):
        scores[part] = logits[:, 1]
    return auc(scores, is_first)


def auc(scores: NDArray[np.floating], is_positive: NDArray[np.bool_]) -> float:
    """Return the area under the ROC curve, or 0.5 if one side has no photo."""
    positives, negatives = int(is_positive.sum()), int((~is_positive).sum())
    if not positives or not negatives:
        return 0.5
    ranks = stats.rankdata(scores)[is_positive].sum()
    return float((ranks - positives * (positives + 1) / 2) / (positives * negatives))


def _by_property(
    prop: Property, rows: Indices, scores: Scores, separation: float | None
) -> Partition:
    """`scores` rise with the property. Side 0 becomes the rarer one."""
    if np.median(scores[rows]) > 0:
        return Partition("property", -scores, separation, prop.name, (prop.low, prop.high))
    return Partition("property", scores, separation, prop.name, (prop.high, prop.low))


def _mixture(
    points: Scores, rows: Indices, start: NDArray[np.bool_]
) -> tuple[Scores, float] | None:
    """Fit two normal distributions with one covariance to the centred `points[rows]`, by EM.

    Return every point's log odds for the first, and the Mahalanobis distance between the means.
    Return None if one of the two shrinks to a few outliers.
    """
    sample, share = points[rows], start.astype(float)
    total = sample.T @ sample / len(sample)
    ridge = np.eye(len(total)) * (0.01 * total[-1, -1] + 1e-9)
    fewest = max(_MIN_SHARE * len(sample), _MIN_PHOTOS - 0.5)
    for _ in range(50):
        if min(share.sum(), (1 - share).sum()) < fewest:
            return None
        first, second = share @ sample / share.sum(), (1 - share) @ sample / (1 - share).sum()
        prior, gap = share.mean(), first - second
        direction = np.linalg.solve(total - prior * (1 - prior) * np.outer(gap, gap) + ridge, gap)
        offset = special.logit(prior) - (first + second) / 2 @ direction
        share, earlier = special.expit(sample @ direction + offset), share
        if np.abs(share - earlier).max() < 1e-3:
            break
    if min((share > 0.5).sum(), (share <= 0.5).sum()) < fewest:
        return None
    return points @ direction + offset, float(np.sqrt(max(direction @ gap, 0)))
