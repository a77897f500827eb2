"""The predictions by which an audit judges the model: none of them has seen its photo's label.

A model has memorized its training photos, so its own predictions on them hide its errors. For
those, a linear head on the model's last features is fitted again, without the photo's fold.
"""

from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from numpy.typing import NDArray

from tokencx_core.datasets import Dataset, Entry
from tokencx_core.datasets.splits import Split, split_of
from tokencx_core.tasks import Floats
from tokencx_worker.engine.networks.heads import scores
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.models.probing import KEY_LENGTH
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.folds import FOLDS, assign_folds, can_be_held_out
from tokencx_worker.validation.linear_heads import cross_fitted_logits

Flags = NDArray[np.bool_]

NO_LABEL = -1
MEMORIZED = 0.98  # an accuracy that suggests training photos
_CHUNK = 4096


@dataclass(frozen=True)
class Predictions:
    """Each array has one value for each surveyed photo.

    Attributes:
        label: Its class, or `NO_LABEL` if it has none or several.
        predicted: The held-out prediction: cross-fitted where `is_cross_fitted`, else the model's.
        rival: The likeliest class other than its label.
        margin: The logit of its label less that of `rival`.
        doubt: From 0 to 1: half of one plus the probability of `rival` less that of its label.
        is_training: The model was trained on it, or seems to have been.
        is_cross_fitted: Its values come from a head that was fitted without its fold.
        folds: Its fold. Near-duplicates and the groups of `split_by` share one.
        is_guess: Nothing says which photos are training photos, so the accuracy decided.
        is_head_only: Only the model's head was trained on them, so cross-fitting is exact.
    """

    label: Indices
    predicted: Indices
    rival: Indices
    margin: Floats
    doubt: Floats
    is_training: Flags
    is_cross_fitted: Flags
    folds: Indices
    is_guess: bool = False
    is_head_only: bool = False

    @cached_property
    def is_right(self) -> Flags:
        return np.asarray(self.predicted == self.label)

    @property
    def may_be_memorized(self) -> Flags:
        """Training photos that even a cross-fitted head may know, through tuned features."""
        return self.is_training & ~(self.is_cross_fitted & self.is_head_only)


def splits_of(dataset: Dataset, entries: Iterable[Entry]) -> Iterator[tuple[Entry, Split | None]]:
    """Yield each photo's split. Where the dataset gives none, its source's name may: `train/`."""
    named = {own.absolute(): split_of(own.absolute().stem) for own in dataset.sources}
    for entry in entries:
        sources = named if len(named) == 1 else entry.path.absolute().parents
        yield entry, entry.split or next(filter(None, map(named.get, sources)), None)


def held_out_predictions(
    survey: Survey,
    groups: Indices,
    are_training: bool | None,
    trained_on: Set[str] | None,
    seed: int,
    folds: Indices | None = None,
) -> Predictions:
    """Return the model's predictions, with those on its training photos cross-fitted.

    Args:
        survey: The photos and the model's own outputs.
        groups: For each photo, the group that it is held out with.
        are_training: Whether the user says that the model was trained on the audited photos. With
            None, their splits decide.
        trained_on: For a probe, the `photo_key` of each photo that its head was fitted to. It
            takes the place of the splits.
        seed: It decides the folds.
        folds: Folds to use instead, counted from 0.
    """
    photos, activation = survey.photos, survey.model.spec.activation
    label = np.array([p.class_ids[0] if len(p.class_ids) == 1 else NO_LABEL for p in photos])
    folds = assign_folds(label, groups, seed) if folds is None else folds
    parts = (slice(start, start + _CHUNK) for start in range(0, len(label), _CHUNK))
    summaries = [_summary(survey.logits[rows], label[rows], activation) for rows in parts]
    own = [np.concatenate(column) for column in zip(*summaries, strict=True)]
    is_right, is_guess = own[0] == label, False
    is_audited = np.array([not photo.is_against for photo in photos])
    is_recorded = trained_on is not None and are_training is None
    if trained_on is not None and is_recorded:
        training = np.array([photo.digest[:KEY_LENGTH] in trained_on for photo in photos])
    elif are_training is not None:
        training = is_audited & are_training
    else:
        training = np.array([photo.entry.split == "train" for photo in photos])
        unknown = is_audited & [photo.entry.split in (None, "other") for photo in photos]
        judged = unknown & (label != NO_LABEL)
        if is_guess := bool(judged.any() and is_right[judged].mean() >= MEMORIZED):
            training |= unknown

    rows = np.flatnonzero(training & (label != NO_LABEL))
    if len(rows):
        is_common = np.bincount(label[rows])[label[rows]] >= FOLDS
        rows = rows[is_common & can_be_held_out(label[rows], folds[rows])]
    classes, targets = np.unique(label[rows], return_inverse=True)
    fitted, is_cross_fitted = [column.copy() for column in own], np.zeros(len(label), bool)
    if len(classes) > 1:
        for part, logits in cross_fitted_logits(survey.features[rows], targets, folds[rows]):
            predicted, rival, *values = _summary(logits, targets[part], "softmax")
            for column, new in zip(
                fitted, [classes[predicted], classes[rival], *values], strict=True
            ):
                column[rows[part]] = new
        # A model that does worse than that head has memorized nothing, and speaks for itself.
        if is_recorded or is_right[rows].sum() > (fitted[0] == label)[rows].sum():
            own, is_cross_fitted[rows] = fitted, True
    predicted, rival, margin, doubt = own
    flags = training, is_cross_fitted, folds, is_guess, trained_on is not None
    return Predictions(label, predicted, rival, margin, doubt, *flags)


def _summary(logits: Floats, label: Indices, activation: str) -> list[np.ndarray]:
    """Return the `predicted`, `rival`, `margin` and `doubt` of these photos."""
    rows, others = np.arange(len(label)), np.array(logits)
    others[rows, label] = -np.inf
    rival, chances = others.argmax(axis=1), scores(torch.tensor(logits), activation).numpy()
    doubt = (1 + chances[rows, rival] - chances[rows, label]) / 2
    return [logits.argmax(axis=1), rival, logits[rows, label] - logits[rows, rival], doubt]
