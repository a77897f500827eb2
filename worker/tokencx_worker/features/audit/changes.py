"""Between two sets of photos: which concept groups appeared, vanished or changed class."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Literal

from scipy import stats

from tokencx_core.schemas.audit import Rate
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.validation.rates import rate

_LEAST_SHIFT = 0.3  # of a class's photos
_FALSE_FINDS = 0.05


@dataclass(frozen=True)
class ClassShift:
    class_id: int
    before: Rate
    after: Rate

    @property
    def rise(self) -> float:
        return self.after.value - self.before.value


@dataclass(frozen=True)
class Changed:
    group: ConceptGroup
    shifts: list[ClassShift]  # the greatest fall first

    @property
    def kind(self) -> Literal["appeared", "vanished", "changed_class"]:
        if self.shifts[0].rise > 0:
            return "appeared"
        return "vanished" if self.shifts[-1].rise < 0 else "changed_class"


def changes(
    survey: Survey, sightings: Mapping[ConceptGroup, Mapping[Surveyed, float]]
) -> list[Changed]:
    """The greatest first. A shift must pass Fisher's test, with Benjamini and Hochberg's cut."""
    tested = [
        (group, class_id, table)
        for group, shown in sightings.items()
        for class_id, table in _tables(survey, group, shown)
    ]
    counts = ([[sum(side), len(side) - sum(side)] for side in table] for *_, table in tested)
    p_values = stats.false_discovery_control([stats.fisher_exact(c).pvalue for c in counts])
    found: dict[ConceptGroup, list[ClassShift]] = {}
    for (group, class_id, table), p in zip(tested, p_values, strict=True):
        if p <= _FALSE_FINDS and (before := rate(table[0])) and (after := rate(table[1])):
            shift = ClassShift(class_id, before, after)
            if abs(shift.rise) >= _LEAST_SHIFT:
                found.setdefault(group, []).append(shift)
    changed = [Changed(group, sorted(own, key=lambda s: s.rise)) for group, own in found.items()]
    return sorted(changed, key=lambda one: -sum(abs(shift.rise) for shift in one.shifts))


def _tables(
    survey: Survey, group: ConceptGroup, shown: Mapping[Surveyed, float]
) -> Iterator[tuple[int, list[list[bool]]]]:
    """For each class near the group's that both sets have: which of its photos show it."""
    for class_id in survey.neighbourhood(group.class_id):
        photos = survey.by_class.get(class_id, [])
        table = [[p in shown for p in photos if p.is_against == side] for side in (0, 1)]
        if all(table) and any(map(any, table)):
            yield class_id, table
