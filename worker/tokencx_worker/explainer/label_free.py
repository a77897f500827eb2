"""Answers tasks from a PLACE bank: one pass forward, with no gradient and no need of a head."""

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_bank_store import Bank
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.engine.concepts.place.dictionary import Dictionary
from tokencx_worker.engine.concepts.place.tokens import patches_of, split_signs
from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.plain import EPOCHS_FOR_ONE_IMAGE, RANK_WITHOUT_BANK
from tokencx_worker.engine.solvers.nmf import factorise_each
from tokencx_worker.explainer.outcomes import chosen_classes, finite, outcome_of, with_concepts
from tokencx_worker.models.loaded import LoadedModel


class StoredConcepts(NamedTuple):
    dictionary: Dictionary
    importance: Tensor | None


@lru_cache(maxsize=64)
def stored_concepts(bank: Bank, class_id: int, device: torch.device) -> StoredConcepts | None:
    """None for a class that the bank lacks."""
    if (basis := bank.basis(class_id)) is None:
        return None
    importance = bank.importance(class_id) or ()
    weights = torch.tensor(importance, device=device) if any(importance) else None
    return StoredConcepts(Dictionary(torch.tensor(basis.T, device=device).contiguous()), weights)


@torch.no_grad()
def explain_label_free(model: LoadedModel, bank: Bank, tasks: list[Task]) -> list[Outcome]:
    """An option that the bank cannot honour gives a warning, so no task fails for another."""
    vit = model.network

    def run(rows: slice) -> list[Outcome]:
        tokens = model.tokens([task.pixels for task in tasks[rows]], bank.block)
        finite(tokens.sum())
        logits = vit.tail(tokens, bank.block)[0] if vit.classes else torch.empty(len(tokens), 0)
        photos = zip(tasks[rows], patches_of(vit, tokens), finite(logits.cpu()), strict=True)
        return [_outcome(model, bank, *photo) for photo in photos]

    starts = range(0, len(tasks), model.batch)
    parts = (halving(run, min(at + model.batch, len(tasks)), at) for at in starts)
    return [outcome for halves in parts for half in halves for outcome in half]


def _outcome(
    model: LoadedModel, bank: Bank, task: Task, patches: Tensor, logits: Tensor
) -> Outcome:
    maps = []
    chosen = [EVERY_CLASS.class_id] if bank.for_all else chosen_classes(task, model.spec, logits)
    for class_id in chosen:
        stored = stored_concepts(bank, class_id, model.network.device)
        dictionary, importance = stored or (_fitted_to(patches), None)
        found = [part.cpu().numpy() for part in dictionary.maps(patches, importance)]
        maps.append(with_concepts(model.network.grid, bank, class_id, found))
    return outcome_of(task, model.spec, bank, logits, maps)


def _fitted_to(patches: Tensor) -> Dictionary:
    (basis,) = factorise_each(split_signs(patches)[None], RANK_WITHOUT_BANK, EPOCHS_FOR_ONE_IMAGE)
    return Dictionary(basis.T)
