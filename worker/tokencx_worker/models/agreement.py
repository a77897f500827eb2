"""Holds the engine to plain autograd through timm's whole network."""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.networks.stages import SplitStages, first_of, with_first
from tokencx_worker.engine.networks.vit import SplitViT

TOLERANCE = 1e-3  # of the largest value


def by_autograd(network: Any, images: Tensor, block: int) -> list[Tensor]:
    """The outputs, the tokens that leave `block`, and the two gradients that evidence needs."""
    seen: list[Tensor] = []
    with ExitStack() as hooks, torch.enable_grad():
        for layer in (network.blocks[block - 1], network.blocks[-1].norm1):
            hooks.enter_context(layer.register_forward_hook(lambda _, __, out: seen.append(out)))
        outputs = network(images.clone().requires_grad_())
        return _measured(outputs, seen[0], seen[1], network.num_prefix_tokens)


def disagreement(vit: SplitViT, images: Tensor, block: int, expected: list[Tensor]) -> float:
    """The largest error against `by_autograd`, as a part of that quantity's largest value.

    A recipe's own backward rules must leave the outputs as they are, too.
    """
    tokens = vit.trunk(images, block).requires_grad_()
    with torch.enable_grad():
        outputs, normed = vit.tail(tokens, block)
        pairs = list(zip(_measured(outputs, tokens, normed, vit.prefix), expected, strict=True))
        for rules in {recipe.rules for recipe in RECIPES.values()}:
            pairs.append((vit.tail(tokens, block, rules)[0].detach(), expected[0]))
    return _largest_error(pairs)


def stage_disagreement(split: SplitStages, images: Tensor) -> float:
    """The same for any other network, with the gradient at the block that it is split at."""
    seen: list[Tensor] = []
    layer = split.network.get_submodule(split.layer)
    layout = split.anatomy.cuts[split.block - 1].layout

    def keep(module: nn.Module, inputs: object, output: Any) -> Any:
        seen.append(first_of(output).detach().requires_grad_())
        return with_first(output, seen[0].clone())

    with layer.register_forward_hook(keep), torch.enable_grad():
        expected = split.network(images)
    tokens = split.trunk(images, split.block).requires_grad_()
    with torch.enable_grad():
        outputs = split.tail(tokens, split.block)[0]
        ours, plain = torch.autograd.grad((outputs + expected)[:, 0].sum(), (tokens, seen[0]))
        pairs = [(outputs, expected), (tokens, layout.tokens(seen[0]))]
        for rules in {recipe.rules for recipe in RECIPES.values()}:
            pairs.append((split.tail(tokens, split.block, rules)[0], expected))
    # A unit within rounding of a ReLU's kink flips a few entries of a gradient altogether.
    plain = layout.tokens(plain)
    typical = (ours - plain).abs().median() / plain.abs().max().clamp_min(1e-30)
    return max(_largest_error(pairs), float(typical))


@torch.no_grad()
def _largest_error(pairs: list[tuple[Tensor, Tensor]]) -> float:
    errors = [
        (ours - plain).abs().max() / plain.abs().max().clamp_min(1e-30) for ours, plain in pairs
    ]
    return float(torch.stack(errors).max())


def _measured(outputs: Tensor, tokens: Tensor, normed: Tensor, prefix: int) -> list[Tensor]:
    by_token, by_normed = torch.autograd.grad(outputs[:, 0].sum(), (tokens, normed))
    found = outputs, tokens, by_token[:, prefix:], by_normed[:, prefix:]
    return [part.detach() for part in found]
