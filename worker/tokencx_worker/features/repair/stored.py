"""Repairs a model of the home: opens its inputs, and stores the new model with a bank."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tokencx_bank_store import Bank, BankStore
from tokencx_bank_store.repair_inputs import RepairInputs, repair_inputs
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.datasets import ClassPhotos, Dataset, Entry, Sources, by_class, read_dataset
from tokencx_core.datasets.listing import list_photos
from tokencx_core.errors import UnknownModel
from tokencx_core.models import check_name
from tokencx_core.roots import Roots
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.schemas.repair import RepairOptions
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.build.run import run as build
from tokencx_worker.features.repair.files import RepairResult
from tokencx_worker.features.repair.photos import chosen_photos
from tokencx_worker.features.repair.run import Resources, run
from tokencx_worker.features.repair.weights import original_weights, store_model, with_tuned
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.models.probing import training_photos
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import Event, OnProgress, Progress, ignore

_BANK_PER_CLASS = 100
# These options do not change what is learned, or are covered by the content that they name.
_NOT_IN_DIGEST = {"name", "force", "weights", "counterfactuals", "from_audit", "audit_job", "bank"}


@dataclass(frozen=True)
class RepairPlan:
    """One repair of a stored model.

    Attributes:
        photos: The folders or tables of the labelled photos.
        model: The name of the model to start from.
        options: The options.
        roots: The folders that may be read. Only a server has them.
        cache: The default is the home's.
    """

    photos: Sources
    model: str
    options: RepairOptions
    roots: Roots = None
    cache: PassCache | None = None


def run_repair(
    settings: Settings, plan: RepairPlan, progress: OnProgress = ignore, *, with_bank: bool = True
) -> RepairResult:
    """Repair a stored model, and store the new one unless it is worse.

    Run again, it repeats no pass through the whole model, and keeps the model that it stored.
    """
    home, options, spec = settings.home, plan.options, find_model(settings.home, plan.model)
    inputs = repair_inputs(BankStore(home), spec, options, plan.roots)
    dataset = read_dataset(
        plan.photos, spec.classes, plan.roots, boxes=options.boxes, groups=options.groups
    )
    masks = list_photos(options.masks, plan.roots) if options.masks else None
    training, _ = chosen_photos(dataset, spec, options, masks)
    digest = _digest(spec, options, inputs, [*training, *(masks.entries if masks else ())])
    source = f"repair of {spec.name} ({digest})"
    new = _stored_earlier(home, options.name, source)
    repairing, building = Stage(progress).split(4, 1)
    weights = original_weights(home, spec)
    resources = Resources(
        *(inputs.audit, inputs.bank, inputs.saved_concept, masks),
        cache=plan.cache or PassCache.in_home(settings),
        trained_on=training_photos(home, spec),
        tunable=set(weights),
        front_end="cli" if plan.roots is None else "http",
    )
    asked = options.model_copy(update={"force": options.force or new is not None})
    model = load_model(settings, spec, may_be_fast=True)
    result = run(model, dataset, asked, repairing.relay, resources=resources)
    if not result.report.is_kept:
        building.reach(1)
        return result
    new = new or store_model(
        home, spec, options.name, source, with_tuned(spec, weights, result.tuned)
    )
    del weights
    repaired, bank_name = load_model(settings, new, may_be_fast=True), ""
    warnings = result.report.warnings
    if with_bank:
        learned = replace(dataset, entries=[replace(e, split=None) for e in training], notes=[])
        groups = by_class(learned, spec.classes)
        bank = _build_bank(settings, repaired, learned, groups, plan, building)
        bank_name, warnings = bank.name, [*warnings, *map(printable, _left_out(bank, groups))]
    building.reach(1)
    stored = {
        "new_fingerprint": repaired.fingerprint,
        "new_bank": bank_name,
        "warnings": warnings,
        "next_step": f"The new model is {new.name}, and {spec.name} is unchanged. Check it on "
        "photos that neither has seen, with `tokencx compare`.",
    }
    return replace(result, report=result.report.model_copy(update=stored))


def _digest(
    spec: ModelSpec, options: RepairOptions, inputs: RepairInputs, files: Sequence[Entry]
) -> str:
    """Return a hash of all that the new weights depend on, with the files by their content."""
    audit, bank, concept = inputs.audit, inputs.bank, inputs.saved_concept
    found = hashlib.sha256()
    for part in (
        spec.digest,
        options.model_dump_json(exclude=_NOT_IN_DIGEST),
        audit and audit.model_dump_json(include={"findings", "photos", "split_by"}),
        bank and bank.sha256,
        concept and concept.info.sha256,
    ):
        found.update(repr(part).encode())
    for entry in files:
        known = entry.name, entry.class_ids, dict(entry.metadata), entry.boxes, entry.digest()
        found.update(repr(known).encode())
    return found.hexdigest()[:32]


def _stored_earlier(home: Path, name: str, source: str) -> ModelSpec | None:
    """Return the model of this very repair, if an earlier run stored it. Raise for any other."""
    with suppress(UnknownModel):
        if (spec := find_model(home, name)).source == source:
            return spec
    check_name(home, name)
    return None


def _build_bank(
    settings: Settings,
    model: LoadedModel,
    dataset: Dataset,
    groups: Sequence[ClassPhotos],
    plan: RepairPlan,
    stage: Stage,
) -> Bank:
    """Build and activate a bank from the unedited photos, unless an earlier run has."""

    def relay(event: Event) -> None:
        if isinstance(event, Progress):  # a bad photo was reported before
            stage.called("Building the new bank").reach(event.done / event.total)

    store, spec = BankStore(settings.home), model.spec
    # The name follows the weights, since a removed model of the same name may have left its banks.
    if (name := f"repaired-{model.fingerprint[:8]}") not in store.names(spec.name):
        options = BuildOptions(per_class=_BANK_PER_CLASS, seed=plan.options.seed, crops=False)
        build(model, dataset, options, relay, groups=groups, store=store, name=name)
    store.activate(spec, name)
    return store.open(spec, name)


def _left_out(bank: Bank, groups: Sequence[ClassPhotos]) -> Iterator[str]:
    if lacking := [group.info for group in groups if bank.basis(group.info.class_id) is None]:
        yield (
            f"The new bank lacks {len(lacking)} of the classes, such as {lacking[0].label}, since "
            "none of their photos shows evidence."
        )
