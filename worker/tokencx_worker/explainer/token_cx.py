"""Answers tasks with Token-CX, from a bank or from concepts fitted to each photo."""

import numpy as np
import torch

from tokencx_bank_store import Bank
from tokencx_core.errors import InvalidOption
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.engine.networks.heads import default_targets
from tokencx_worker.explainer.outcomes import finite, outcome_of, versus_of, with_concepts
from tokencx_worker.models.served import ServedModel


def explain_token_cx(model: ServedModel, bank: Bank | None, tasks: list[Task]) -> list[Outcome]:
    """Every task asks for as many classes."""
    spec, engine = model.spec, model.engine
    if engine is None:
        raise InvalidOption(
            f"{spec.name} has no head, so it needs a label-free bank: `tokencx banks build PHOTOS "
            f"--model {spec.name} --name first --kind place --activate`. "
            "Or give it a head with `tokencx models probe`."
        )
    found = engine.explain(
        torch.from_numpy(np.stack([task.pixels for task in tasks])),
        torch.tensor(
            [
                task.targets
                or default_targets(spec.activation, min(task.top_k, engine.vit.classes))
                for task in tasks
            ]
        ),
        bank,
        spec.block if bank is None else bank.block,
        versus_of(tasks) if any(task.versus is not None for task in tasks) else None,
    )
    finite(found.maps.saliency)
    rows = zip(*(part.numpy() for part in found.maps), strict=True)
    outcomes = []
    for task, logits, ids in zip(tasks, finite(found.logits), found.targets.tolist(), strict=True):
        maps = [with_concepts(engine.vit.grid, bank, at, next(rows)) for at in ids]
        outcomes.append(outcome_of(task, spec, bank, logits, maps))
    return outcomes
