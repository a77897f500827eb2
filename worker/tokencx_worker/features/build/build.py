"""A whole build: one class at a time, each saved before the next begins."""

from collections.abc import Callable, Sequence
from datetime import UTC, datetime
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from tokencx_bank_store import Bank, BankConfig, BankStore
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.datasets import ClassPhotos, Dataset, Sources, listing_digest, scoped
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import DEFAULT_RECIPE, check_kind
from tokencx_core.roots import Roots
from tokencx_core.schemas.build import BuildOptions, limits_of
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.features.build import place
from tokencx_worker.features.build.borrowing import FEW_PHOTOS, Lending
from tokencx_worker.features.build.fitting import FittedClass, TokenCxFitter
from tokencx_worker.features.name.banks import name_bank
from tokencx_worker.features.name.siglip import require_naming
from tokencx_worker.models.loaded import LoadedModel, load_model
from tokencx_worker.passes.progress import LeftOut, Notice, OnProgress, Progress, ignore
from tokencx_worker.passes.reading import Reader, Sample, announce

_RANK, _PER_CLASS = 4, 100


class BuildPlan(BuildOptions):
    folder: Sources  # several make one data set
    model: str
    name: str
    crops: bool = True
    roots: Roots = None
    job: str | None = None  # recorded in the bank, so that a job knows its own work

    def __init__(self, folder: Sources, model: str, name: str, **options: Any) -> None:
        try:
            super().__init__(**options | {"folder": folder, "model": model, "name": name})
        except ValidationError as error:
            first = error.errors()[0]
            option, cure = str(first["loc"][0]), first["msg"]
            if first["type"].startswith(("greater", "less")):
                cure = f"use {limits_of(option)}"
            raise InvalidOption(f"The option {option!r} is {first['input']!r}; {cure}.") from None


def build_bank(
    settings: Settings,
    plan: BuildPlan,
    on_progress: OnProgress = ignore,
    model: LoadedModel | None = None,
) -> Bank:
    """Build, verify and perhaps activate a bank. Run again, it resumes after the last class."""
    spec = model.spec if model else find_model(settings.home, plan.model)
    check_kind(spec, vars(plan))
    require_concepts(spec)
    if plan.suggest_names:
        require_naming()
    scope = plan.scope if plan.kind == "place" else "classes"
    dataset, groups = scoped(plan.folder, spec.classes, scope, plan.roots)
    announce(dataset, on_progress)
    model = model or load_model(settings, spec, may_be_fast=True)
    return build_from(settings, model, plan, dataset, groups, on_progress)


