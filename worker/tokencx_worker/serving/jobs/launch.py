"""Starts each long task, for a command and for a job alike.

A function here opens what its feature needs from the home, calls the feature, and writes its files.
It may be killed anywhere, and is then called again. It imports torch only once it runs.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from filecmp import cmp
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokencx_bank_store import Bank, BankStore, ConceptNames
from tokencx_bank_store.saved import SavedConcepts, concept_names
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import Entry, read_dataset
from tokencx_core.errors import (
    InvalidBank,
    InvalidOption,
    TokencxError,
    TooLarge,
    UnknownBank,
    UnknownModel,
    option,
    per_front_end,
)
from tokencx_core.jobs.kinds import TaskKind
from tokencx_core.jobs.photos import write_stamps
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.methods import require_concepts
from tokencx_core.models import remove_model
from tokencx_core.outputs import output_folder, written_by
from tokencx_core.roots import Roots
from tokencx_core.schemas.audit import Audit, AuditOptions
from tokencx_core.schemas.build import ExemplarsOptions, IndexOptions, StoredBuildOptions
from tokencx_core.schemas.compare import CompareOptions, Comparison
from tokencx_core.schemas.concept_test import ConceptTestOptions
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_core.schemas.naming import NamingOptions
from tokencx_core.schemas.repair import Repair, RepairOptions
from tokencx_core.schemas.task import TaskOptions
from tokencx_core.settings import Settings
from tokencx_worker.passes.progress import Notice, OnProgress

if TYPE_CHECKING:
    from tokencx_worker.features.build.index import Indexed
    from tokencx_worker.features.concept_test.statistics.results import Results
    from tokencx_worker.features.evaluate.report import Report
    from tokencx_worker.models.loaded import LoadedModel
    from tokencx_worker.passes.cache import PassCache


@dataclass(frozen=True)
class Launch:
    """All that a task is given beside its options."""

    settings: Settings
    model: str
    photos: Sequence[Path]
    out: Path | None
    progress: OnProgress
    job: Job | None = None

    @property
    def spec(self) -> ModelSpec:
        return find_model(self.settings.home, self.model)

    @property
    def store(self) -> BankStore:
        return BankStore(self.settings.home)

    @property
    def roots(self) -> Roots:
        """The folders that may be read. A command may read any."""
        return self.settings.image_roots if self.job else None

    def load(self, *, may_be_fast: bool = False) -> "LoadedModel":
        """Load the model. A task that records its precision may follow `TOKENCX_PRECISION`."""
        from tokencx_worker.models.loaded import load_model

        return load_model(self.settings, self.spec, may_be_fast=may_be_fast)

    def bank(self, name: str | None) -> Bank | None:
        """Open the bank of this name, or for None the active bank if there is one."""
        spec, store = self.spec, self.store
        return store.open(spec, name) if name or store.active(spec.name) else None

    def cache(self) -> "PassCache":
        """Open the cache of passes. A job's lies in its own folder, so a purge removes it."""
        from tokencx_worker.passes.cache import PassCache

        return PassCache(self.job.cache) if self.job else PassCache.in_home(self.settings)

    def list_photos(self, entries: Sequence[Entry]) -> None:
        """Store a job's list of photos, from which the API serves them by their index."""
        if self.job is None:
            return
        if len(entries) > self.settings.max_job_images:
            raise TooLarge(
                f"A job takes up to {self.settings.max_job_images:,} photos; give "
                f"{option('per_class')}, or raise TOKENCX_MAX_JOB_IMAGES."
            )
        self.job.write_paths(str(entry.path) for entry in entries)
        write_stamps(self.job, (entry.path for entry in entries))


def launch(kind: TaskKind, task: Launch, options: TaskOptions) -> Any:
    """Run a task, and return its result."""
    for model in kind.models(task.model, options):
        find_model(task.settings.home, model)  # a mistyped name shows before torch is imported
    return _LAUNCHERS[kind.name](task, options)


def audit(task: Launch, options: AuditOptions) -> Audit:
    from tokencx_worker.features.audit.stored import AuditPlan, run_audit

    assert task.out
    plan = AuditPlan(task.photos, task.out, options, task.roots, task.cache(), task.list_photos)
    return run_audit(task.settings, task.model, plan, task.progress)


