"""Suspects: local shortcuts. Each class's concept groups are ranked, and the first are tested."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from scipy.sparse.csgraph import connected_components

from tokencx_bank_store.suggestions import Suggested
from tokencx_core.schemas.audit import Accuracies, Signs
from tokencx_worker.features.audit.bank import MIN_PHOTOS, BankMaps
from tokencx_worker.features.audit.concept_groups import (
    Clarities,
    ConceptGroup,
    clarities,
    class_concepts,
    showing,
)
from tokencx_worker.features.audit.interventions import BoxTest, box_tests, paste_test
from tokencx_worker.features.audit.signs import (
    MIN_SUSPICION,
    POSSIBLE,
    foreignness,
    measure,
    name_sign,
    suspicion,
)
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate

_MIN_TESTS, _MAX_TESTS = 3, 40
_PHOTOS_A_TEST = 100  # a test takes up to 48 passes, so tests add about half to a long audit
_TOGETHER = 0.7  # the correlation, within classes, from which two groups are one artefact
_WORTH_NAMING = 0.2  # in suspicion, before the paste test

# Returns suggested names. It is given the concept groups that most need one.
SuggestNames = Callable[[Sequence[ConceptGroup]], Suggested]


@dataclass(frozen=True)
class Candidate:
    """A concept group with the evidence against it."""

    group: ConceptGroup
    clarities: Clarities  # of all photos in which it was sought
    signs: Signs
    accuracy: Accuracies

    @cached_property
    def shown(self) -> Clarities:
        """The photos that show it, the clearest first."""
        return showing(self.clarities)

    @property
    def suspicion(self) -> float:
        return suspicion(self.signs)


def find_suspects(
    maps: BankMaps, predicted: Indices, suggest: SuggestNames, seed: int, stage: Stage
) -> tuple[list[Candidate], Suggested]:
    """Return one candidate for each concept group, by falling suspicion, and suggested names.

    `predicted` holds each photo's held-out prediction.
    """
    survey = maps.survey
    count = min(max(len(survey.photos) // _PHOTOS_A_TEST, _MIN_TESTS), _MAX_TESTS)
    boxed = sum(bool(photo.entry.boxes) for photo in survey.photos)
    hiding, finding, naming, testing = stage.split(
        boxed / 2, len(survey.photos) / 4, 50, 40 * count
    )
    boxes = box_tests(maps, hiding.called("Hiding the boxes")) if boxed else {}
    candidates = _candidates(maps, predicted, boxes, finding.called("Finding what recurs"))

    naming.called("Naming").reach(0)
    candidates.sort(key=lambda one: -one.suspicion)
    suggested = suggest([one.group for one in candidates[:count] if one.suspicion >= _WORTH_NAMING])
    for at, one in enumerate(candidates):
        name = name_sign(one.group, suggested.get(one.group.class_id, {}))
        candidates[at] = replace(one, signs=one.signs.model_copy(update={"name": name}))
    candidates.sort(key=lambda one: -one.suspicion)

    # What is not foreign stays weak whatever a test shows.
    worth_testing = [
        at
        for at, one in enumerate(candidates)
        if foreignness(one.signs) >= (POSSIBLE if at else MIN_SUSPICION)
    ][:count]
    unsought = {
        candidates[at].group: [p for p in survey.photos if p not in candidates[at].clarities]
        for at in worth_testing
    }
    elsewhere = clarities(survey, unsought)
    for done, at in enumerate(worth_testing, start=1):
        one, group = candidates[at], candidates[at].group
        one = replace(one, clarities=one.clarities | elsewhere[group])
        kin = (other for other in candidates if other.group.class_id == group.class_id)
        others = {other.group: other.shown for other in kin if other.group is not group}
        test = paste_test(survey, group, one.shown, others, seed)
        accuracy = _accuracies(survey, group, one.shown, predicted).model_copy(update=test.accuracy)
        candidates[at] = replace(
            one, signs=one.signs.model_copy(update=test.signs), accuracy=accuracy
        )
        testing.called("Pasting the suspects").reach(done / len(worth_testing))
    return sorted(candidates, key=lambda one: -one.suspicion), suggested


def _candidates(
    maps: BankMaps, predicted: Indices, boxes: Mapping[int, BoxTest], stage: Stage
) -> list[Candidate]:
    survey = maps.survey
    classes = [at for at in maps.classes if len(survey.explained_for[at]) >= MIN_PHOTOS]
    grouping, measuring = stage.split(1, 2)

    def measured(groups: Sequence[ConceptGroup]) -> list[Candidate]:
        near = {at: survey.near(at) for at in {group.class_id for group in groups}}
        found = []
        for group, own in clarities(survey, {g: near[g.class_id] for g in groups}).items():
            shown = showing(own)
            signs = measure(maps, group, shown, predicted, boxes.get(group.class_id))
            found.append(Candidate(group, own, signs, _accuracies(survey, group, shown, predicted)))
        return found

    groups: list[ConceptGroup] = []
    for done, class_id in enumerate(classes, start=1):
        outside = boxes[class_id].shares_outside if class_id in boxes else None
        groups += class_concepts(maps, class_id).groups(outside)
        grouping.reach(done / len(classes))
    by_class = defaultdict(list)
    for one in measured(groups):
        by_class[one.group.class_id].append(one)
    candidates, joined = [], []
    for done, (class_id, own) in enumerate(by_class.items(), start=1):
        for parts in _artefacts(own):
            concepts = [concept for part in parts for concept in part.group.concepts]
            whole = class_concepts(maps, class_id).group(concepts) if parts[1:] else None
            if whole and len(whole.examples) >= MIN_PHOTOS - 1:
                joined.append(whole)
            else:
                candidates += parts
        measuring.reach(done / len(by_class))
    return candidates + measured(joined)


def _artefacts(candidates: Sequence[Candidate]) -> list[list[Candidate]]:
    """Join one class's foreign groups that come and go together, as a vignette's corners do.

    A logo and a background that both follow the class also come together. So they are compared
    within each class.
    """
    values = np.array([[*one.clarities.values()] for one in candidates])
    classes = np.array([photo.classes[0] for photo in candidates[0].clarities])
    for class_id in np.unique(classes):
        values[:, classes == class_id] -= values[:, classes == class_id].mean(axis=1, keepdims=True)
    values /= np.linalg.norm(values, axis=1, keepdims=True) + 1e-9
    is_foreign = np.array([foreignness(one.signs) >= POSSIBLE for one in candidates])
    linked = (values @ values.T >= _TOGETHER) & is_foreign & is_foreign[:, None]
    count, numbers = connected_components(linked, directed=False)
    return [
        [candidates[at] for at in np.flatnonzero(numbers == number).tolist()]
        for number in range(count)
    ]


def _accuracies(
    survey: Survey, group: ConceptGroup, shown: Clarities, predicted: Indices
) -> Accuracies:
    own = [photo for photo in survey.by_class.get(group.class_id, []) if photo.class_ids]
    others = [photo for photo in shown if photo.class_ids and group.class_id not in photo.classes]
    return Accuracies(
        with_it=rate(predicted[photo.row] in photo.class_ids for photo in own if photo in shown),
        without_it=rate(
            predicted[photo.row] in photo.class_ids for photo in own if photo not in shown
        ),
        others_with_it=rate(predicted[photo.row] in photo.class_ids for photo in others),
        erased=None,
        before_pasting=None,
        pasted=None,
    )
