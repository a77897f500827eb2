"""A whole repair, from photos and concepts to a new model with its bank and a report."""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path

import torch
from torch import Tensor

from tokencx_bank_store import Bank, BankStore
from tokencx_bank_store.concept_refs import concepts_by_class, picked_for_repair
from tokencx_bank_store.memory import ConceptBank
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.datasets import (
    ClassPhotos,
    Dataset,
    Sources,
    by_class,
    listing_digest,
    read_dataset,
)
from tokencx_core.errors import InvalidOption, UnknownModel
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.models import check_name
from tokencx_core.outputs import output_folder
from tokencx_core.roots import Roots
from tokencx_core.schemas.repair import Removed, Repair, RepairOptions
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import locate
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import survey
from tokencx_worker.features.build.build import BuildPlan, build_from
from tokencx_worker.features.repair import files
from tokencx_worker.features.repair.counterfactuals import Case, Sightings, cases
from tokencx_worker.features.repair.measuring import HeldOut, labels_of
from tokencx_worker.features.repair.photos import entries_for, set_aside
from tokencx_worker.features.repair.tokens import CaseTokens
from tokencx_worker.features.repair.tuning import Lessons, tune
from tokencx_worker.features.repair.weights import original_weights, store_model, with_tuned
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.cache import PassCache
from tokencx_worker.passes.progress import Event, Notice, OnProgress, Progress, ignore
from tokencx_worker.passes.reading import announce
from tokencx_worker.passes.resuming import digest


@dataclass(frozen=True)
class RepairPlan:
    photos: Sources
    model: str
    options: RepairOptions
    roots: Roots = None


@dataclass(frozen=True)
class Repaired:
    """A repair's result.

    Attributes:
        spec: Of the new model.
        tuned: The changed parameters, by their names in the network.
    """

    report: Repair
    spec: ModelSpec
    training: list[Case]
    tuned: Mapping[str, Tensor]

    def html(self) -> str:
        """Return the report as one page."""
        return files.report_page(self.report, self.training)

    def write(self, folder: Path) -> None:
        """Write the report and `results.json`. They replace only an earlier repair's."""
        with output_folder(folder, "repair", KINDS["repair"].files):
            files.write_report(self.report, self.training, folder)


@dataclass(frozen=True)
class _Cases:
    things: list[Sightings]
    training: list[Case]
    held_out: list[Case]


def run_repair(
    settings: Settings,
    plan: RepairPlan,
    on_progress: OnProgress = ignore,
    *,
    with_bank: bool = True,
) -> Repaired:
    """Repair a stored model. Run again, it repeats no whole pass, and keeps what it stored."""
    home, options, spec = settings.home, plan.options, find_model(settings.home, plan.model)
    bank, chosen = picked_for_repair(BankStore(home), spec, options)
    dataset = read_dataset(plan.photos, spec.classes, plan.roots)
    groups = by_class(dataset, spec.classes)
    _check_classes(dataset, groups, spec, chosen)
    asked = chosen, bank.sha256, options.per_class, options.held_out, options.seed
    source = f"repair of {spec.name} ({digest(spec.digest, listing_digest(groups), asked)})"
    new = _stored_earlier(home, options.name, source)
    earlier = new and load_model(settings, new, may_be_fast=True)
    repairing, building = Stage(on_progress).split(4, 1)
    model, weights = load_model(settings, spec, may_be_fast=True), original_weights(home, spec)
    cache = PassCache.in_home(settings)
    found = run(
        model,
        dataset,
        options,
        repairing.relay,
        bank=bank,
        cache=cache,
        only=weights,
        earlier=earlier,
    )
    new = new or store_model(
        home, spec, options.name, source, with_tuned(spec, weights, found.tuned)
    )
    del model, weights
    repaired, warnings = (
        earlier or load_model(settings, new, may_be_fast=True),
        found.report.warnings,
    )
    if with_bank:
        new_bank = _build_bank(settings, repaired, bank, dataset, groups, plan, building)
        warnings = [*warnings, *map(printable, _left_out(new_bank, groups))]
    building.reach(1)
    stored = {
        "new_fingerprint": repaired.fingerprint,
        "new_bank": _bank_name(repaired),
        "warnings": warnings,
        "next_step": f"To use the new model, start the server with --model {new.name}, or add it "
        f"to TOKENCX_MODELS. {spec.name} is unchanged.",
    }
    return replace(found, report=found.report.model_copy(update=stored), spec=new)


