"""How much each concept matters: its Shapley value, with its patches left out."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import max_pool2d

from tokencx_worker.engine.concepts.shapley import Design, ShapleyValues, design

LEAST_STRENGTH = 0.1  # of the top score
_ALWAYS_EXACT = 4  # concepts
# Budgets in forward passes, for up to six concepts. More concepts get more in proportion.
_BUDGET_WITH_DROPPED_TOKENS, _BUDGET_WITH_PAINTED_PATCHES = 10.5, 32
_OVERHEAD = 0.03  # of a pass, whatever its number of tokens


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
    worth_without: Callable[[Tensor], Tensor], patches: Tensor, *, drops_tokens: bool = False
) -> ShapleyValues:
    """Return each concept's Shapley value. Their `total` is the drop without all their patches.

    Args:
        worth_without: Takes the patches to leave out, bool [n, patches], and gives [n, ...]: one
            logit, say, or all of them.
        patches: bool [concepts, patches]. A concept with none gets exactly 0, and costs nothing.
        drops_tokens: Whether a pass saves the cost of the patches that it leaves out, as a ViT's.
    """
    plays = patches.any(dim=1)
    found = coalitions_to_play(patches, drops_tokens=drops_tokens).play(
        lambda present: worth_without((~present).float() @ patches[plays].float() > 0)
    )
    values, errors = found.values.new_zeros(2, len(patches), *found.total.shape)
    values[plays], errors[plays] = found.values, found.errors
    return ShapleyValues(values, errors, found.total)


def coalitions_to_play(patches: Tensor, *, drops_tokens: bool) -> Design:
    """Return the coalitions that `contributions` runs. Their `cost` is in forward passes."""
    sizes = patches[patches.any(dim=1)].double().mean(dim=1)

    def cost_of(present: Tensor) -> Tensor:
        if drops_tokens:
            return (1 - (~present).double() @ sizes).clamp_min(0) + _OVERHEAD
        return torch.ones(len(present))

    budget = _BUDGET_WITH_DROPPED_TOKENS if drops_tokens else _BUDGET_WITH_PAINTED_PATCHES
    is_small = len(sizes) <= _ALWAYS_EXACT
    return design(sizes, cost_of, torch.inf if is_small else budget * max(1, len(sizes) / 6))
