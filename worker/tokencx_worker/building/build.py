"""A whole build: one class at a time, each saved before the next begins."""

from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from itertools import islice
from pathlib import Path

import torch

from tokencx_bank_store import Bank, BankConfig, BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import require_concepts
from tokencx_core.recipes import DEFAULT_RECIPE, RecipeName
from tokencx_core.settings import Settings
from tokencx_worker.building.exemplars import Sample
from tokencx_worker.building.fitting import fit_class
from tokencx_worker.building.folders import Roots, class_folders, listing_digest
from tokencx_worker.building.reading import Progress, Reader, Report, Skipped
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.recipes import RECIPES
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
    crops: bool = True
    roots: Roots = None
    job: str | None = None  # recorded in the bank, so that a job knows its own work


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
            "crops": plan.crops,
            "listing_sha256": listing_digest(folders),
        },
    )
    vit = SplitViT(network.to(device), spec.mean, spec.std)
    reader = Reader(settings, vit, plan.folder, plan.roots)
    sizes = [min(plan.per_class, len(folder.photos(plan.seed))) for folder in folders]
    store, recipe = BankStore(settings.home), RECIPES[plan.recipe]

    with store.draft(spec, plan.name, config) as draft:
        for at, folder in enumerate(folders):
            class_id, before = folder.info.class_id, sum(sizes[:at])
            if class_id not in draft.done:
                photos = islice(reader.readable(folder.photos(plan.seed), report), plan.per_class)
                evidence = torch.empty(sizes[at], vit.grid[0] * vit.grid[1], vit.channels)
                samples: list[Sample] = []
                while part := list(islice(photos, reader.batch)):
                    pixels, targets = [pixels for _, pixels in part], [class_id] * len(part)
                    found = reader.evidence(pixels, targets, spec.block, recipe).evidence
                    evidence[len(samples) : len(samples) + len(part)] = found[:, 0]
                    samples += [sample for sample, _ in part]
                    report(Progress(folder.info.label, before + len(samples), sum(sizes)))
                evidence = evidence[: len(samples)]
                if evidence.any():
                    fit = fit_class(evidence.to(device), samples, plan.rank, plan.seed, recipe)
                    if plan.crops:
                        draft.crops.write(class_id, fit.strongest.shots(reader.photo), spec.grid)
                    draft.add_class(class_id, fit.basis, fit.strongest.exemplars(), fit.diagnostics)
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