def run(
    model: LoadedModel,
    photos: Dataset,
    options: RepairOptions,
    progress: OnProgress = ignore,
    *,
    bank: ConceptBank,
    cache: PassCache | None = None,
    only: Collection[str] | None = None,
    earlier: LoadedModel | None = None,
) -> Repaired:
    """Tune a model's last part, in place, so that it stops relying on some of a bank's concepts.

    Args:
        model: A private copy of the model.
        photos: The photos, read with the model's classes.
        options: The options. Those that name a file or a bank are left to the caller.
        progress: Receives the progress, the notes and the skipped photos.
        bank: The bank of `options.concepts`.
        cache: Keeps the passes through the model, so that a stopped repair resumes.
        only: Tune no parameter but those of these names.
        earlier: The result of a stopped run of this repair, which is measured in place of tuning.
    """
    spec, cache = model.spec, cache or PassCache()
    chosen, groups = concepts_by_class(bank, spec, options.concepts), by_class(photos, spec.classes)
    _check_classes(photos, groups, spec, chosen)
    announce(photos, progress)
    model.check_bank(bank)
    looking, editing, tuning = Stage(progress).split(2, 4, 2)
    found = _cases(cache, model, bank, chosen, photos, groups, options, looking)
    tokens = CaseTokens(model, cache)
    before = _logits(model, tokens, [*found.training, *found.held_out], editing)
    labels, count = labels_of(found.training, len(spec.classes)), len(found.training)
    tuned: Mapping[str, Tensor] = {}
    if earlier is None:
        lessons = Lessons(
            lambda at: tokens.of(found.training[at]), labels, before[:count], spec.activation
        )
        names, reach = (
            only or model.network.tail_parameters(tokens.block),
            tuning.called("Tuning").reach,
        )
        tuned = tune(model.network, tokens.block, names, lessons, options.seed, reach)
    after = _logits(earlier or model, tokens, found.held_out, Stage(ignore))
    held_out = HeldOut(spec, found.held_out, labels.any(dim=0), (before[count:], after))
    warnings = [*held_out.warnings()]
    report = Repair(
        model=spec.name,
        fingerprint=model.fingerprint,
        bank=bank.name,
        new_model=options.name,
        new_fingerprint="",
        new_bank="",
        precision=model.precision,
        seed=options.seed,
        created_at=datetime.now(UTC).replace(microsecond=0),
        removed=[
            Removed(
                class_id=thing.class_id,
                label=spec.classes[thing.class_id].label,
                concepts=chosen[thing.class_id],
                photos=len(thing.patches),
            )
            for thing in found.things
        ],
        tuned_on=count,
        held_out=[case.photo.name for case in found.held_out],
        summary=held_out.summary(),
        warnings=[*map(printable, warnings)],
        accuracy=held_out.accuracy(),
        classes=[*held_out.classes()],
        next_step=f"Use the module that was returned. {spec.name} is unchanged.",
    )
    return Repaired(report, spec, found.training, tuned)


def _check_classes(
    dataset: Dataset,
    groups: Sequence[ClassPhotos],
    spec: ModelSpec,
    chosen: Iterable[int],
) -> None:
    if len(groups) < 2:
        raise dataset.refusal(
            f"{dataset} holds one class, and a repair pastes the concept on others; add photos of "
            "the classes that the model confuses with it."
        )
    for class_id in set(chosen) - {group.info.class_id for group in groups}:
        raise dataset.refusal(
            f"{dataset} has no photo of {spec.classes[class_id].label!r}, whose concept is to go; "
            "add some."
        )


