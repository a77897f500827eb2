"""From an audit's measurements to the records of `audit.json`, and the pictures that they name."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tokencx_bank_store import ConceptNames
from tokencx_core.schemas import audit as audits
from tokencx_worker.engine.networks.heads import scores
from tokencx_worker.features.audit import pictures, sentences
from tokencx_worker.features.audit.changes import Changed
from tokencx_worker.features.audit.concept_groups import Thing
from tokencx_worker.features.audit.error_causes import Pulling, pulls, weighed
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.features.audit.suspects import Lead
from tokencx_worker.features.audit.suspicion import LEAST_SUSPICION, strength
from tokencx_worker.validation.rates import rate

_CROPS, _CROPS_OF_WEAK = 8, 3
_WEIGHED_ERRORS = 8  # of each set
_PICTURED_ERRORS = 60


@dataclass(frozen=True)
class Describer:
    survey: Survey
    leads: Sequence[Lead]
    names: ConceptNames
    keep: Callable[[str, bytes], str]  # stores a picture under a name, and gives its path

    @cached_property
    def _suspected(self) -> list[Lead]:
        return [lead for lead in self.leads if lead.suspicion >= LEAST_SUSPICION]

    @cached_property
    def _places(self) -> dict[Thing, int]:
        return {lead.thing: place for place, lead in enumerate(self._suspected)}

    def suspects(self) -> list[audits.Suspect]:
        is_labelled = any(photo.subject.class_ids for photo in self.survey.photos)

        def suspect(place: int, lead: Lead) -> audits.Suspect:
            label, grade = self._label(lead.thing.class_id), strength(lead.signs)
            crops = _CROPS_OF_WEAK if grade == "weak" and place >= _CROPS else _CROPS
            return audits.Suspect(
                **self._thing(lead.thing, f"suspect-{place}", crops),
                suspicion=lead.suspicion,
                strength=grade,
                reasons=[*sentences.reasons(lead.signs, label)],
                findings=[*sentences.findings(lead.accuracy, label, is_labelled=is_labelled)],
                signs=lead.signs,
                accuracy=lead.accuracy,
                photos=[p.subject.name for p in lead.shown if not p.subject.is_against],
                photos_against=[p.subject.name for p in lead.shown if p.subject.is_against],
            )

        return [suspect(place, lead) for place, lead in enumerate(self._suspected)]

    def change(self, place: int, changed: Changed) -> audits.Change:
        thing = self._thing(changed.thing, f"change-{place}", _CROPS_OF_WEAK)
        shifts = [
            audits.Shift(label=self._label(one.class_id), before=one.before, after=one.after)
            for one in changed.shifts
        ]
        return audits.Change(
            **thing,
            change=changed.kind,
            summary=sentences.change_summary(audits.Thing(**thing), changed.kind, shifts),
            shifts=shifts,
            suspect=self._places.get(changed.thing),
        )

    def photos(self, source: str, stage: Stage, *, is_against: bool) -> audits.Photos:
        own = [photo for photo in self.survey.photos if photo.subject.is_against == is_against]
        own.sort(
            key=lambda photo: (photo.is_right, 0 if photo.is_right else -self._sureness(photo))
        )
        labelled = [photo for photo in own if photo.subject.class_ids]
        by_class: dict[int, list[bool]] = {}
        for photo in labelled:
            by_class.setdefault(_true_class(photo), []).append(photo.is_right)
        cells = Counter((_true_class(photo), photo.predicted) for photo in labelled)
        described = []
        for place, photo in enumerate(own):
            described.append(self._photo(photo, place))
            if not photo.is_right:
                stage.reach(min((place + 1) / _WEIGHED_ERRORS, 1))
        return audits.Photos(
            source=source,
            accuracy=rate(photo.is_right for photo in labelled),
            classes=[
                audits.ClassAccuracy(
                    class_id=at, label=self._label(at), accuracy=rate(by_class[at])
                )
                for at in sorted(by_class)
            ],
            confusion=[
                audits.Confusion(label=self._label(true), predicted=self._label(best), photos=count)
                for (true, best), count in sorted(cells.items())
            ],
            photos=described,
        )

    def _photo(self, photo: Surveyed, place: int) -> audits.AuditedPhoto:
        subject = photo.subject
        true = _true_class(photo) if subject.class_ids else None
        pulling = [] if photo.is_right else pulls(self.survey, photo, self._groups(photo))
        if pulling and place < _WEIGHED_ERRORS:
            pulling = weighed(self.survey, photo, pulling)
        picture = None
        if not photo.is_right and place < _PICTURED_ERRORS:
            first = pulling[0].patches if pulling else np.zeros((1, 1), bool)
            drawn = pictures.outlined(subject.pixels(), first)
            picture = self.keep(f"error-{subject.index}.jpg", drawn)
        return audits.AuditedPhoto(
            index=subject.index,
            path=subject.name,
            class_id=true,
            label=None if true is None else self._label(true),
            predicted_id=photo.predicted,
            predicted=self._label(photo.predicted),
            probability=self._sureness(photo),
            correct=None if true is None else photo.is_right,
            suspects=self._shown_by.get(photo, []),
            pulled_by=[self._pull(photo, pull) for pull in pulling],
            picture=picture,
        )

    def _groups(self, photo: Surveyed) -> dict[tuple[int, ...], Thing | None]:
        """The predicted class's concepts, each group with its thing if the photo shows that."""
        leads = self._by_concepts.get(photo.predicted, {})
        alone = set(range(self.survey.bank.rank)).difference(*leads)
        things = {own: lead.thing if photo in lead.shown else None for own, lead in leads.items()}
        return things | dict.fromkeys((concept,) for concept in sorted(alone))

    def _pull(self, photo: Surveyed, pull: Pulling) -> audits.Pull:
        thing = self._groups(photo)[pull.concepts]
        return audits.Pull(
            concepts=list(pull.concepts),
            name=next(filter(None, self._called(photo.predicted, pull.concepts)), None),
            share=pull.share,
            contribution=pull.contribution,
            suspect=self._places.get(thing) if thing else None,
        )

    @cached_property
    def _by_concepts(self) -> dict[int, Mapping[tuple[int, ...], Lead]]:
        found: dict[int, dict[tuple[int, ...], Lead]] = {}
        for lead in self.leads:
            found.setdefault(lead.thing.class_id, {})[lead.thing.concepts] = lead
        return dict(found)

    @cached_property
    def _shown_by(self) -> dict[Surveyed, list[int]]:
        found: dict[Surveyed, list[int]] = {}
        for place, lead in enumerate(self._suspected):
            for photo in lead.shown:
                found.setdefault(photo, []).append(place)
        return found

    def _thing(self, thing: Thing, prefix: str, count: int) -> dict[str, Any]:
        name, suggested_name = self._called(thing.class_id, thing.concepts)
        crops = (
            pictures.crop(photo.subject.pixels(), thing.patches(self.survey, photo))
            for photo in thing.examples[:count]
        )
        return {
            "class_id": thing.class_id,
            "label": self._label(thing.class_id),
            "concepts": list(thing.concepts),
            "name": name,
            "suggested_name": suggested_name,
            "crops": [self.keep(f"{prefix}-{at}.jpg", crop) for at, crop in enumerate(crops)],
        }

    def _called(self, class_id: int, concepts: Sequence[int]) -> tuple[str | None, str | None]:
        """The first name that a person gave to one of the concepts, and the surest suggestion."""
        bank = self.survey.bank
        known = self.names.with_suggestions(bank.model, bank, class_id)
        own = [known[concept] for concept in concepts if concept in known]
        surest = max(own, key=lambda one: one.suggestion_confidence or 0, default=None)
        return next((one.name for one in own if one.name), None), surest and surest.suggested_name

    def _label(self, class_id: int) -> str:
        return self._labels[class_id]

    @cached_property
    def _labels(self) -> list[str]:
        """Two classes of one label, such as ImageNet's cranes, get their index too."""
        classes = self.survey.passes.model.spec.classes
        counts = Counter(info.label for info in classes)
        return [c.label + f" ({c.class_id})" * (counts[c.label] > 1) for c in classes]

    def _sureness(self, photo: Surveyed) -> float:
        activation = self.survey.passes.model.spec.activation
        return float(scores(photo.logits, activation)[photo.predicted])


def _true_class(photo: Surveyed) -> int:
    """Of several labels, the predicted one if it is among them."""
    return photo.predicted if photo.is_right else photo.classes[0]
