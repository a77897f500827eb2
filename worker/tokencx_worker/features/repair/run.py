"""A whole repair, from a model and photos to new parameters and a verdict. It knows no home."""

from collections.abc import Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import partial

import numpy as np
from torch import Tensor

from tokencx_bank_store.concept_refs import concepts_by_class
from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.saved import SavedConcept
from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import FrontEnd, InvalidOption, option, spell
from tokencx_core.schemas.audit import Audit, AuditedPhoto, Slice
from tokencx_core.schemas.repair import RemedyRecord, Repair, RepairOptions, ShortcutRecord
from tokencx_core.text import printable
from tokencx_worker.features.audit.predictions import Flags, Predictions, held_out_predictions
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import PhotoLost, Survey, Surveyed, survey
from tokencx_worker.features.audit.verdict import finding_of
from tokencx_worker.features.repair import shortcuts
from tokencx_worker.features.repair.audits import audited_photos
from tokencx_worker.features.repair.counterfactuals import Case, Editor
from tokencx_worker.features.repair.examples import (
    HELD_OUT,
    MIN_AGAINST,
    Candidate,
    Examples,
    best_of,
    in_chunks,
    margins_of_selection,
)
from tokencx_worker.features.repair.files import RepairResult, pictures_of
from tokencx_worker.features.repair.photos import chosen_photos
from tokencx_worker.features.repair.remedies import Remedies
from tokencx_worker.features.repair.shortcuts import NO_GROUP, Shortcut
from tokencx_worker.features.repair.verdict import Judgement
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import OnProgress, RunLog, Skipped, ignore
from tokencx_worker.passes.reading import announce
from tokencx_worker.validation.duplicates import Indices, near_duplicate_groups
from tokencx_worker.validation.folds import assign_folds, check_split_by, holdout_groups
from tokencx_worker.validation.rates import rate

_MAX_FOLDS = 10


@dataclass(frozen=True)
class Resources:
    """What a repair's options name, opened by the caller, and what a home can add.

    Attributes:
        audit: The audit of `from_audit` or `audit_job`.
        bank: The bank of `concepts`, or the audit's own.
        saved_concept: The concept of `saved_concept`.
        masks: The files in the folder `masks`.
        cache: It keeps the passes through the model, so that a stopped repair resumes.
        trained_on: For a probe, its `probing.training_photos`.
        tunable: If given, only parameters with these names may be tuned.
        front_end: It decides how the report spells an option.
    """

    audit: Audit | None = None
    bank: ConceptBank | None = None
    saved_concept: SavedConcept | None = None
    masks: Dataset | None = None
    cache: PassCache = field(default_factory=PassCache)
    trained_on: Set[str] | None = None
    tunable: Collection[str] | None = None
    front_end: FrontEnd = "python"


def run(
    model: LoadedModel,
    photos: Dataset,
    options: RepairOptions,
    progress: OnProgress = ignore,
    *,
    resources: Resources,
) -> RepairResult:
    """Find new values for a model's last parameters, with which it relies less on a shortcut.

    Args:
        model: A classifier with a feature map. It is not changed.
        photos: The labelled photos, read with the model's classes, and with any boxes and groups.
        options: The options. Those that name a file or a stored thing are left to the caller.
        progress: Receives the progress, the notes and the skipped photos.
        resources: What those options name.
    """
    audit, bank = resources.audit, resources.bank
    options.check(model.spec, has_audit=audit is not None)
    if audit:
        options.check_audit(audit, model.spec, model.fingerprint)
    else:
        _check_columns(photos, options.group, options.split_by)
    if bank:
        model.check_bank(bank)
    training, held_out = chosen_photos(photos, model.spec, options, resources.masks)
    log, lost = RunLog(progress), set[Entry]()
    announce(photos, log)
    whole, block = Stage.whole(log), (bank or model.spec).block
    while True:
        surveying, rest = whole.split(2, 3)
        report = surveying.called("Running the model").relay
        surveyed = survey(
            model, training, resources.cache, report, against=held_out, block=block, skip=lost
        )
        if len({photo.class_ids for photo in surveyed.photos if not photo.is_against}) < 2:
            raise photos.refusal(f"{photos} has usable photos of under two classes; add some.")
        try:
            return _repair(surveyed, photos, options, resources, log, rest)
        except PhotoLost as error:  # start again without it; the passes so far are in the cache
            log(Skipped(error.entry.path, error.reason))
            lost.add(error.entry)


