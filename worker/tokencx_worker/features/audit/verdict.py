"""An audit's status, the reason for it, and what to do next."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tokencx_core.errors import per_front_end
from tokencx_core.schemas.audit import Audit, Finding, NextStep, Slice, Status, Suspect
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.bank import MIN_PHOTOS
from tokencx_worker.features.audit.predictions import Predictions
from tokencx_worker.features.audit.properties import PROPERTIES
from tokencx_worker.features.audit.slices import MIN_PER_CLASS, correlation
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.folds import FOLDS
from tokencx_worker.validation.rates import in_words, percent, rate, sure_gap

_MIN_FOR_FINDING = 10  # for any finding to count
_MIN_FOR_CLEAR = 20  # photos in each of two classes
_MAX_UNCHECKED = 0.5  # the share of photos in classes that were too small to search for slices
_MAX_LEAKED = 0.1
_SAME_PHOTOS, _PROVEN = 0.7, 0.5
_WEAK_GROUP = 0.1  # in accuracy: how far a group must surely lie below all the rest
_NOT_TRAINING = per_front_end(
    cli="--no-training", python="training=False", http="'training': false"
)


@dataclass(frozen=True)
class Coverage:
    """What the audit could examine.

    Attributes:
        predictions: The held-out predictions of all surveyed photos.
        labelled: The audited photos that have one label.
        sliced: Those among which slices were sought.
        blind_classes: The classes whose concepts the bank cannot see.
        concept_groups: How many were ranked.
    """

    predictions: Predictions
    labelled: Indices
    sliced: Indices
    blind_classes: Sequence[str]
    concept_groups: int


def conclusion(audit: Audit, coverage: Coverage, repair_command: str | None) -> dict[str, Any]:
    """Return the fields `status`, `verdict`, `findings`, `checked` and `next_steps`.

    Args:
        audit: An audit with all its other fields.
        coverage: What it could examine.
        repair_command: The command that repairs its leading finding, if there is one to offer.
    """
    findings = _ranked(audit)
    leading = finding_of(audit, findings[0]) if findings else None
    summary = "" if leading is None else _summary(leading, coverage)
    is_strong = leading is not None and leading.strength == "strong"
    status: Status
    if reason := _no_basis(audit, coverage) or (not is_strong and _unreliable(audit, coverage)):
        status, verdict = "inconclusive", f"This audit is inconclusive. {reason}"
    elif is_strong:
        status, verdict = (
            "shortcut",
            f"The model relies on something other than the class. {summary}",
        )
    elif leading:
        status = "possible"
        verdict = f"The model may rely on something other than the class. {summary}"
    elif reason := _incomplete(audit, coverage):
        status, verdict = "inconclusive", f"This audit is inconclusive. {reason}"
    else:
        status = "clear"
        verdict = (
            f"No shortcut was found in these {len(coverage.labelled)} photos. The audit checked "
            "their recurring concepts, overall appearance, surroundings, and image and file "
            f"properties{', and their metadata' if audit.columns else ''}."
        )
    return {
        "status": status,
        "verdict": " ".join([verdict, *_weak_group(audit)]),
        "findings": findings,
        "checked": [*_checked(audit, coverage)],
        "next_steps": [*_next_steps(audit, status, leading, coverage, repair_command)],
    }


def finding_of(audit: Audit, finding: Finding) -> Slice | Suspect:
    return (audit.slices if finding.kind == "slice" else audit.suspects)[finding.index]


def accuracy_sentences(audit: Audit) -> Iterator[str]:
    """Yield the overall accuracy of each set, and what it covers."""
    for photos in filter(None, (audit, audit.against)):
        own, fitted = photos.accuracy, photos.cross_fitted_accuracy
        if own is None:
            continue
        judged = sum(photo.correct is not None for photo in photos.photos)
        which = "held-out photos" if own.photos < judged else "photos"
        yield f"On the {which} of {photos.source}, the model is right on {in_words(own)}."
        if fitted:
            yield (
                f"On its training photos, the cross-validated accuracy is {in_words(fitted)}. For "
                f"that figure, the last layer was refitted in each of {FOLDS} folds."
            )
        if binary := photos.binary:
            yield (
                f"With “{binary.positive}” as the positive class, the "
                f"{'cross-validated ' * binary.is_cross_fitted}sensitivity is "
                f"{in_words(binary.sensitivity)}, the specificity {in_words(binary.specificity)}, "
                f"and the AUC {binary.auc:.2f}."
            )


def limits(
    surveyed: Survey, predictions: Predictions, sources: Sequence[str], blind: Sequence[str]
) -> Iterator[str]:
    """Yield what the audit could not see or had to assume."""
    for is_against, source in enumerate(sources):
        own = [photo.entry for photo in surveyed.photos if photo.is_against == is_against]
        if bare := sum(not entry.class_ids and not entry.is_negative for entry in own):
            yield (
                f"{bare} of the {len(own)} photos of {source} have no label. Each counts for its "
                "predicted class, so their errors cannot be seen."
            )
    if surveyed.model.spec.multi_label:
        yield (
            "A photo counts as right only if the model gives it exactly its labels. Slices and "
            "groups cover the photos with one label, and judge the class with the highest score."
        )
    elif several := sum(len(photo.class_ids) > 1 for photo in surveyed.photos):
        yield (
            f"{several} photos are left out of the accuracy, since they have several labels and "
            "the model gives one."
        )
    if predictions.is_guess:
        yield (
            "The model is right on nearly every photo, so these were taken for its training "
            f"photos. If they are not, give {_NOT_TRAINING}."
        )
    if blind:
        yield (
            f"The bank cannot see the concepts of {sentences.listed(blind)} in these photos, so "
            "their suspects may be missed."
        )
    explained = surveyed.explained_for
    if small := [at for at in surveyed.by_class if len(explained.get(at, ())) < MIN_PHOTOS]:
        yield (
            f"A class needs {MIN_PHOTOS} photos to show what recurs. {len(small)} have fewer, such "
            f"as {surveyed.labels[small[0]]}."
        )


def _summary(finding: Slice | Suspect, coverage: Coverage) -> str:
    if isinstance(finding, Suspect):
        return sentences.suspect_summary(finding)
    against, is_fitted = finding.accuracy_against, coverage.predictions.is_cross_fitted
    if against and sentences.counted(against) in finding.summary and is_fitted.any():
        return f"{finding.summary} For training photos, these accuracies are cross-validated."
    return finding.summary


def _ranked(audit: Audit) -> list[Finding]:
    """Order the findings. A slice that real photos have tested leads a suspect of its strength,
    unless pasting has proven that suspect to be the slice's cause."""

    def explains_a_slice(suspect: Suspect) -> bool:
        if max(suspect.signs.flips or 0, suspect.signs.recovery or 0) < _PROVEN:
            return False
        shown = set(suspect.photos)
        shows = np.array([photo.path in shown for photo in audit.photos])
        sides = np.array([photo.sides for photo in audit.photos], bool).T
        return any(abs(correlation(shows, own)) >= _SAME_PHOTOS for own in sides)

    def rank(finding: Finding) -> tuple[bool, int]:
        one = finding_of(audit, finding)
        if isinstance(one, Suspect):
            return one.strength != "strong", 0 if explains_a_slice(one) else 2
        return one.strength != "strong", 1 if sure_gap(
            one.accuracy_with, one.accuracy_against
        ) else 3

    findings = [Finding(kind="slice", index=at) for at in range(len(audit.slices))]
    findings += [Finding(kind="suspect", index=at) for at in range(len(audit.suspects))]
    return sorted((f for f in findings if finding_of(audit, f).strength != "weak"), key=rank)


