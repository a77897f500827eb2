"""What a model's outputs mean. Every probability and every default target comes from here.

An `activation` is "softmax", "sigmoid" (each class is judged alone) or "regression" (the outputs
are values, and have no probability). The last axis of `logits` holds the classes.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import kl_div

from tokencx_worker.engine.concepts.evidence import most_likely
from tokencx_worker.engine.concepts.versus import likeliest


def scores(logits: Tensor, activation: str) -> Tensor:
    """The probabilities, or a regression's own values."""
    if activation == "regression":
        return logits
    return logits.sigmoid() if activation == "sigmoid" else logits.softmax(dim=-1)


def ranked(logits: Tensor, activation: str, count: int) -> Tensor:
    """The `count` likeliest classes, or all if there are fewer: [..., count].

    A regression's outputs may differ in their units, so they stay in their own order.
    """
    count = min(count, logits.shape[-1])
    if activation == "regression":
        return torch.arange(count, device=logits.device).expand(*logits.shape[:-1], -1)
    return likeliest(logits, count)


def predicted(logits: Tensor, activation: str) -> Tensor:
    """The class that is explained when none is asked for: [...]."""
    return ranked(logits, activation, 1)[..., 0]


def default_targets(activation: str, count: int) -> tuple[int, ...]:
    """`ranked`, as targets for an engine that has yet to compute the logits."""
    return tuple(range(count)) if activation == "regression" else most_likely(count)


def centred(logits: Tensor, activation: str) -> Tensor:
    """Without what decides nothing: a softmax ignores the mean of its logits."""
    if activation != "softmax" or logits.shape[-1] < 2:
        return logits
    return logits - logits.mean(dim=-1, keepdim=True)


def divergence(logits: Tensor, rebuilt: Tensor, activation: str = "softmax") -> Tensor:
    """The mean over the photos of KL(p | p'), from both sides' logits: [photos, classes].

    Under a sigmoid each class is a choice of its own. A value is a normal variable of variance 1.
    """
    sides = [logits.double(), rebuilt.double()]
    if activation == "regression":
        return (sides[0] - sides[1]).square().sum(dim=1).mean() / 2
    if activation == "sigmoid":
        sides = [torch.stack([side, torch.zeros_like(side)], dim=-1) for side in sides]
    first, second = (side.log_softmax(dim=-1) for side in sides)
    return kl_div(second, first, reduction="batchmean", log_target=True)


@torch.no_grad()
def give_both_sides(network: Any, signs: tuple[int, int]) -> None:
    """Make a timm network's one logit z into two, `signs` times z, in place.

    The sigmoid of -z is one less that of z, so the other side is a class like any other.
    """
    found = network.get_classifier()
    for head in found if isinstance(found, tuple) else [found]:
        *_, layer = (part for part in head.modules() if isinstance(part, nn.Linear | nn.Conv2d))
        for name, values in list(layer.named_parameters()):
            both = torch.cat([sign * values for sign in signs])
            setattr(layer, name, nn.Parameter(both, requires_grad=False))
        setattr(layer, "out_features" if isinstance(layer, nn.Linear) else "out_channels", 2)
    network.num_classes = 2