def _repair(
    surveyed: Survey,
    dataset: Dataset,
    options: RepairOptions,
    resources: Resources,
    log: RunLog,
    stage: Stage,
) -> RepairResult:
    audit, model, seed = resources.audit, surveyed.model, options.seed
    records = audited_photos(audit, surveyed) if audit else {}
    photos = [_with_metadata(photo, records.get(photo)) for photo in surveyed.photos]
    entries = [photo.entry for photo in photos]
    split_by = options.split_by or (audit.split_by if audit and records else None)
    _check_columns(replace(dataset, entries=entries), options.group, split_by)
    duplicates = near_duplicate_groups(surveyed.layouts, surveyed.features)
    together = holdout_groups(entries, duplicates, split_by)
    are_training = options.training
    if are_training is None and resources.trained_on is None:
        are_training = any(record.cross_fitted for record in records.values()) or None
    predict = partial(held_out_predictions, surveyed, together, are_training, resources.trained_on)
    shortcut = _shortcut(surveyed, photos, records, predict(seed), options, resources)

    is_training = np.array([not photo.is_against for photo in photos])
    classes = _classes(surveyed, shortcut)
    strata = (classes * (len(shortcut.names) + 1) + shortcut.groups)[is_training]
    folds, count = np.full(len(photos), HELD_OUT), min(round(1 / options.held_out), _MAX_FOLDS)
    folds[is_training] = assign_folds(strata, together[is_training], seed, count)
    old = predict(seed, folds - HELD_OUT)  # on the same folds, so that the two are compared fairly
    editor = Editor(surveyed, shortcut.artefacts)
    cases = editor.cases([p for p in surveyed.photos if not p.is_against], folds, seed)
    examples = _examples(surveyed, shortcut, classes, folds, cases)
    if len(examples.known) < 2 - examples.is_multi_label:
        raise InvalidOption(
            "Too few of the photos are independent of each other to hold any out; add photos"
            + (f", or give another {option('split_by')}." if split_by else " of other scenes.")
        )
    was_trained = bool(old.may_be_memorized[is_training].any())
    remedies = Remedies(surveyed, examples, editor, cases, options, resources.tunable, was_trained)
    candidates, edited_before = remedies.candidates(stage)

    before = np.concatenate([_was_right(surveyed, examples, old), edited_before > 0])
    best, after, tuned = None, before, dict[str, Tensor]()
    if candidates:
        best = best_of(examples, candidates, examples.is_training)
        margins = margins_of_selection(examples, candidates)
        tuned, margins[~examples.is_training] = best.fit()
        after = margins > 0
    is_judged = _judged(examples, together, log)
    is_memorized = bool(old.may_be_memorized[is_judged[: len(photos)]].any())
    judgement = Judgement(
        examples, shortcut, surveyed.labels, is_judged, before, after, is_memorized, bool(best)
    )
    is_kept = bool(best) and (options.force or not judgement.is_worse)
    judged = [photo for photo in surveyed.photos if is_judged[photo.row]]
    against = [photo for photo in judged if examples.is_against[photo.row]]
    warnings = [*log.warnings, *judgement.warnings(), *_unchecked(surveyed, examples, best)]
    next_step = f"Use the module that was returned. {model.spec.name} is unchanged."
    if not is_kept:
        next_step = "No model was kept." + f" To keep it anyway, give {option('force')}." * bool(
            best
        )
    removed = [one.concepts for one in shortcut.artefacts if one.concepts]
    report = Repair(
        verdict=judgement.verdict,
        summary=judgement.summary,
        shortcut=ShortcutRecord(
            source=shortcut.source,
            title=printable(shortcut.title),
            against=[photo.name for photo in against],
        ),
        is_worse=judgement.is_worse,
        is_kept=is_kept,
        judged_by="held_out_photos" if judged[0].is_against else "cross_validation",
        accuracy=[*judgement.rows.values()],
        groups=judgement.groups,
        classes=judgement.classes,
        remedies=[*_remedy_records(examples, candidates, best)],
        to_collect=judgement.to_collect,
        next_step=spell(next_step, resources.front_end),
        warnings=[printable(spell(warning, resources.front_end)) for warning in warnings],
        model=model.spec.name,
        fingerprint=model.fingerprint,
        bank=resources.bank.name if resources.bank and removed else "",
        new_model=options.name,
        new_fingerprint="",
        new_bank="",
        precision=model.precision,
        seed=seed,
        created_at=datetime.now(UTC).replace(microsecond=0),
        removed=removed,
        tuned_on=int(is_training.sum()) * bool(best),
        held_out=[photo.name for photo in judged],
    )
    pictures = pictures_of(editor, cases, against, judgement)
    stage.reach(1)
    return RepairResult(report, tuned if is_kept else {}, pictures, editor, cases)


def _check_columns(dataset: Dataset, group: str | None, split_by: str | None) -> None:
    check_split_by(dataset, split_by)
    check_split_by(dataset, group, keyword="group")


def _with_metadata(photo: Surveyed, record: AuditedPhoto | None) -> Surveyed:
    """Add the columns that the audit had, so that its table need not be named again."""
    metadata = {**(record.metadata if record else {}), **photo.entry.metadata}
    return replace(photo, entry=replace(photo.entry, metadata=metadata))