def compare(task: Launch, options: CompareOptions) -> Comparison:
    settings, specs = task.settings, (task.spec, find_model(task.settings.home, options.candidate))
    options.check_models(*specs)
    tables: dict[str, Any] = {"boxes": options.boxes, "groups": options.groups}
    datasets = [read_dataset(task.photos, own.classes, task.roots, **tables) for own in specs]

    from tokencx_worker.features.audit.stored import home_resources
    from tokencx_worker.features.compare.run import Contender, run
    from tokencx_worker.models.loaded import load_model
    from tokencx_worker.passes.resuming import alone_in

    assert task.out
    cache = task.cache()
    with alone_in(task.out):
        baseline, candidate = (
            Contender(
                load_model(settings, spec, may_be_fast=True),
                photos,
                home_resources(settings, spec, cache, task.roots),
            )
            for spec, photos in zip(specs, datasets, strict=True)
        )
        result = run(baseline, candidate, options, task.progress, on_listing=task.list_photos)
        result.write(task.out)
    return result.comparison


def repair(task: Launch, options: RepairOptions) -> Repair:
    _discard_model_of_old_job(task, options.name)
    with ExitStack() as guards:
        _guard_repair_files(task, options, guards)

        from tokencx_worker.features.repair import files
        from tokencx_worker.features.repair.stored import RepairPlan, run_repair

        plan = RepairPlan(task.photos, task.model, options, task.roots, task.cache())
        result = run_repair(task.settings, plan, task.progress)
        if task.out:
            result.write(task.out)
        if options.weights and result.report.is_kept:
            new = find_model(task.settings.home, options.name)
            files.write_weights(task.settings.home, new, options.weights)
            code = files.loading_code(new, options.weights)
            task.progress(Notice(f"To load the weights: {code}"))
        if options.counterfactuals and result.cases:
            result.write_counterfactuals(options.counterfactuals)
        elif options.counterfactuals:
            task.progress(Notice("This shortcut has no location, so no photo was edited."))
        return result.report


def _discard_model_of_old_job(task: Launch, name: str) -> None:
    """Remove the model that this job stored before version 0.1.0 was stopped, to tune it again.

    That version identified a repair's photos in another way, so its model cannot be resumed. The
    job found the name free before its first progress, and only a finished repair has a bank.
    """
    record = task.job and task.job.read()
    if record and record.by_admin is None and record.done:  # later versions store `by_admin`
        with suppress(UnknownModel):
            source = find_model(task.settings.home, name).source or ""
            is_own = task.store.active(name) is None or record.done == record.total
            if is_own and source.startswith(f"repair of {task.model} "):
                remove_model(task.settings.home, name)


def _guard_repair_files(task: Launch, options: RepairOptions, guards: ExitStack) -> None:
    """Refuse files that are in use, unless an earlier run of this repair wrote them."""
    if options.weights and options.weights.exists() and not _holds_new_weights(task, options):
        raise InvalidOption(
            f"{option('weights')} {options.weights} exists already; name a new file."
        )
    if (folder := options.counterfactuals) is None:
        return
    named, writer = f"{option('counterfactuals')} {folder}", f"repair of {options.name}"
    if folder.is_dir() and any(folder.iterdir()) and not written_by(folder, writer):
        raise InvalidOption(f"{named} is in use; name a new folder.")
    if any(folder.resolve().is_relative_to(source.resolve()) for source in task.photos):
        raise InvalidOption(f"{named} lies among the photos; name a folder outside.")
    # "." stands for the whole folder, which stays reserved however early the run is stopped.
    guards.enter_context(
        output_folder(folder, writer, ["."], asked_by="counterfactuals", is_own=True)
    )


def _holds_new_weights(task: Launch, options: RepairOptions) -> bool:
    from tokencx_worker.models.loading import weights_path

    assert options.weights
    with suppress(TokencxError, OSError):
        stored = weights_path(task.settings.home, find_model(task.settings.home, options.name))
        return cmp(stored, options.weights, shallow=False)
    return False


