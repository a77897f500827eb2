"""A whole audit, from photos to a folder with its report."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

from tokencx_bank_store import Bank, BankStore, ConceptNames
from tokencx_bank_store.choosing import bank_for_audit
from tokencx_bank_store.suggestions import Suggestions
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.datasets import Dataset, Entry, Sources, read_dataset
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots
from tokencx_core.schemas.audit import PICTURE_NAME, PICTURES, Against, Audit, AuditOptions
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_worker.features.audit import sentences
from tokencx_worker.features.audit.bank import bank_from
from tokencx_worker.features.audit.changes import changes
from tokencx_worker.features.audit.concept_groups import LEAST_PHOTOS
from tokencx_worker.features.audit.describing import Describer
from tokencx_worker.features.audit.passes import Passes
from tokencx_worker.features.audit.report import write_report
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.subjects import Subject, chosen, doubts, named, subjects_of
from tokencx_worker.features.audit.survey import Survey, survey
from tokencx_worker.features.audit.suspects import find_leads
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.progress import Event, OnProgress, Skipped, ignore
from tokencx_worker.passes.reading import Reader, announce
from tokencx_worker.passes.resuming import TensorCache, alone_in
from tokencx_worker.reports.frame import write_files


@dataclass(frozen=True)
class AuditPlan:
    photos: Sources
    out: Path
    against: Sources | None = None
    boxes: Path | None = None  # of `photos`
    options: AuditOptions = field(default_factory=AuditOptions)
    roots: Roots = None
    on_listing: Callable[[Sequence[Entry]], None] = lambda entries: None  # in the order of `index`


def run_audit(
    settings: Settings,
    model: str | LoadedModel,
    plan: AuditPlan,
    on_progress: OnProgress = ignore,
) -> Audit:
    """Writes the audit's files to `plan.out`. Run again, it repeats no pass through the model."""
    spec = find_model(settings.home, model) if isinstance(model, str) else model.spec
    options = plan.options
    bank = bank_for_audit(BankStore(settings.home), spec, options)
    if plan.out.exists() and not plan.out.is_dir():
        raise InvalidOption(f"{plan.out} is a file; name a folder for the report.")
    datasets = _read(plan, spec)
    first, *second = (chosen(dataset, options.per_class, options.seed) for dataset in datasets)
    against = second[0] if second else []
    plan.on_listing([*first, *against])
    skipped: dict[Path, str] = {}

    def noting(event: Event) -> None:
        """A bad photo is met by several stages, and reported once."""
        if isinstance(event, Skipped):
            if event.path in skipped:
                return
            skipped[event.path] = event.reason
        on_progress(event)

    for dataset in datasets:
        announce(dataset, noting)
    with alone_in(plan.out):
        if isinstance(model, str):
            model = load_model(settings, spec, may_be_fast=True)
        passes = passes_of(settings, model)
        reader, bad_boxes = Reader(settings, spec, model.batch, plan.roots), list[str]()
        subjects = subjects_of(reader, first, against, bad_boxes.append)
        stage = Stage(noting)
        if bank is None:
            building, stage = stage.split(1, 1)
            building = building.called("Building a bank")
            bank = bank_from(settings, passes, datasets[0], subjects, options, plan.roots, building)

        def warnings() -> Iterator[str]:
            for dataset in datasets:
                yield from doubts(dataset)
            if bad_boxes:
                yield f"The boxes of {len(bad_boxes)} photos were not used, as in {bad_boxes[0]}"
            if skipped:
                path, reason = next(iter(skipped.items()))
                yield f"Skipped {len(skipped)}, such as {path.name}: {reason}"

        sources, notes = [*map(named, datasets)], (warnings(), datasets[0].sources)
        return audit_subjects(
            settings, passes, bank, subjects, plan.out, sources, options.seed, stage, *notes
        )


def passes_of(settings: Settings, model: LoadedModel) -> Passes:
    """They are kept in the home for as long as a job's results are."""
    cache = TensorCache(settings.home / "cache" / "audits")
    cache.expire(settings.job_retention)
    return Passes(model, cache)


