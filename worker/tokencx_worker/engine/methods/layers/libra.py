"""LibraGrad's backward rules (Mehri, Baghshah and Pilehvar, arXiv 2411.16760), for a `Trace`."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

from tokencx_worker.engine.methods.trace import (
    Block,
    Gradient,
    held_layer_norm,
    join_heads,
    split_heads,
)


class HeldGates(Gradient):
    """A LayerNorm's deviation and GELU's gate are constants."""

    def layer_norm(self, layer: Any, inputs: Tensor, gradient: Tensor) -> Tensor:
        return held_layer_norm(layer, inputs, gradient)[0]

    def gelu(self, inputs: Tensor, gradient: Tensor) -> Tensor:
        return inputs.mul(0.5**0.5).erf_().add_(1).mul_(0.5).mul_(gradient)


class Libra(HeldGates):
    """So are the attention weights: queries and keys get no gradient."""

    def attention(self, block: Block, gradient: Tensor) -> Tensor:
        by_value = torch.matmul(block.attention.mT, split_heads(gradient, block.attention.shape[1]))
        return pad(join_heads(by_value), (2 * gradient.shape[-1], 0))
