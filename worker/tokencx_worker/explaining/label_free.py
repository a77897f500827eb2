"""Answers tasks from a PLACE bank: one pass forward, with no gradient and no need of a head."""

import time
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokencx_bank_store import Bank
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.tasks import BankRef, Concepts, Explained, Outcome, Task
from tokencx_worker.engine.interventions import keep_and_drop
from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.place.dictionary import Dictionary
from tokencx_worker.engine.place.tokens import patches_of, split_signs
from tokencx_worker.engine.plain import EPOCHS_FOR_ONE_IMAGE, RANK_WITHOUT_BANK
from tokencx_worker.engine.solvers.nmf import factorise_each
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.explaining.outcomes import chosen_classes, top_predictions
from tokencx_worker.models.served import ServedModel

_AT_ONCE = {"cuda": 64, "cpu": 4}


class Held(NamedTuple):
    dictionary: Dictionary
    importance: Tensor | None


@lru_cache(maxsize=64)
def concepts_of(bank: Bank, class_id: int, device: torch.device) -> Held | None:
    """None for a class that the bank lacks."""
    if (basis := bank.basis(class_id)) is None:
        return None
    importance = bank.importance(class_id) or ()
    weights = torch.tensor(importance, device=device) if any(importance) else None
    return Held(Dictionary(torch.tensor(basis.T, device=device).contiguous()), weights)


@torch.no_grad()
def explain_label_free(model: ServedModel, bank: Bank, tasks: list[Task]) -> list[Outcome]:
    """An option that the bank cannot honour gives a warning, so no task fails for another."""
    started, vit = time.perf_counter(), model.backbone.vit
    assert vit

    def run(rows: slice) -> list[Outcome]:
        pixels = torch.from_numpy(np.stack([task.pixels for task in tasks[rows]]))
        tokens = vit.trunk(vit.normalise(pixels.to(vit.device)), bank.block)
        logits = (
            vit.tail(tokens, bank.block)[0].cpu() if vit.classes else torch.empty(len(tokens), 0)
        )
        if not (tokens.sum().isfinite() and logits.isfinite().all()):
            raise FloatingPointError("The model gave a number that is not finite.")
        photos = zip(tasks[rows], patches_of(vit, tokens), logits, strict=True)
        return [_outcome(model, vit, bank, *photo) for photo in photos]

    step = _AT_ONCE[vit.device.type]
    parts = [halving(run, min(at + step, len(tasks)), at) for at in range(0, len(tasks), step)]
    compute_ms = (time.perf_counter() - started) * 1e3
    return [
        replace(outcome, compute_ms=compute_ms, batch_size=len(tasks))
        for halves in parts
        for half in halves
        for outcome in half
    ]


def _outcome(
    model: ServedModel, vit: SplitViT, bank: Bank, task: Task, patches: Tensor, logits: Tensor
) -> Outcome:
    probabilities = logits.softmax(dim=0)
    explanations, warnings = [], []
    if bank.for_all:
        targets = [EVERY_CLASS.class_id]
        if task.targets or task.top_k > 1 or task.interventions:
            warnings.append(
                f"The bank {bank.name!r} is for all photos and explains no class, so the options "
                "'target', 'top_k' and 'interventions' have no effect."
            )
    else:
        targets = chosen_classes(task, logits)

    for class_id in targets:
        held = concepts_of(bank, class_id, vit.device)
        dictionary, importance = held or (_fitted_to(patches), None)
        maps = dictionary.maps(patches, importance)
        scores, shares, heatmaps, saliency, variance = (part.cpu().numpy() for part in maps)
        concepts = Concepts(
            scores=scores,
            shares=shares,
            heatmaps=heatmaps.reshape(-1, *vit.grid),
            explained_variance=float(variance),
            bank=BankRef(bank.name, bank.sha256, bank.rank, bank.block) if held else None,
        )
        chance = logit = None
        if not bank.for_all:
            chance, logit = float(probabilities[class_id]), float(logits[class_id])
            if task.interventions and time.time() < (task.deadline or np.inf):
                pixels, masks = torch.tensor(task.pixels), torch.from_numpy(concepts.heatmaps)
                keep, drop = keep_and_drop(vit, pixels, masks, class_id, _AT_ONCE[vit.device.type])
                concepts = replace(concepts, keep=keep.numpy(), drop=drop.numpy())
        if not held:
            warnings.append(
                f"The bank {bank.name!r} has no basis for class {class_id} "
                f"({model.spec.classes[class_id].label}). Its concepts were fitted to this image "
                "alone: they are not tied to the class, have no exemplars and do not compare "
                "across images. `tokencx banks build --kind place --scope all` makes a bank for "
                "all photos."
            )
        explanations.append(
            Explained(class_id, chance, logit, saliency.reshape(vit.grid), concepts)
        )
    return Outcome(
        predictions=top_predictions(probabilities),
        explanations=tuple(explanations),
        warnings=tuple(warnings),
        compute_ms=0,
        batch_size=1,
    )


def _fitted_to(patches: Tensor) -> Dictionary:
    (basis,) = factorise_each(split_signs(patches)[None], RANK_WITHOUT_BANK, EPOCHS_FOR_ONE_IMAGE)
    return Dictionary(basis.T)
