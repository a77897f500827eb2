"""A whole audit, from a model and photos to its findings. It knows no settings and no home."""

from collections import Counter
from collections.abc import Callable, Sequence, Set
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime

import numpy as np

from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.suggestions import Suggested
from tokencx_core.datasets import Dataset, Entry, shuffled
from tokencx_core.errors import FrontEnd, spell
from tokencx_core.schemas.audit import (
    Against,
    Audit,
    AuditOptions,
    check_bank_kind,
)
from tokencx_core.text import printable
from tokencx_worker.features.audit.bank import BankMaps, fit_bank
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.data_checks import data_checks, doubtful_labels
from tokencx_worker.features.audit.drift import TwoSets, representative
from tokencx_worker.features.audit.drift_records import DriftRecords
from tokencx_worker.features.audit.gates import audit_gates, check_gates
from tokencx_worker.features.audit.metadata import column_accuracies, groupings
from tokencx_worker.features.audit.naming import KnownNames, Namer
from tokencx_worker.features.audit.pictures import Album
from tokencx_worker.features.audit.predictions import NO_LABEL, held_out_predictions, splits_of
from tokencx_worker.features.audit.records import PhotoRecords, SuspectRecords
from tokencx_worker.features.audit.report import AuditResult
from tokencx_worker.features.audit.signs import strength
from tokencx_worker.features.audit.slice_records import slice_record
from tokencx_worker.features.audit.slices import search_slices, testable_rows
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import PhotoLost, Survey, survey
from tokencx_worker.features.audit.suspects import Candidate, find_suspects
from tokencx_worker.features.audit.verdict import Coverage, conclusion, limits
from tokencx_worker.features.name.siglip import Siglip
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import OnProgress, RunLog, Skipped, ignore
from tokencx_worker.passes.reading import announce
from tokencx_worker.validation.duplicates import members, near_duplicate_groups
from tokencx_worker.validation.folds import check_split_by, holdout_groups


@dataclass(frozen=True)
class Resources:
    """What a caller with a home can add to an audit.

    Attributes:
        cache: It keeps the passes through the model, so that a stopped audit resumes.
        trained_on: For a probe, its `probing.training_photos`.
        names_of: Returns the names that a bank's concepts already have.
        load_siglip: Loads the model that suggests names. Without it, none are suggested.
        repair_command: The command to offer for repairing a finding. An empty one advises the
            repair with no command.
        front_end: It decides how the warnings spell an option.
        on_listing: Is given the chosen photos before any is read, in the order of their `index`.
    """

    cache: PassCache = field(default_factory=PassCache)
    trained_on: Set[str] | None = None
    names_of: Callable[[ConceptBank], KnownNames] = lambda bank: KnownNames()
    load_siglip: Callable[[], Siglip] | None = None
    repair_command: str | None = None
    front_end: FrontEnd = "python"
    on_listing: Callable[[Sequence[Entry]], None] = lambda entries: None


def run(
    model: LoadedModel,
    photos: Dataset,
    options: AuditOptions,
    progress: OnProgress = ignore,
    *,
    against: Dataset | None = None,
    bank: ConceptBank | None = None,
    resources: Resources | None = None,
) -> AuditResult:
    """Find the shortcuts that a model relies on, and the faults of its data.

    Args:
        model: A classifier with a feature map.
        photos: The photos, read with the model's classes, and with any boxes and groups.
        options: The options. Those that name a file or a bank are left to the caller.
        progress: Receives the progress, the notes and the skipped photos.
        against: A second set, to compare the first with.
        bank: The bank whose concepts are examined. By default one is fitted to the photos.
        resources: A cache, names and the like.
    """
    options.check_model(model.spec)
    check_split_by(photos, options.split_by)
    check_gates(options, photos, has_against=against is not None)
    if bank is not None:
        check_bank_kind(bank.name, bank.kind)
        model.check_bank(bank)
    log, resources = RunLog(progress), resources or Resources()
    datasets, block = [photos, *filter(None, [against])], (bank or model.spec).block
    for dataset in datasets:
        announce(dataset, log)
    first, *others = (_chosen(dataset, options.per_class, options.seed) for dataset in datasets)
    second, lost = others[0] if others else [], set[Entry]()
    resources.on_listing([*first, *second])
    whole = Stage.whole(log)
    while True:
        surveying, rest = whole.split(len(first) + len(second), len(first) / 2 + 400)
        report = surveying.called("Running the model").relay
        surveyed = survey(
            model, first, resources.cache, report, against=second, block=block, skip=lost
        )
        for is_against, dataset in enumerate(datasets):
            if not any(photo.is_against == is_against for photo in surveyed.photos):
                raise dataset.refusal(f"{dataset} has no usable photo; add some.")
        try:
            return _analyse(surveyed, datasets, options, bank, resources, log, rest)
        except PhotoLost as error:  # start again without it; the passes so far are in the cache
            log(Skipped(error.entry.path, error.reason))
            lost.add(error.entry)


