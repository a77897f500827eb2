"""Shares of photos, with their intervals, and whether two of them differ."""

from collections.abc import Iterable

from scipy import stats

from tokencx_core.schemas.audit import Rate


def rate(outcomes: Iterable[bool]) -> Rate | None:
    """How many are true. None where there are none at all."""
    if not (listed := list(outcomes)):
        return None
    count, photos = sum(listed), len(listed)
    interval = tuple(map(float, stats.binomtest(count, photos).proportion_ci(method="wilson")))
    return Rate(count=count, photos=photos, value=count / photos, interval=interval)


def sure_gap(higher: Rate | None, lower: Rate | None) -> float | None:
    """How much higher the first is at least: Newcombe's bound for the difference, or 0."""
    if higher is None or lower is None:
        return None
    slack = (higher.value - higher.interval[0]) ** 2 + (lower.interval[1] - lower.value) ** 2
    return max(higher.value - lower.value - float(slack**0.5), 0)


def in_words(found: Rate) -> str:
    low, high = (round(100 * end) for end in found.interval)
    return (
        f"{round(100 * found.value)} % ({found.count} of {found.photos}; likely {low} to {high} %)"
    )
