"""From an audit's measurements to the records of `audit.json`, and the pictures that they name."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from tokencx_core.schemas import audit as audits
from tokencx_core.text import fold, printable
from tokencx_worker.engine.networks.heads import scores
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.error_causes import Cause, causes_of, with_contributions
from tokencx_worker.features.audit.metadata import Groupings, best_match
from tokencx_worker.features.audit.naming import KnownNames
from tokencx_worker.features.audit.partitions import auc
from tokencx_worker.features.audit.pictures import Album
from tokencx_worker.features.audit.predictions import NO_LABEL, Predictions
from tokencx_worker.features.audit.signs import MIN_SUSPICION, strength
from tokencx_worker.features.audit.slices import FoundSlice, correlation
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.features.audit.suspects import Candidate
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.rates import rate

_CROPS, _CROPS_OF_WEAK = 8, 3
_WEIGHED_ERRORS, _EXPLAINED_ERRORS = 4, 60  # of each set
_SAME_PHOTOS = 0.6  # the correlation from which a suspect and a slice may be one shortcut
_NEGATIVE_LABELS = {"normal", "healthy", "benign", "negative", "good", "ok", "no", "none", "other"}


@dataclass(frozen=True)
class SuspectRecords:
    """Describes the suspects and the causes of errors."""

    maps: BankMaps | None  # None where no bank could be fitted, and so there are no candidates
    candidates: Sequence[Candidate]
    names: KnownNames
    album: Album

    @cached_property
    def suspected(self) -> list[Candidate]:
        return [one for one in self.candidates if one.suspicion >= MIN_SUSPICION]

    @cached_property
    def shown_by(self) -> dict[Surveyed, list[int]]:
        """For each photo, the indices of the suspects that it shows."""
        found = defaultdict(list)
        for index, one in enumerate(self.suspected):
            for photo in one.shown:
                found[photo].append(index)
        return dict(found)

    def suspects(self, columns: Groupings, slices: Sequence[FoundSlice]) -> list[audits.Suspect]:
        survey, found = self.album.survey, []
        is_labelled = any(photo.class_ids for photo in survey.photos)
        for index, one in enumerate(self.suspected):
            label, grade = survey.labels[one.group.class_id], strength(one.signs)
            crops = _CROPS_OF_WEAK if grade == "weak" and index >= _CROPS else _CROPS
            rows = np.array([photo.row for photo in one.clarities])
            match = best_match(columns, rows, np.array([p in one.shown for p in one.clarities]))
            findings = sentences.suspect_findings(one.accuracy, label, is_labelled=is_labelled)
            suspect = audits.Suspect(
                **self.described(one.group, f"suspect-{index}", crops),
                suspicion=one.suspicion,
                strength=grade,
                reasons=[*sentences.suspect_reasons(one.signs, label)],
                findings=[*findings, *sentences.goes_with(match, "It"), *_same_as(one, slices)],
                signs=one.signs,
                accuracy=one.accuracy,
                photos=[photo.name for photo in one.shown if not photo.is_against],
                photos_against=[photo.name for photo in one.shown if photo.is_against],
                goes_with=match,
            )
            found.append(suspect)
        return found

    def explained(self, errors: Sequence[Surveyed]) -> dict[Surveyed, dict[str, Any]]:
        """Return the fields `pulled_by` and `picture` for the first errors."""
        found, maps, errors = {}, self.maps, errors[:_EXPLAINED_ERRORS]
        classes = {photo.predicted for photo in errors} & set(maps.classes if maps else ())
        for class_id in classes if maps else ():  # a class's photos go through in one batch
            assert maps
            maps.of([photo for photo in errors if photo.predicted == class_id], class_id)
        for index, photo in enumerate(errors):
            groups, causes = self._groups(photo), []
            if maps and photo.predicted in classes:
                causes = causes_of(maps, photo, groups)
            if causes and index < _WEIGHED_ERRORS:
                causes = with_contributions(self.album.survey, photo, causes)
            found[photo] = {
                "pulled_by": [self._pull(photo, one, groups[one.concepts]) for one in causes],
                "picture": self.album.error(photo, causes[0].patches if causes else None),
            }
        return found

    def _groups(self, photo: Surveyed) -> dict[tuple[int, ...], ConceptGroup | None]:
        """Divide the predicted class's concepts, each with its group if the photo shows that."""
        own = [one for one in self.candidates if one.group.class_id == photo.predicted]
        groups = {one.group.concepts: one.group if photo in one.shown else None for one in own}
        alone = set(range(self.maps.bank.rank if self.maps else 0)).difference(*groups)
        return groups | dict.fromkeys((concept,) for concept in sorted(alone))

    def _pull(self, photo: Surveyed, cause: Cause, group: ConceptGroup | None) -> audits.Pull:
        return audits.Pull(
            concepts=list(cause.concepts),
            name=next(filter(None, self._called(photo.predicted, cause.concepts)), None),
            share=cause.share,
            contribution=cause.contribution,
            suspect=self.indices.get(group) if group else None,
        )

    @cached_property
    def indices(self) -> dict[ConceptGroup, int]:
        return {one.group: index for index, one in enumerate(self.suspected)}

    def described(self, group: ConceptGroup, prefix: str, count: int) -> dict[str, Any]:
        """Return the fields of a `Thing`, and add `count` crops to the album."""
        survey = self.album.survey
        name, suggested_name = self._called(group.class_id, group.concepts)
        return {
            "class_id": group.class_id,
            "label": survey.labels[group.class_id],
            "concepts": list(group.concepts),
            "name": name,
            "suggested_name": suggested_name,
            "crops": [
                self.album.crop(f"{prefix}-{at}", photo, group.patches(survey, photo))
                for at, photo in enumerate(group.examples[:count])
            ],
        }

    def _called(self, class_id: int, concepts: Sequence[int]) -> tuple[str | None, str | None]:
        """Return the first name that a user gave to one of the concepts, and the surest guess."""
        given, guessed = self.names.given.get(class_id, {}), self.names.suggested.get(class_id, {})
        guesses = [guessed[concept] for concept in concepts if concept in guessed]
        surest = max(guesses, key=lambda guess: guess.confidence or 0, default=None)
        name = next((given[concept] for concept in concepts if concept in given), None)
        return name, surest.name if surest else None


