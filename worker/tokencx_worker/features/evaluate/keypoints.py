"""Whether a concept marks the same part in every photo of its class."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray
from scipy.special import entr

from tokencx_worker.features.evaluate.ledger import Score
from tokencx_worker.features.statistics import LEAST_PHOTOS, Estimate, Numbers, bootstrap

PAIRS = "parts_and_concepts"  # a photo's keypoints, each with the concept that is strongest there


def nmi(counts: Numbers) -> Numbers:
    """Return the normalized mutual information of counts of [..., parts, concepts]."""
    joint = counts / counts.sum(axis=(-2, -1), keepdims=True).clip(1)
    apart = entr(joint.sum(axis=-1)).sum(axis=-1) + entr(joint.sum(axis=-2)).sum(axis=-1)
    found: Numbers = 2 * (apart - entr(joint).sum(axis=(-2, -1))) / apart.clip(1e-12)
    return found


def mean_nmi(scores: Iterable[Score]) -> Estimate | None:
    """Over the classes, which have concepts of their own. With few photos, chance raises the NMI,
    so a class with under `LEAST_PHOTOS` is left out."""
    by_class = defaultdict(list)
    for score in sorted(scores, key=lambda score: score.photo):
        if PAIRS in score.values:
            by_class[score.target].append(score.values[PAIRS])
    classes = [_counts(photos) for photos in by_class.values() if len(photos) >= LEAST_PHOTOS]
    if not classes:
        return None
    ends = np.cumsum([len(counts) for counts in classes])

    def statistic(places: NDArray[np.int64]) -> Numbers:
        times = np.array([np.bincount(draw, minlength=ends[-1]) for draw in places])
        drawn = zip(np.split(times, ends[:-1], axis=1), classes, strict=True)
        means: Numbers = np.mean([nmi(np.tensordot(n, counts, 1)) for n, counts in drawn], axis=0)
        return means

    found = bootstrap(int(ends[-1]), statistic)
    if not found.interval:
        return found
    # A photo that is drawn twice agrees with itself, so every draw lies too high.
    reach = (found.interval[1] - found.interval[0]) / 2
    return replace(found, interval=(max(found.value - reach, 0), min(found.value + reach, 1)))


def _counts(photos: list[list[tuple[str, int]]]) -> Numbers:
    """Count the keypoints: [photos, parts, concepts]."""
    triples = [(at, part, concept) for at, pairs in enumerate(photos) for part, concept in pairs]
    places = [np.unique(axis, return_inverse=True)[1] for axis in zip(*triples, strict=True)]
    counts = np.zeros([axis.max() + 1 for axis in places])
    np.add.at(counts, tuple(places), 1)
    return counts
