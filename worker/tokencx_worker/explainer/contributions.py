"""How much an outcome's concepts matter: their contributions, and `keep` and `drop`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from tokencx_core.tasks import Concepts, Explained, Outcome, Task
from tokencx_worker.engine.concepts.contributions import (
    coalitions_to_play,
    contributions,
    patches_of_concepts,
)
from tokencx_worker.engine.concepts.interventions import keep_and_drop
from tokencx_worker.engine.concepts.versus import Target, value_of
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.explainer.pace import require_time
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.checks import finite


def add_contributions(
    model: LoadedModel, task: Task, outcome: Outcome, between_passes: Callable[[], None]
) -> Outcome:
    """Return the outcome with the contributions and interventions that the task asks for.

    Raises `TooSlow` before any pass if they cannot be done by the task's deadline.
    """
    pixels = torch.tensor(task.pixels)
    network = model.engine.network if model.engine else model.network
    drops_tokens = isinstance(network, SplitViT)

    def passes_for(concepts: Concepts) -> float:
        passes = (2.0 * len(concepts.scores) + 2) * task.interventions
        if task.contributions:
            passes += coalitions_to_play(_patches(concepts), drops_tokens=drops_tokens).cost
        return passes

    def run_batch() -> Tensor:
        images = pixels.to(network.device).expand(model.batch, -1, -1, -1)
        return network.logits(network.normalise(images))

    def worth_without(left_out: Tensor, target: Target) -> Tensor:
        logits = logits_without(network, pixels, left_out, model.batch, between_passes)
        if network is not model.network and not logits.isfinite().all():  # float16 overflowed
            logits = logits_without(model.network, pixels, left_out, model.batch, between_passes)
        return value_of(finite(logits), target)

    def weighed(found: Explained) -> Explained:
        assert found.concepts is not None
        concepts, own = found.concepts, (found.contributions_to or found).class_id
        target = own if found.versus is None else (own, found.versus.class_id)
        if task.interventions and found.logit is not None:
            heatmaps = torch.from_numpy(concepts.heatmaps)
            keep, drop = keep_and_drop(
                network, pixels, heatmaps, target, model.batch, between_passes
            )
            concepts = replace(concepts, keep=keep.numpy(), drop=drop.numpy())
        if task.contributions:
            worth = partial(worth_without, target=target)
            shares = contributions(worth, _patches(concepts), drops_tokens=drops_tokens)
            concepts = replace(
                concepts,
                contributions=shares.values.float().numpy(),
                contribution_errors=shares.errors.float().numpy(),
                joint_drop=float(shares.total),
            )
        return replace(found, concepts=concepts)

    passes = sum(passes_for(each.concepts) for each in outcome.explanations if each.concepts)
    work = "The contributions" if task.contributions else "The interventions"
    require_time(task, work, passes, outcome.compute_ms / 1e3, run_batch)
    return replace(outcome, explanations=tuple(map(weighed, outcome.explanations)))


def _patches(concepts: Concepts) -> Tensor:
    scores, heatmaps = torch.from_numpy(concepts.scores), torch.from_numpy(concepts.heatmaps)
    return patches_of_concepts(scores, heatmaps)