def _no_basis(audit: Audit, coverage: Coverage) -> str | None:
    """Return why no finding at all can be trusted."""
    if (count := len(audit.photos)) < _MIN_FOR_FINDING:
        return f"It has only {count} photo{'s' * (count > 1)}, which is too few to tell."
    labels = {photo.label for photo in audit.photos if photo.label}
    if len(classes := labels or {photo.predicted for photo in audit.photos}) == 1:
        return (
            f"All photos are of one class, {classes.pop()}, and a shortcut shows only between "
            "classes."
        )
    return None


def _unreliable(audit: Audit, coverage: Coverage) -> str | None:
    """Return why, without a strong finding, the photos say nothing either way."""
    held, rows = coverage.predictions, coverage.labelled
    if len(audit.photos) < 2 * _MIN_FOR_CLEAR:
        return f"It has only {len(audit.photos)} photos, which is too few to rule a shortcut out."
    if not (accuracy := rate(held.is_right[rows])):
        return None
    classes, numbers = np.unique(held.label[rows], return_inverse=True)
    balanced = np.mean(np.bincount(numbers, held.is_right[rows]) / np.bincount(numbers))
    error = (accuracy.interval[1] - accuracy.interval[0]) / 2
    if accuracy.value < 0.5 or balanced - error <= 1 / len(classes):
        how = "mostly wrong" if accuracy.value < 0.5 else "no better than guessing"
        return (
            f"The model is {how}, with an accuracy of {in_words(accuracy)}, and the audit found no "
            "reason. Check the labels, the order of the classes and the preprocessing."
        )
    return None


def _incomplete(audit: Audit, coverage: Coverage) -> str | None:
    """Return why finding nothing is no all-clear."""
    held, labelled, sliced = coverage.predictions, coverage.labelled, coverage.sliced
    if not len(labelled):
        return "No photo has exactly one label, so the audit cannot compare errors between kinds."
    sizes = [count for _, count in Counter(held.label[sliced].tolist()).most_common(2)]
    if len(sizes) < 2 or sizes[1] < _MIN_FOR_CLEAR:
        return (
            f"Nothing was found, but it takes {_MIN_FOR_CLEAR} labelled photos in each of two "
            "classes to rule a shortcut out."
        )
    if len(sliced) < (1 - _MAX_UNCHECKED) * len(audit.photos):
        return (
            f"Nothing was found, but only {len(sliced)} of the {len(audit.photos)} photos could be "
            "searched for shortcuts with no location. Audit labelled photos of fewer classes."
        )
    if coverage.blind_classes:
        return (
            "Nothing was found, but the bank cannot see the concepts of "
            f"{sentences.listed(coverage.blind_classes)} in these photos."
        )
    leaked = {name for leak in (audit.data.leaks if audit.data else ()) for name in leak.photos[1:]}
    if len(leaked) >= _MAX_LEAKED * (audit.accuracy.photos if audit.accuracy else 1):
        return (
            f"Nothing was found, but {len(leaked)} photos leak between the splits, so the model "
            "may know the held-out photos already."
        )
    return None


