"""Backward rules: the same forward values, with another gradient.

`LIBRA` is LibraGrad (Mehri, Baghshah and Pilehvar, arXiv 2411.16760). It holds constant whatever
multiplies a token (attention weights, a LayerNorm's scale, GELU's gate), so that the network is
affine around its input and gradient times input adds up to the logit.
"""

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from tokencx_worker.engine.networks.libra_mode import LibraMode


@dataclass(frozen=True)
class Rules:
    layer_norm: Callable[[nn.LayerNorm, Tensor], Tensor]
    gelu: Callable[[Tensor], Tensor]
    through_attention: bool  # whether queries and keys get a gradient
    elsewhere: Callable[[], AbstractContextManager[object]] = nullcontext  # for any other layer


def libra_layer_norm(layer: nn.LayerNorm, inputs: Tensor) -> Tensor:
    """The mean keeps its gradient; the standard deviation has none."""
    centred = inputs - inputs.mean(dim=-1, keepdim=True)
    variance = centred.detach().float().square().mean(dim=-1, keepdim=True)
    return torch.addcmul(
        layer.bias, centred * (variance + layer.eps).rsqrt().to(inputs), layer.weight
    )


def libra_gelu(inputs: Tensor) -> Tensor:
    """x * Phi(x), with no gradient through Phi."""
    return inputs * (inputs.detach() * math.sqrt(0.5)).erf_().add_(1).mul_(0.5)


def _plain_gelu(inputs: Tensor) -> Tensor:
    outputs: Tensor = gelu(inputs) if inputs.requires_grad else torch.ops.aten.gelu_(inputs)
    return outputs


PLAIN = Rules(lambda layer, inputs: layer(inputs), _plain_gelu, through_attention=True)
LIBRA = Rules(libra_layer_norm, libra_gelu, through_attention=False, elsewhere=LibraMode)