@dataclass(frozen=True)
class PhotoRecords:
    """Describes a set's photos, and the model's accuracy on them."""

    survey: Survey
    predictions: Predictions
    suspects: SuspectRecords
    slices: Sequence[FoundSlice]
    duplicates: Sequence[Indices]
    positive: int | None

    def of_set(self, source: str, *, is_against: bool) -> audits.Photos:
        photos = [photo for photo in self.survey.photos if photo.is_against == is_against]
        held, labels, correct = self.predictions, self.survey.labels, self._correct
        judged = [photo for photo in photos if correct[photo.row] is not None]
        # Training photos would inflate the accuracy, so they count only if there are no others.
        counted = [photo for photo in judged if not held.is_training[photo.row]] or judged
        by_class, by_split = defaultdict(list), defaultdict(list)
        for photo in counted:
            for class_id in photo.class_ids:
                by_class[class_id].append(correct[photo.row])
        for photo in judged:
            by_split[photo.entry.split or "none"].append(correct[photo.row])
        single = [photo for photo in counted if len(photo.class_ids) == 1]
        cells = Counter((photo.class_ids[0], photo.predicted) for photo in single)
        fitted = [photo.row for photo in photos if held.is_cross_fitted[photo.row]]

        photos.sort(key=lambda p: -self._probability[p.row] if correct[p.row] is False else 1)
        explained = self.suspects.explained([photo for photo in photos if not photo.is_right])
        return audits.Photos(
            source=source,
            accuracy=rate(correct[photo.row] for photo in counted),
            cross_fitted_accuracy=rate(held.is_right[fitted]),
            binary=self._binary([photo.row for photo in single]),
            splits=[
                audits.SplitAccuracy(split=split, accuracy=accuracy)
                for split, own in by_split.items()
                if len(by_split) > 1 and (accuracy := rate(own))
            ],
            classes=[
                audits.ClassAccuracy(class_id=at, label=labels[at], accuracy=accuracy)
                for at in sorted(by_class)
                if (accuracy := rate(by_class[at]))
            ],
            confusion=[
                audits.Confusion(label=labels[true], predicted=labels[best], photos=count)
                for (true, best), count in sorted(cells.items())
            ],
            photos=[self._photo(photo, explained.get(photo, {})) for photo in photos],
        )

    def _photo(self, photo: Surveyed, explained: Mapping[str, Any]) -> audits.AuditedPhoto:
        row, held, labels, entry = photo.row, self.predictions, self.survey.labels, photo.entry
        true = photo.predicted if photo.predicted in photo.class_ids else entry.class_id
        return audits.AuditedPhoto(
            index=photo.index,
            path=photo.name,
            class_id=true,
            label=None if true is None else labels[true],
            predicted_id=photo.predicted,
            predicted=labels[photo.predicted],
            probability=self._probability[row],
            correct=self._correct[row],
            split=entry.split,
            metadata={printable(key): printable(cell) for key, cell in entry.metadata.items()},
            cross_fitted=labels[held.predicted[row]] if held.is_cross_fitted[row] else None,
            sides=[int(not one.partition.scores[row] > 0) for one in self.slices],
            against_slices=[at for at, rows in enumerate(self._against) if row in rows],
            label_doubt=None if held.label[row] == NO_LABEL else float(held.doubt[row]),
            duplicate_group=self._duplicate_groups.get(row),
            suspects=self.suspects.shown_by.get(photo, []),
            **explained,
        )

    def _binary(self, rows: Sequence[int]) -> audits.BinaryMetrics | None:
        held, labels = self.predictions, self.survey.labels
        if len(labels) != 2:
            return None
        positive = self.positive
        if positive is None:
            positive = int(fold(labels[1]) not in _NEGATIVE_LABELS)
        is_positive, is_right = held.label[rows] == positive, held.is_right[rows]
        sensitivity, specificity = rate(is_right[is_positive]), rate(is_right[~is_positive])
        if not sensitivity or not specificity:
            return None
        return audits.BinaryMetrics(
            positive=labels[positive],
            sensitivity=sensitivity,
            specificity=specificity,
            auc=auc(held.margin[rows] * np.where(is_positive, 1, -1), is_positive),
            is_cross_fitted=bool(held.is_cross_fitted[rows].any()),
        )

    @cached_property
    def _duplicate_groups(self) -> dict[int, int]:
        return {row: at for at, rows in enumerate(self.duplicates) for row in rows.tolist()}

    @cached_property
    def _against(self) -> list[set[int]]:
        return [set(one.against.tolist()) for one in self.slices]

    @cached_property
    def _probability(self) -> list[float]:
        activation = self.survey.model.spec.activation
        return [float(scores(torch.tensor(row), activation).max()) for row in self.survey.logits]

    @cached_property
    def _correct(self) -> list[bool | None]:
        """A multi-label model must give exactly a photo's labels. Any other gives one class, and
        cannot be judged on a photo that has several."""
        if self.survey.model.spec.multi_label:
            return [
                set(np.flatnonzero(logits > 0)) == set(photo.class_ids)
                if photo.class_ids or photo.entry.is_negative
                else None
                for photo, logits in zip(self.survey.photos, self.survey.logits, strict=True)
            ]
        return [p.is_right if len(p.class_ids) == 1 else None for p in self.survey.photos]


def _same_as(suspect: Candidate, slices: Sequence[FoundSlice]) -> Iterator[str]:
    rows = [photo.row for photo in suspect.shown]
    for number, one in enumerate(slices, start=1):
        shared = abs(correlation(np.isin(one.rows, rows), one.is_first))
        if one.strength != "weak" and shared >= _SAME_PHOTOS:
            yield f"It mostly shows on one side of slice {number}, so it may be the same shortcut."