def _weak_group(audit: Audit) -> Iterator[str]:
    """Yield the worst group of the metadata, if it is surely worse than the other photos."""
    for column in audit.columns[:1]:
        if worst := column.worst:
            others = [group.accuracy for group in column.groups if group is not worst]
            rest = rate(at < own.count for own in others for at in range(own.photos))
            if (sure_gap(rest, worst.accuracy) or 0) >= _WEAK_GROUP:
                yield (
                    f"The worst group is “{worst.label}” with “{worst.group}” in the column "
                    f"“{column.name}”, at {percent(worst.accuracy.value)} "
                    f"({worst.accuracy.count} of {worst.accuracy.photos})."
                )


def _checked(audit: Audit, coverage: Coverage) -> Iterator[str]:
    tested = sum((one.signs.loss, one.signs.lift) != (None, None) for one in audit.suspects)
    groups = f"{coverage.concept_groups} group{'s' * (coverage.concept_groups != 1)}"
    yield f"Local shortcuts, among {groups} of recurring concepts. " + (
        f"The likeliest {f'{tested} were' if tested > 1 else 'one was'} tested by pasting."
        if tested
        else "None was suspicious enough to be tested by pasting."
    )
    if len(sliced := coverage.sliced):
        classes = len(np.unique(coverage.predictions.label[sliced]))
        yield (
            f"Shortcuts with no location, among {len(sliced)} photos of {classes} classes: "
            "clusters of the model's inner features and of colour and texture, the outer part of "
            f"the photos, the file format, and {len(PROPERTIES)} properties such as brightness, "
            "sharpness and resolution."
        )
    else:
        yield (
            "Shortcuts with no location were not checked. That takes two classes with "
            f"{MIN_PER_CLASS} labelled photos each."
        )
    if audit.columns:
        names = sentences.listed([f"“{column.name}”" for column in audit.columns])
        yield f"Metadata: the accuracy by class and by {names}."
    yield "The data: near-duplicates, leaks between splits, and labels that are probably wrong."
    yield (
        "No audit can see a shortcut that these photos do not show, or one that always comes with "
        "the class and looks like part of it."
    )


def _next_steps(
    audit: Audit,
    status: Status,
    leading: Slice | Suspect | None,
    coverage: Coverage,
    repair_command: str | None,
) -> Iterator[NextStep]:
    held = coverage.predictions
    if leading and status != "inconclusive":
        if isinstance(leading, Suspect):
            text = "Look at the suspect's crops, and decide whether it belongs to the class."
        else:
            text = "Look at both kinds of photo, and decide whether their difference should matter."
        yield NextStep(text=text)
        if repair_command is not None:
            text = "If the model should not rely on it, repair the model."
            yield NextStep(text=text, command=repair_command or None)
        elif not held.is_training[coverage.labelled].any():
            text = "To repair the model, audit its training photos and repair it on those."
            yield NextStep(text=f"{text} Keep these photos for testing.")
        if isinstance(leading, Slice) and (rare := _rare_groups(leading)):
            yield NextStep(text=f"Collect more photos that go against it: {rare}.")
    elif status == "inconclusive":
        text = f"Audit {_MIN_FOR_CLEAR} or more labelled photos of each class, ideally held out."
        if coverage.blind_classes:
            text = "Audit again without naming a bank, so that one is fitted to these photos."
        yield NextStep(text=text)
    if held.is_training[coverage.labelled].all() and status != "inconclusive":
        text = "Confirm this on held-out photos, ideally from another source."
        yield NextStep(text=text)
    if audit.data and audit.data.leaks:
        yield NextStep(text="Move each group of leaking photos into one split, and train again.")
    if audit.data and (count := len(audit.data.doubtful_labels)):
        labels = f"{count} label{'s' * (count > 1)}"
        yield NextStep(text=f"Check the {labels} that the model contradicts confidently.")


def _rare_groups(found: Slice) -> str:
    """Return the classes and sides that go against a slice, if they have few photos."""
    against, with_it = found.accuracy_against, found.accuracy_with
    if against and (not with_it or against.photos >= with_it.photos / 2):
        return ""
    first, second = found.sides
    pairs = (first, second), (second, first)
    return ", and ".join(
        f"{sentences.quoted(own.classes, 'or')} photos like the examples of “{other.name}”"
        for own, other in pairs
        if own.classes
    )
