"""How much each concept matters: its Shapley value, with its patches left out."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokencx_worker.engine.shapley import EXACT_PLAYERS, ShapleyValues, shapley_values

LEAST_STRENGTH = 0.1  # of the top score


def patches_of_concepts(scores: Tensor, heatmaps: Tensor) -> Tensor:
    """scores: [rank]; heatmaps: [rank, ...] -> bool [rank, patches].

    A patch belongs to the concept that is strongest there, or to none if that one is faint.
    """
    strength, owners = (scores[:, None] * heatmaps.flatten(1)).max(dim=0)
    is_owned = (strength > 0) & (strength >= LEAST_STRENGTH * scores.max())
    return (owners == torch.arange(len(scores))[:, None]) & is_owned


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