def build_from(
    settings: Settings,
    model: LoadedModel,
    plan: BuildPlan,
    dataset: Dataset,
    groups: Sequence[ClassPhotos],
    on_progress: OnProgress = ignore,
) -> Bank:
    """`build_bank`, for a caller that has loaded the model and sorted the photos into classes."""
    spec = model.spec
    for_all = groups[0].info == EVERY_CLASS
    per_class = plan.per_class or (place.PHOTOS_FOR_ALL if for_all else _PER_CLASS)
    sizes = [min(per_class, len(group.entries)) for group in groups]

    reader = Reader(settings, spec, model.batch, plan.roots)
    fitter: place.PlaceFitter | TokenCxFitter
    borrows = False
    if plan.kind == "place":
        rank = plan.rank or place.default_rank(sizes[0], for_all=for_all)
        fitter = place.PlaceFitter(model, reader, groups, rank, plan)
    else:
        recipe = plan.recipe or DEFAULT_RECIPE
        borrows = recipe == DEFAULT_RECIPE if plan.borrow is None else plan.borrow
        borrows &= len(groups) > 1 and min(sizes) < FEW_PHOTOS
        fitter = TokenCxFitter(model, plan.rank or _RANK, plan.seed, recipe, borrows)
    config = BankConfig(
        format_version=2 if plan.kind == "place" else 1,
        model=spec.name,
        kind=plan.kind,
        recipe=fitter.recipe,
        rank=fitter.rank,
        block=spec.block,
        fingerprint=model.fingerprint,
        provenance={
            "weights": spec.repository,
            "per_class": per_class,
            "seed": plan.seed,
            "crops": plan.crops,
            "listing_sha256": listing_digest(groups),
            **fitter.provenance,
            # So that no build resumes in another precision. Drafts of 0.1.0 have none.
            **({"precision": "fast"} if model.precision == "fast" else {}),
        },
    )
    store = BankStore(settings.home)

    def advance(at: int, count: int, stage: str = "") -> None:
        label = ": ".join(filter(None, (groups[at].info.label, stage)))
        on_progress(Progress(label, sum(sizes[:at]) + count, sum(sizes)))

    def keep(class_id: int, fit: FittedClass) -> None:
        if plan.crops:
            draft.crops.write(class_id, fit.strongest.shots(reader.photo), spec)
        draft.add_class(class_id, fit.basis, fit.strongest.exemplars(), fit.diagnostics)

    with store.draft(spec, plan.name, config) as draft:
        lending = Lending(draft.scratch)
        for at, group in enumerate(groups):
            class_id = group.info.class_id
            if class_id not in draft.done and not lending.is_waiting(class_id):
                read, step = partial(fitter.read, class_id), partial(advance, at)
                samples, rows = _gather(
                    reader, group, plan.seed, sizes[at], read, step, on_progress
                )
                if not rows.any():
                    on_progress(_left_out(group))
                elif not (borrows and lending.add(class_id, rows, samples)):
                    keep(class_id, fitter.fit(class_id, rows, samples, partial(step, len(samples))))
            advance(at, sizes[at])
        for group in groups:
            if (class_id := group.info.class_id) not in draft.done and lending.is_waiting(class_id):
                assert isinstance(fitter, TokenCxFitter)
                on_progress(Progress(f"{group.info.label}: borrowing", sum(sizes), sum(sizes)))
                samples, rows = lending.kept(class_id, group.entries)
                keep(class_id, fitter.fit_with(lending.loan(class_id), rows, samples))
        if not draft.done:
            raise InvalidOption(f"{dataset} has no usable photo; add some.")
        bank = draft.finish(
            {
                "source": ", ".join(source.resolve().name for source in dataset.sources),
                "built_at": datetime.now(UTC).isoformat(timespec="seconds"),
                "precision": model.precision,
                "device": model.network.device.type,
                "versions": {name: version(name) for name in ("tokencx", "torch", "timm")},
                **({"job": plan.job} if plan.job else {}),
            }
        )
    if plan.activate:
        store.activate(spec, plan.name)
    if plan.suggest_names:
        _name(settings, spec, bank, dataset, on_progress)
    return bank


def _name(
    settings: Settings, spec: ModelSpec, bank: Bank, dataset: Dataset, on_progress: OnProgress
) -> None:
    on_progress(Notice(f"{bank.name} is built. If its naming stops, run `tokencx banks name`."))
    paths = {entry.name: entry.path for entry in dataset.entries}
    name_bank(settings, spec, bank, find=paths.get, on_progress=on_progress)


def _left_out(group: ClassPhotos) -> LeftOut:
    label = group.info.label
    reason = f"{label} was left out: none of its photos is readable and shows evidence."
    return LeftOut(group.place, reason, label=label)


def _gather(
    reader: Reader,
    group: ClassPhotos,
    seed: int,
    most: int,
    read: Callable[[Sequence[Pixels]], Tensor],
    advance: Callable[[int], None],
    on_progress: OnProgress,
) -> tuple[list[Sample], Tensor]:
    """A class's readable photos, and what `read` makes of each, on the host."""
    samples: list[Sample] = []
    rows = torch.empty(0)
    for part, pixels in reader.batches(group.photos(seed), on_progress, most):
        found = read(pixels)
        if not samples:
            rows = torch.empty(most, *found.shape[1:])
        rows[len(samples) : len(samples) + len(part)] = found
        samples += part
        advance(len(samples))
    return samples, rows[: len(samples)]