def _shortcut(
    surveyed: Survey,
    photos: Sequence[Surveyed],
    records: Mapping[Surveyed, AuditedPhoto],
    old: Predictions,
    options: RepairOptions,
    resources: Resources,
) -> Shortcut:
    audit, bank = resources.audit, resources.bank
    if options.group:
        return shortcuts.from_column(surveyed, photos, options.group, old.predicted)
    if resources.saved_concept:
        return shortcuts.from_saved_concept(surveyed, resources.saved_concept, old.predicted)
    if resources.masks:
        return shortcuts.from_masks(surveyed, resources.masks, old.predicted)
    if options.concepts:
        assert bank
        chosen = concepts_by_class(bank, surveyed.model.spec, options.concepts)
        return shortcuts.from_concepts(surveyed, bank, chosen, "concepts")
    assert audit
    if isinstance(found := finding_of(audit, options.finding_in(audit)), Slice):
        return shortcuts.from_slice(surveyed, audit, found, records, bank)
    if bank is None:
        raise InvalidOption(f"The audit's bank {audit.bank!r} is gone; run the audit again.")
    shortcut = shortcuts.from_concepts(surveyed, bank, {found.class_id: found.concepts}, "suspect")
    return replace(shortcut, title=f"“{found.name}”") if found.name else shortcut


def _classes(surveyed: Survey, shortcut: Shortcut) -> Indices:
    """Return the class by which each photo is grouped: of several, one that the shortcut serves."""
    served = [~shortcut.against[:, one.group] for one in shortcut.artefacts]
    return np.array(
        [
            max(photo.class_ids, key=lambda at: any(own[at] for own in served))
            if photo.class_ids
            else len(surveyed.labels)
            for photo in surveyed.photos
        ]
    )


def _examples(
    surveyed: Survey, shortcut: Shortcut, classes: Indices, folds: Indices, cases: Sequence[Case]
) -> Examples:
    hosts, donors, groups = [*range(len(classes))], [*range(len(classes))], [*shortcut.groups]
    for case in cases:
        artefact = shortcut.artefacts[case.artefact]
        hosts += [case.photo.row] * 2
        donors += [case.donor.row, case.photo.row]
        groups += [artefact.group, artefact.bare]
    has_group = np.array(groups) != NO_GROUP
    return Examples(
        labels=[surveyed.photos[row].class_ids for row in hosts],
        classes=classes[hosts],
        groups=np.where(has_group, groups, len(shortcut.names)),
        is_against=shortcut.against[classes[hosts], groups] & has_group,
        versions=np.array([0] * len(classes) + [1, 2] * len(cases)),
        folds=folds[hosts],
        donor_folds=folds[donors],
        class_count=len(surveyed.labels),
        is_multi_label=surveyed.model.spec.multi_label,
    )


def _was_right(surveyed: Survey, examples: Examples, old: Predictions) -> Flags:
    """Return where the old model is right. On its training photos, that is cross-fitted."""
    parts = in_chunks(np.arange(len(surveyed.photos)))
    own = np.concatenate([examples.margins(rows, surveyed.logits[rows]) for rows in parts]) > 0
    return np.where(old.is_cross_fitted, old.is_right & (own | (not examples.is_multi_label)), own)


def _judged(examples: Examples, together: Indices, log: RunLog) -> Flags:
    """Return the dataset's own held-out photos if they can judge, and else the training photos."""
    is_training, is_apart = examples.is_training & examples.is_real, ~examples.is_training
    leaked = np.isin(together, together[is_training[: len(together)]]) & is_apart[: len(together)]
    is_apart[np.flatnonzero(leaked)] = False
    if leaked.any():
        log.warn(
            f"{leaked.sum()} held-out photos are left out, since a near-duplicate or another photo "
            "of their group is among the training photos."
        )
    needed = min(MIN_AGAINST, (is_training & examples.is_against).sum())
    if is_apart.any() and (is_apart & examples.is_against).sum() >= needed:
        return is_apart
    if is_apart.any():
        log.warn(
            "Too few of the held-out photos go against the shortcut, so the repair is judged by "
            "cross-validation on the training photos."
        )
    return is_training


def _unchecked(surveyed: Survey, examples: Examples, best: Candidate | None) -> Iterator[str]:
    if best and (lacking := len(surveyed.labels) - len(examples.known)):
        kept = "exactly as they were" if best.remedy.endswith("head") else "close to what they were"
        yield (
            f"{lacking} of the model's {len(surveyed.labels)} classes have too few training photos "
            f"here, or none. Their logits stay {kept}, but nothing shows whether the repaired "
            "classes now take some of their photos."
        )


def _remedy_records(
    examples: Examples, candidates: Sequence[Candidate], best: Candidate | None
) -> Iterator[RemedyRecord]:
    is_real = examples.is_training & examples.is_real
    for name in dict.fromkeys(one.remedy for one in candidates):
        own = best_of(examples, [c for c in candidates if c.remedy == name], examples.is_training)
        yield RemedyRecord(
            name=name,
            description=own.description,
            is_chosen=own is best,
            against=rate(own.margins[is_real & examples.is_against] > 0),
            elsewhere=rate(own.margins[is_real & ~examples.is_against] > 0),
        )
