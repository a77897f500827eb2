"""How much each concept matters: its Shapley value, with its patches left out."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from tokencx_worker.engine.concepts.shapley import EXACT_PLAYERS, ShapleyValues, shapley_values

LEAST_STRENGTH = 0.1  # of the top score


def patches_of_concepts(scores: Tensor, heatmaps: Tensor) -> Tensor:
    """scores: [rank]; heatmaps: [rank, rows, columns] -> bool [rank, patches].

    A patch belongs to the concept that is strongest there. If that one is faint, it goes with its
    strongest neighbour, or to none. A map marks a thing's middle, and a model still knows a logo
    by the rim that would be left.
    """
    strength, owners = (scores[:, None, None] * heatmaps).max(dim=0)
    is_clear = (strength > 0) & (strength >= LEAST_STRENGTH * scores.max())
    own = (owners == torch.arange(len(scores))[:, None, None]) & is_clear
    reach, neighbours = max_pool2d(own * strength, 3, stride=1, padding=1).max(dim=0)
    owners = owners.where(is_clear, neighbours).flatten()
    return (owners == torch.arange(len(scores))[:, None]) & (reach.flatten() > 0)


def contributions(
    worth_without: Callable[[Tensor], Tensor],
    patches: Tensor,
    *,
    exact_players: int = EXACT_PLAYERS,
) -> ShapleyValues:
    """patches: bool [concepts, patches]. Their `total` is the drop without all of these patches.

    `worth_without` takes the patches to leave out, bool [n, patches], and gives [n, ...]: one
    logit, say, or all of them. A concept with no patch gets exactly 0, and costs nothing.
    """
    plays = patches.any(dim=1)

    def game(present: Tensor) -> Tensor:
        return worth_without((~present).float() @ patches[plays].float() > 0)

    found = shapley_values(game, int(plays.sum()), exact_players=exact_players)
    values, errors = found.values.new_zeros(2, len(patches), *found.total.shape)
    values[plays], errors[plays] = found.values, found.errors
    return ShapleyValues(values, errors, found.total)


def contributions_cost(patches: Tensor, *, drops_tokens: bool) -> float:
    """The forward passes that `contributions` takes. A ViT saves the cost of dropped tokens."""
    passes = 0.0

    def count(left_out: Tensor) -> Tensor:
        nonlocal passes
        passes += len(left_out) - drops_tokens * float(left_out.float().mean(dim=1).sum())
        return torch.zeros(len(left_out))

    contributions(count, patches)
    return passes
