"""AttnLRP (Achtibat and others, arXiv 2402.05602), as input times a modified gradient. Signed."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.methods.trace import Block, Gradient
from tokencx_worker.engine.networks.rules import LIBRA

GAMMA = 0.25
_STABILISER = 1e-10


def attn_lrp(probe: Probe) -> Tensor:
    return relevance_map(probe, AttnLrp())


def relevance_map(probe: Probe, rules: Gradient) -> Tensor:
    """Each pixel's relevance under LRP rules: [height, width]."""
    return (probe.image * probe.trace.gradient(probe.target, rules)[0]).sum(dim=0)


class AttnLrp(Gradient):
    def __init__(self) -> None:
        """Norms and activations have LibraGrad's rules, but queries and keys get relevance."""
        super().__init__(replace(LIBRA, through_attention=True))

    def attention(self, block: Block, gradient: Tensor) -> Tensor:
        """Each of the two products splits its relevance evenly between its factors."""
        by_query, by_key, by_value = super().attention(block, gradient).chunk(3, dim=-1)
        return torch.cat([by_query / 4, by_key / 4, by_value / 2], dim=-1)

    def linear(self, layer: Any, inputs: Tensor, outputs: Tensor, gradient: Tensor) -> Tensor:
        """The gamma rule: a term z = x w that has its output's sign counts 1 + gamma times.

        That is (1 + gamma / 2) z + sign(output) |z| gamma / 2, so three products do for it.
        """
        weight: Tensor = layer.weight.flatten(1)
        sizes, half = weight.abs(), GAMMA / 2
        spread = linear(inputs.abs(), sizes, layer.bias.abs())
        shares = gradient / ((1 + half) * outputs.abs() + half * spread + _STABILISER)
        plain = (shares * outputs.abs()) @ weight
        return (1 + half) * plain + half * inputs.sign() * ((shares * outputs) @ sizes)