def _stored_earlier(home: Path, name: str, source: str) -> ModelSpec | None:
    """The model of this very repair, if a stopped run got that far. Any other is in the way."""
    with suppress(UnknownModel):
        if (spec := find_model(home, name)).source == source:
            return spec
    check_name(home, name)
    return None


def _cases(
    cache: PassCache,
    model: LoadedModel,
    bank: ConceptBank,
    chosen: dict[int, list[int]],
    dataset: Dataset,
    groups: Sequence[ClassPhotos],
    options: RepairOptions,
    stage: Stage,
) -> _Cases:
    stage = stage.called("Finding the concept")
    own, apart_by_split = entries_for(dataset, groups, options)
    surveyed = survey(model, own, cache, stage.relay, against=apart_by_split, block=bank.block)
    maps = BankMaps(surveyed, bank)
    things = [Sightings(at, locate(maps, at, own), surveyed.image) for at, own in chosen.items()]
    held = [photo for photo in surveyed.photos if photo.is_against]
    if not held:
        showing = {photo for thing in things for photo in thing.patches}
        held = set_aside(surveyed.photos, showing, options.held_out, options.seed)
    apart = set(held)
    training = [photo for photo in surveyed.photos if photo not in apart]
    if len({at for photo in training for at in photo.classes}) < 2:
        raise InvalidOption(f"{dataset} has usable photos of under two classes; add some.")
    for thing in things:
        if thing.patches.keys() <= apart:
            raise InvalidOption(
                f"No training photo of {dataset} shows those concepts of "
                f"{model.spec.classes[thing.class_id].label!r}; give photos that do."
            )
    stage.on_progress(Notice(f"Learning from {len(training)} photos, with {len(held)} held out."))
    return _Cases(
        things, cases(training, things, options.seed), cases(held, things, options.seed, training)
    )


@torch.no_grad()
def _logits(model: LoadedModel, tokens: CaseTokens, listed: Sequence[Case], stage: Stage) -> Tensor:
    """[photos, versions, classes], on the host."""
    rows = []
    for case in listed:
        rows.append(
            model.network.tail(tokens.of(case).to(model.network.device), tokens.block)[0].cpu()
        )
        stage.called("Pasting and painting over").reach(len(rows) / len(listed))
    return torch.stack(rows)


def _build_bank(
    settings: Settings,
    model: LoadedModel,
    like: Bank,
    dataset: Dataset,
    groups: Sequence[ClassPhotos],
    plan: RepairPlan,
    stage: Stage,
) -> Bank:
    """From the photos as they are, so that an audit shows whether the shortcut has gone."""

    def relay(event: Event) -> None:
        if isinstance(event, Progress):  # a bad photo was reported before
            stage.called("Building the new bank").reach(event.done / event.total)

    store, spec, options = BankStore(settings.home), model.spec, plan.options
    if (name := _bank_name(model)) not in store.names(spec.name):
        given = {"rank": like.rank, "per_class": options.per_class, "seed": options.seed}
        build = BuildPlan(dataset.sources, spec.name, name, roots=plan.roots, **given)
        build_from(settings, model, build, dataset, groups, relay)
    store.activate(spec, name)
    return store.open(spec, name)


def _left_out(bank: Bank, groups: Sequence[ClassPhotos]) -> Iterator[str]:
    if lacking := [group.info for group in groups if bank.basis(group.info.class_id) is None]:
        yield (
            f"The new bank lacks {len(lacking)} of the classes, such as {lacking[0].label}, since "
            "none of their photos shows evidence. An audit finds no suspects for them."
        )


def _bank_name(model: LoadedModel) -> str:
    """It follows the weights, since a removed model of the same name may have left its banks."""
    return f"repaired-{model.fingerprint[:8]}"
