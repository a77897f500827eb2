"""How much an outcome's concepts matter: their contributions, and `keep` and `drop`."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from tokencx_core.tasks import Explained, Outcome, Task
from tokencx_worker.engine.concepts.contributions import contributions, patches_of_concepts
from tokencx_worker.engine.concepts.interventions import keep_and_drop
from tokencx_worker.engine.concepts.versus import Target, value_of
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.checks import finite


def weigh(
    model: LoadedModel, task: Task, outcome: Outcome, between_passes: Callable[[], None]
) -> Outcome:
    """Adds what the task asks for. Hold the device's lock."""
    pixels, vit = torch.tensor(task.pixels), model.engine.vit if model.engine else model.network

    def worth_without(left_out: Tensor, target: Target) -> Tensor:
        logits = logits_without(vit, pixels, left_out, model.batch, between_passes)
        if vit is not model.network and not logits.isfinite().all():  # half precision overflowed
            logits = logits_without(model.network, pixels, left_out, model.batch, between_passes)
        return value_of(finite(logits), target)

    def weighed(found: Explained) -> Explained:
        assert found.concepts is not None
        concepts, own = found.concepts, (found.contributions_to or found).class_id
        target = own if found.versus is None else (own, found.versus.class_id)
        heatmaps = torch.from_numpy(concepts.heatmaps)
        if task.interventions and found.logit is not None:
            keep, drop = keep_and_drop(vit, pixels, heatmaps, target, model.batch, between_passes)
            concepts = replace(concepts, keep=keep.numpy(), drop=drop.numpy())
        if task.contributions:
            patches = patches_of_concepts(torch.from_numpy(concepts.scores), heatmaps)
            shares = contributions(lambda left_out: worth_without(left_out, target), patches)
            concepts = replace(
                concepts,
                contributions=shares.values.float().numpy(),
                contribution_errors=shares.errors.float().numpy(),
                joint_drop=float(shares.total),
            )
        return replace(found, concepts=concepts)

    return replace(outcome, explanations=tuple(map(weighed, outcome.explanations)))
