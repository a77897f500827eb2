"""The two models' accuracy overall, by class and by group, with paired tests of each difference."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

from scipy import stats

from tokencx_core.schemas.compare import ComparedGroup, Paired
from tokencx_worker.features.audit.metadata import groupings_of
from tokencx_worker.features.compare.photos import Pair
from tokencx_worker.features.statistics import holm
from tokencx_worker.validation.rates import rate

SIGNIFICANCE = 0.05


def paired(outcomes: Iterable[tuple[bool, bool] | None]) -> Paired | None:
    """Return the accuracies, with McNemar's exact test and Agresti and Min's interval (2005)."""
    judged = [*filter(None, outcomes)]
    baseline, candidate = (rate(own[side] for own in judged) for side in (0, 1))
    if not baseline or not candidate:
        return None
    fixed, broken, padded = (
        judged.count((False, True)),
        judged.count((True, False)),
        len(judged) + 2,
    )
    centre = (fixed - broken) / padded
    half = 1.96 * math.sqrt(fixed + broken + 1 - (fixed - broken) ** 2 / padded) / padded
    return Paired(
        baseline=baseline,
        candidate=candidate,
        fixed=fixed,
        broken=broken,
        difference=(fixed - broken) / len(judged),
        interval=(max(centre - half, -1), min(centre + half, 1)),
        p_value=min(2 * float(stats.binom.cdf(min(fixed, broken), fixed + broken, 0.5)), 1),
    )


def compared_groups(
    pairs: Sequence[Pair], tolerance: float
) -> tuple[ComparedGroup | None, list[ComparedGroup]]:
    """Return the accuracy on all photos, and that on each class and group.

    The overall test takes half of the significance level, and Holm's correction shares the rest.
    """
    metadata = [pair.baseline.metadata for pair in pairs]
    columns = groupings_of(metadata, dict.fromkeys(key for own in metadata for key in own))
    outcomes = defaultdict(list)
    for at, pair in enumerate(pairs):
        if pair.label is not None:
            outcomes["", pair.label, ""].append(pair.outcomes)
            for column, cells in columns.items():
                if value := cells[at]:
                    outcomes[column, pair.label, value].append(pair.outcomes)
    found = {key: own for key in sorted(outcomes) if (own := paired(outcomes[key]))}

    def group(key: tuple[str, str, str], accuracy: Paired, p_value: float) -> ComparedGroup:
        column, label, value = (part or None for part in key)
        one = ComparedGroup(label=label, column=column, value=value, accuracy=accuracy, change=None)
        if p_value <= SIGNIFICANCE / 2 and abs(accuracy.difference) > tolerance:
            one.change = "better" if accuracy.difference > 0 else "worse"
        return one

    overall = paired(pair.outcomes for pair in pairs)
    p_values = holm([own.p_value for own in found.values()])
    return (
        group(("", "", ""), overall, overall.p_value) if overall else None,
        [*map(group, found, found.values(), p_values)],
    )
