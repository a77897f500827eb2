"""A class's evidence E, scaled to a largest entry of 1.

A recipe makes it from T, the patch tokens that leave the evidence block; G, the class logit's
gradient there; and w, a Grad-CAM late in the network.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.recipes.published import PUBLISHED
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.concepts.sinks import terms_without_sinks
from tokencx_worker.engine.concepts.versus import NO_CLASS, likeliest, rivals
from tokencx_worker.engine.maps import EPSILON, patch_weights
from tokencx_worker.engine.networks.split import SplitNetwork

__all__ = [
    "Evidence",
    "check_targets",
    "compute_evidence",
    "evidence_of_tokens",
    "most_likely",
    "patch_weights",
]

# Gradients would underflow float16. The evidence is scaled afterwards, so this leaves no trace.
_FLOAT16_GAIN = 64.0


class Evidence(NamedTuple):
    logits: Tensor  # [images, classes]
    targets: Tensor  # [images, targets]
    patch_weights: Tensor  # [images, targets, patches]
    evidence: Tensor  # [images, targets, patches, channels]


def most_likely(count: int) -> tuple[int, ...]:
    """Targets that stand for the `count` most likely classes: -1 is the first, -2 the second."""
    return tuple(range(-1, -count - 1, -1))


def check_targets(targets: Tensor, classes: int) -> None:
    """On the host: on CUDA, an index out of bounds would end the process's use of the device."""
    places = min(targets.shape[1], classes)
    if targets.numel() and not -places <= targets.min() <= targets.max() < classes:
        raise ValueError(f"The targets must lie from {-places} to {classes - 1}.")


def compute_evidence(
    network: SplitNetwork,
    pixels: Tensor,
    targets: Tensor,
    block: int,
    recipe: Recipe = PUBLISHED,
    versus: Tensor | None = None,
) -> Evidence:
    """pixels: uint8 [images, height, width, 3]; targets: int64 [images, targets].

    One forward pass serves all targets. Each target then costs one backward pass, through the
    tail alone. Nothing here waits for the device, so the caller must `check_targets`.

    `versus`, int64 [images], holds a class whose logit is taken off each target's: see `rivals`.
    """
    tokens, logits, late = network.forward_through(network.normalise(pixels), block, recipe.rules)
    return _backward(network, tokens, logits, late, targets, recipe, versus)


def evidence_of_tokens(
    network: SplitNetwork,
    tokens: Tensor,
    targets: Tensor,
    block: int,
    recipe: Recipe,
    versus: Tensor | None = None,
) -> Evidence:
    """`compute_evidence`, from the tokens that leave `block`."""
    with torch.enable_grad():
        logits, late = network.tail(tokens.requires_grad_(), block, recipe.rules)
    return _backward(network, tokens, logits, late, targets, recipe, versus)


def _backward(
    network: SplitNetwork,
    tokens: Tensor,
    logits: Tensor,
    late: Tensor,
    targets: Tensor,
    recipe: Recipe,
    versus: Tensor | None,
) -> Evidence:
    with torch.no_grad():
        count = targets.shape[1]
        ranked = likeliest(logits, count)
        targets = torch.where(targets < 0, ranked.gather(1, (-1 - targets).clamp_min(0)), targets)
        patches = tokens[:, network.prefix :].float()
        evidence = patches.new_empty(len(patches), count, *patches.shape[1:])
        weights = patches.new_empty(evidence.shape[:3])
        gain = _FLOAT16_GAIN if network.dtype == torch.float16 else 1.0
        others = None if versus is None else rivals(logits, targets, versus)
        for slot in range(count):
            chosen = torch.zeros_like(logits).scatter_(1, targets[:, slot, None], gain)
            if others is not None:
                other = others[:, slot, None]
                chosen.scatter_add_(1, other.clamp_min(0), (other != NO_CLASS) * -gain)
            # Most of a text is the same for all labels, and points nowhere.
            if network.compares_texts:
                chosen -= chosen.mean(dim=1, keepdim=True)
            by_token, by_late = torch.autograd.grad(
                logits, (tokens, late), chosen, retain_graph=slot + 1 < count
            )
            gradient, weights[:, slot] = (
                terms_without_sinks(patches, by_token[:, network.prefix :])
                if network.has_sinks
                else network.evidence_terms(by_token, late, by_late)
            )
            found = recipe.evidence_on(network.grid, patches, gradient, weights[:, slot])
            torch.div(found, found.amax(dim=(1, 2), keepdim=True) + EPSILON, out=evidence[:, slot])
    return Evidence(logits.detach(), targets, weights, evidence)
