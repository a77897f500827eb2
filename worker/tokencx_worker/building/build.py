"""A whole build: one class at a time, each saved before the next begins."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokencx_bank_store import Bank, BankConfig, BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption, MissingImage, TokencxError
from tokencx_core.images import decode, model_pixels, read_photo
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import DEFAULT_RECIPE, RecipeName
from tokencx_core.roots import read_under
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.building.fitting import Sample, fit_class
from tokencx_worker.building.folders import ClassFolder, Roots, class_folders, listing_digest
from tokencx_worker.engine.evidence import compute_evidence
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.recipes.recipe import Recipe
from tokencx_worker.engine.solvers.nnls import MAX_RANK
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.loading import choose_device, load_network


@dataclass(frozen=True)
class BuildPlan:
    folder: Path
    model: str
    name: str
    rank: int = 4
    per_class: int = 100
    seed: int = 0
    activate: bool = False
    recipe: RecipeName = DEFAULT_RECIPE
    roots: Roots = None
    job: str | None = None  # recorded in the bank, so that a job knows its own work


@dataclass(frozen=True)
class Progress:
    label: str  # of the class in hand
    done: int  # photos, with those of classes that an earlier run finished
    total: int


@dataclass(frozen=True)
class Skipped:
    path: Path  # a photo, or a whole class folder
    reason: str
    code: str = MissingImage.code


Report = Callable[[Progress | Skipped], None]


def build_bank(settings: Settings, plan: BuildPlan, report: Report = lambda event: None) -> Bank:
    """Build, verify and perhaps activate a bank. Run again, it resumes after the last whole class.

    An exception from `report` stops the build and keeps what is done.
    """
    if not 1 <= plan.rank <= MAX_RANK:
        raise InvalidOption(f"The rank is {plan.rank}; use 1 to {MAX_RANK}.")
    if plan.per_class < 1:
        raise InvalidOption(f"The photos per class are {plan.per_class}; use 1 or more.")
    if not 0 <= plan.seed < 2**32:
        raise InvalidOption(f"The seed is {plan.seed}; use 0 to {2**32 - 1}.")
    spec = find_model(settings.home, plan.model)
    require_concepts(spec)
    folders = class_folders(plan.folder, spec.classes, plan.roots)
    device = choose_device(settings)
    network = load_network(settings.home, spec)
    config = BankConfig(
        model=spec.name,
        recipe=plan.recipe,
        rank=plan.rank,
        block=spec.block,
        fingerprint=fingerprint(network),
        provenance={
            "weights": spec.repository,
            "per_class": plan.per_class,
            "seed": plan.seed,
            "listing_sha256": listing_digest(folders),
        },
    )
    vit = SplitViT(network.to(device), spec.mean, spec.std)
    batch = settings.max_batch or (64 if device.type == "cuda" else 4)
    sizes = [min(plan.per_class, len(folder.photos(plan.seed))) for folder in folders]
    store, recipe = BankStore(settings.home), RECIPES[plan.recipe]

    with store.draft(spec, plan.name, config) as draft:
        for at, folder in enumerate(folders):
            class_id, before = folder.info.class_id, sum(sizes[:at])
            if class_id not in draft.done:
                photos = islice(_readable(folder, plan.seed, vit, settings, report), plan.per_class)
                evidence = torch.empty(sizes[at], vit.grid[0] * vit.grid[1], vit.channels)
                samples: list[Sample] = []
                while part := list(islice(photos, batch)):
                    found = _evidence(
                        vit, [pixels for _, pixels in part], class_id, spec.block, recipe
                    )
                    evidence[len(samples) : len(samples) + len(part)] = found
                    samples += [sample for sample, _ in part]
                    report(Progress(folder.info.label, before + len(samples), sum(sizes)))
                evidence = evidence[: len(samples)]
                if evidence.any():
                    fit = fit_class(evidence.to(device), samples, plan.rank, plan.seed, recipe)
                    draft.add_class(class_id, fit.basis, fit.exemplars, fit.diagnostics)
                else:
                    report(Skipped(folder.path, "No photo is readable and shows evidence."))
            report(Progress(folder.info.label, before + sizes[at], sum(sizes)))
        if not draft.done:
            raise InvalidOption(f"No class in {plan.folder} has a usable photo; add some.")
        bank = draft.finish(
            {
                "source": plan.folder.resolve().name,
                "built_at": datetime.now(UTC).isoformat(timespec="seconds"),
                "device": device.type,
                "versions": {name: version(name) for name in ("tokencx", "torch", "timm")},
                **({"job": plan.job} if plan.job else {}),
            }
        )
    if plan.activate:
        store.activate(spec, plan.name)
    return bank


def _readable(
    folder: ClassFolder, seed: int, vit: SplitViT, settings: Settings, report: Report
) -> Iterator[tuple[Sample, Pixels]]:
    size = vit.size[0]
    limits = {"max_pixels": settings.max_pixels, "at_least": size}
    for path in folder.photos(seed):
        try:
            if folder.roots is None:
                photo = read_photo(path, max_bytes=settings.max_image_bytes, **limits)
            else:
                photo = decode(read_under(path, folder.roots, settings.max_image_bytes), **limits)
        except TokencxError as error:
            report(Skipped(path, error.detail, error.code))
            continue
        name = path.relative_to(folder.path.parent).as_posix()
        yield Sample(name, photo.width, photo.height), model_pixels(photo, size)


def _evidence(
    vit: SplitViT, photos: list[Pixels], class_id: int, block: int, recipe: Recipe
) -> Tensor:
    pixels = torch.from_numpy(np.stack(photos)).to(vit.device)
    targets = torch.full((len(photos), 1), class_id, device=vit.device)
    return compute_evidence(vit, pixels, targets, block, recipe).evidence[:, 0]
