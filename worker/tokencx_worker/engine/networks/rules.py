"""Backward rules for a network's layers: the same forward values, with another gradient."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu

from tokencx_worker.engine.networks.libra import LibraMode, gated, normalised


@dataclass(frozen=True)
class Rules:
    """The first three fields are for a plain ViT's layers, and `elsewhere` is for any other."""

    layer_norm: Callable[[nn.LayerNorm, Tensor], Tensor]
    gelu: Callable[[Tensor], Tensor]
    through_attention: bool  # whether queries and keys get a gradient
    elsewhere: Callable[[], AbstractContextManager[object]] = nullcontext


def _plain_gelu(inputs: Tensor) -> Tensor:
    outputs: Tensor = gelu(inputs) if inputs.requires_grad else torch.ops.aten.gelu_(inputs)
    return outputs


def _libra_layer_norm(layer: nn.LayerNorm, inputs: Tensor) -> Tensor:
    return torch.addcmul(layer.bias, normalised(inputs, layer.eps), layer.weight)


PLAIN = Rules(lambda layer, inputs: layer(inputs), _plain_gelu, through_attention=True)
LIBRA = Rules(_libra_layer_norm, partial(gated, gelu), through_attention=False, elsewhere=LibraMode)