def build(task: Launch, options: StoredBuildOptions) -> Bank:
    """A bank whose naming fails is built all the same, and a notice says why it has no names."""
    spec, store = task.spec, task.store
    author = task.job and (task.job.read().resumes or task.job.id)
    was_built = options.name in store.names(spec.name)
    try:
        if (
            author
            and was_built
            and store.open(spec, options.name).config.provenance.get("job") == author
        ):
            was_built = False  # this job built it, and was stopped before its last steps
            if options.activate:
                store.activate(spec, options.name)
            if options.suggest_names:
                naming(task, NamingOptions(bank=options.name))
        else:
            from tokencx_worker.features.build.build import BuildPlan, build_bank

            plan = BuildPlan(task.photos, spec.name, **dict(options), roots=task.roots, job=author)
            build_bank(task.settings, plan, task.progress)
    except TokencxError as error:
        if was_built or not options.suggest_names or options.name not in store.names(spec.name):
            raise
        again = per_front_end(
            cli=f"run `tokencx banks name {options.name} --model {spec.name}`",
            http=f"POST /banks/{spec.name}/suggestions?bank={options.name}",
        )
        said = f"{options.name} is built, with no names. {error.message} To name it later, {again}."
        task.progress(Notice(said))
    return store.open(spec, options.name)


def index(task: Launch, options: IndexOptions) -> "Indexed":
    require_concepts(spec := task.spec)
    bank, photos = task.store.open(spec, options.bank), read_dataset(task.photos, spec.classes)

    from tokencx_worker.features.build.index import run

    crops = task.store.crops(bank, "index")
    return run(task.load(), photos, options, task.progress, bank=bank, crops=crops)


def exemplars(task: Launch, options: ExemplarsOptions) -> None:
    from tokencx_worker.features.build.from_results import index_results

    index_results(task.settings, Jobs(task.settings.home).get(options.job), task.progress)


def naming(task: Launch, options: NamingOptions) -> None:
    from tokencx_worker.features.name.banks import name_bank

    bank, given = (
        task.store.open(task.spec, options.bank),
        options.model_dump(exclude={"bank"}, exclude_none=True),
    )
    name_bank(task.settings, task.spec, bank, **given, on_progress=task.progress)


def concept_test(task: Launch, options: ConceptTestOptions) -> "Results":
    names = concept_names(options.concepts) if options.concepts or not options.bank_concepts else []
    concepts = dict(zip(names, options.concepts.values(), strict=True))

    spec, home, warnings = task.spec, task.settings.home, []
    class_id, bank, given_names = spec.classes.resolve(options.target).class_id, None, {}
    try:
        if spec.has_concepts and (bank := task.bank(options.bank)):
            own = EVERY_CLASS.class_id if bank.for_all else class_id
            given_names = ConceptNames(home).of(spec.name, bank, own)
    except (InvalidBank, UnknownBank) as error:
        if options.bank or options.bank_concepts:
            raise
        warnings.append(f"There are no hints from the bank. {error.detail}")

    from tokencx_worker.features.concept_test.photos import ConceptTestPhotos
    from tokencx_worker.features.concept_test.run import run

    assert task.out
    photos = ConceptTestPhotos.read(task.photos[0], concepts, options.random, task.roots)
    tested = run(
        task.load(),
        photos,
        options,
        task.progress,
        bank=bank,
        bank_names=given_names,
        cache=task.cache(),
    )
    for findings, detector in zip(tested.results.concepts, tested.detectors, strict=True):
        findings.saved = options.save
        if options.save and (renamed := SavedConcepts(home).save(spec.name, detector)):
            warnings.append(f"The earlier {findings.name!r} is kept as {renamed!r}.")
    tested.results.warnings += warnings
    tested.write(task.out)
    return tested.results


def evaluate(task: Launch, options: EvaluateOptions) -> "Report":
    from tokencx_worker.features.evaluate.run import evaluation, run

    assert task.out
    if len(task.photos) > 1:
        raise InvalidOption("An evaluation takes one folder of photos.")
    chosen = evaluation(task.spec, options, task.bank)
    if options.report_only:
        report = chosen.report(task.out)
    else:
        photos, model = chosen.read_photos(task.photos[0]), task.load(may_be_fast=True)
        report = run(
            model,
            photos,
            options,
            task.progress,
            out=task.out,
            find_bank=task.bank,
            cache=task.cache(),
        )
    report.write(task.out)
    if report.failure:
        raise InvalidOption(report.failure)
    return report


_LAUNCHERS: dict[str, Callable[[Launch, Any], Any]] = {
    each.__name__: each
    for each in (audit, compare, repair, build, index, exemplars, naming, concept_test, evaluate)
}