def audit_subjects(
    settings: Settings,
    passes: Passes,
    bank: Bank,
    subjects: Sequence[Subject],
    out: Path,
    sources: Sequence[str],
    seed: int,
    stage: Stage,
    warnings: Iterator[str] | None = None,
    inputs: Sequence[Path] = (),
) -> Audit:
    """`sources` name the audited set, and the other if there is one. `warnings` is read last."""
    model = passes.model
    model.check_bank(bank)
    sources = [*map(printable, sources)]
    looking, leading, erring = stage.split(len(subjects), len(subjects) / 2 + 100, 50)
    surveyed = survey(passes, bank, subjects, looking.called("Explaining the photos"))
    for is_against, source in enumerate(sources):
        if not any(photo.subject.is_against == is_against for photo in surveyed.photos):
            raise InvalidOption(f"{source} has no usable photo; add some.")
    suggested = Suggestions(settings.home, bank.model, bank).names()
    leads = find_leads(surveyed, suggested, seed, leading)

    kept: set[str] = set()

    def keep(name: str, picture: bytes) -> str:
        write_files(out / PICTURES, {name: picture})
        kept.add(name)
        return f"{PICTURES}/{name}"

    describer = Describer(surveyed, leads, ConceptNames(settings.home), keep)
    stages = erring.called("Weighing the errors").split(*[1] * len(sources))
    audited, *others = (
        describer.photos(source, stages[at], is_against=bool(at))
        for at, source in enumerate(sources)
    )
    against = None
    if others:
        changed = changes(surveyed, {lead.thing: lead.shown for lead in leads})
        described = [describer.change(place, one) for place, one in enumerate(changed)]
        against = Against(**dict(others[0]), changes=described)
    suspects = describer.suspects()
    audit = Audit(
        **dict(audited),
        inputs=[printable(str(path)) for path in inputs],
        model=model.spec.name,
        fingerprint=model.fingerprint,
        precision=model.precision,
        bank=bank.name,
        bank_sha256=bank.sha256,
        seed=seed,
        created_at=datetime.now(UTC).replace(microsecond=0),
        verdict=sentences.verdict(audited, against, suspects),
        warnings=[*map(printable, (*(warnings or ()), *_limits(surveyed, sources)))],
        suspects=suspects,
        against=against,
    )
    write_report(audit, out)
    for stale in (out / PICTURES).glob("*"):
        if re.fullmatch(PICTURE_NAME, stale.name) and stale.name not in kept:
            stale.unlink()
    stage.reach(1)
    return audit


def _read(plan: AuditPlan, spec: ModelSpec) -> list[Dataset]:
    datasets = [read_dataset(plan.photos, spec.classes, plan.roots, boxes=plan.boxes)]
    if plan.against is not None:
        datasets.append(read_dataset(plan.against, spec.classes, plan.roots))
    return datasets


def _limits(surveyed: Survey, sources: Sequence[str]) -> Iterator[str]:
    """What the audit could not see, which a quiet verdict must not hide."""
    spec, bank = surveyed.passes.model.spec, surveyed.bank
    for is_against, source in enumerate(sources):
        own = [photo.subject for photo in surveyed.photos if photo.subject.is_against == is_against]
        if bare := sum(not subject.class_ids for subject in own):
            yield (
                f"{bare} of the {len(own)} photos of {source} have no label. Each counts for its "
                "predicted class, so their errors cannot be seen."
            )
    if lacking := [at for at in surveyed.by_class if bank.basis(at) is None]:
        yield (
            f"The bank {bank.name!r} lacks {len(lacking)} of these photos' classes, such as "
            f"{spec.classes[lacking[0]].label}, so they have no suspects; ask for a new bank."
        )
    explained = surveyed.explained_for
    if small := [at for at in surveyed.by_class if len(explained.get(at, ())) < LEAST_PHOTOS]:
        yield (
            f"A class needs {LEAST_PHOTOS} photos to show what recurs. Those with fewer: "
            f"{len(small)}, such as {spec.classes[small[0]].label}."
        )
    if spec.multi_label:
        yield "A photo counts as right if the class with the highest score is one of its labels."