def _analyse(
    surveyed: Survey,
    datasets: Sequence[Dataset],
    options: AuditOptions,
    named_bank: ConceptBank | None,
    resources: Resources,
    log: RunLog,
    stage: Stage,
) -> AuditResult:
    photos, model, seed = surveyed.photos, surveyed.model, options.seed
    slicing, fitting, suspecting, describing = stage.split(1, 3, 4, 2)
    sources = [printable(_source_name(dataset)) for dataset in datasets]
    album = Album(surveyed)
    namer = Namer(surveyed, resources.load_siglip if options.suggest_names else None, log)

    slicing.called("Looking for slices").reach(0)
    duplicates = near_duplicate_groups(surveyed.layouts, surveyed.features)
    together = holdout_groups([photo.entry for photo in photos], duplicates, options.split_by)
    predictions = held_out_predictions(
        surveyed, together, options.training, resources.trained_on, seed
    )
    is_audited = np.array([not photo.is_against for photo in photos])
    labelled = np.flatnonzero(is_audited & (predictions.label != NO_LABEL))
    columns, sliced = groupings(photos, datasets[0].columns), testable_rows(predictions, is_audited)
    slices = search_slices(surveyed, predictions, sliced, columns) if len(sliced) else []

    bank = named_bank or fit_bank(surveyed, seed, fitting.called("Fitting concepts"))
    maps = BankMaps(surveyed, bank) if bank else None
    names = resources.names_of(bank) if bank else KnownNames()
    candidates, blind = list[Candidate](), [*surveyed.explained_for]
    if maps:
        known = names.suggested

        def suggest(groups: Sequence[ConceptGroup]) -> Suggested:
            unnamed = [group for group in groups if group.class_id not in known and not named_bank]
            return known | namer.concepts(maps, unnamed)

        candidates, suggested = find_suspects(
            maps, predictions.predicted, suggest, seed, suspecting
        )
        names = replace(names, suggested=suggested)
        blind = maps.blind_classes() if named_bank else []

    describing.called("Writing the report").reach(0)
    suspects = SuspectRecords(maps, candidates, names, album)
    classes, copies = model.spec.classes, members(duplicates)
    positive = None if options.positive is None else classes.resolve(options.positive).class_id
    sets = PhotoRecords(surveyed, predictions, suspects, slices, copies, positive)
    compared, described = None, [slice_record(one, album, namer, columns) for one in slices]
    if len(datasets) > 1:
        is_counted = representative(photos, datasets if options.per_class else (), seed)
        both = TwoSets(surveyed, predictions, ~is_audited, is_counted, duplicates, together, seed)
        drift = DriftRecords(both, slices, described, suspects).fields()
        compared = Against(**dict(sets.of_set(sources[1], is_against=True)), **drift)
    is_explained = np.zeros(len(photos), bool)  # by a finding, and so not by a wrong label
    for one in slices:
        is_explained[one.against] |= one.strength == "strong"
    for candidate in candidates:
        if strength(candidate.signs) == "strong":
            own = candidate.group.class_id
            is_explained |= [(p in candidate.shown) != (own in p.classes) for p in photos]
    doubtful = doubtful_labels(predictions, is_audited & ~is_explained)
    splits = [sources[1] if p.is_against else p.entry.split or sources[0] for p in photos]
    blind_labels = [surveyed.labels[at] for at in blind]
    warnings = [*log.warnings, *limits(surveyed, predictions, sources, blind_labels)]
    audit = Audit(
        **dict(sets.of_set(sources[0], is_against=False)),
        status="inconclusive",
        verdict="",
        inputs=[printable(str(path)) for path in datasets[0].sources],
        model=model.spec.name,
        fingerprint=model.fingerprint,
        precision=model.precision,
        bank=bank.name if bank else "",
        bank_sha256=bank.sha256 if bank else "",
        seed=seed,
        created_at=datetime.now(UTC).replace(microsecond=0),
        warnings=[printable(spell(warning, resources.front_end)) for warning in warnings],
        suspects=suspects.suspects(columns, slices),
        slices=described,
        columns=column_accuracies(columns, labelled, predictions, surveyed.labels),
        data=data_checks(album, predictions, copies, doubtful, splits, options.split_by),
        split_by=options.split_by,
        against=compared,
    )
    coverage = Coverage(predictions, labelled, sliced, blind_labels, len(candidates))
    audit = audit.model_copy(update=conclusion(audit, coverage, resources.repair_command))
    audit.gates = audit_gates(audit, coverage, options)
    describing.reach(1)
    return AuditResult(audit, album.pictures, bank, names.suggested)


def _chosen(dataset: Dataset, per_class: int | None, seed: int) -> list[Entry]:
    """Return the photos to audit, in the dataset's order. Unlabelled ones count as one class."""
    counts, left_out = Counter[int | None](), set()
    for entry in shuffled(dataset.entries, seed) if per_class else ():
        counts[entry.class_id] += 1
        if counts[entry.class_id] > (per_class or 0):
            left_out.add(entry)
    kept = (entry for entry in dataset.entries if entry not in left_out)
    return [replace(entry, split=split) for entry, split in splits_of(dataset, kept)]


def _source_name(dataset: Dataset) -> str:
    first, *rest = dataset.sources
    return f"{first} and {len(rest)} more" if len(rest) > 1 else str(dataset)
