"""A block's four large matrix products, which take nine tenths of the time."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear


class Products:
    """torch's own."""

    def __call__(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]. It may overwrite rows that need no gradient."""
        return linear(rows, layer.weight, layer.bias)


class OneDnnProducts(Products):
    """Still float32. Against MKL, torch's default on x86, oneDNN gains a tenth on a shared
    processor, and is about level on a free one.

    oneDNN is slow on a transposed view, so the few layers that pass a gradient keep a transposed
    copy of their weights, in its own layout. Their weights must not change afterwards.
    """

    def __init__(self) -> None:
        self._transposed: dict[nn.Linear, Tensor] = {}

    def __call__(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        if not rows.requires_grad:
            return _multiply(rows, layer.weight, layer.bias)
        if layer not in self._transposed:
            weight = layer.weight.t().contiguous()
            self._transposed[layer] = torch.ops.mkldnn._reorder_linear_weight(weight, len(rows))
        product: Tensor = _Differentiable.apply(rows, layer, self._transposed[layer])
        return product


def fastest_products(weight: Tensor) -> Products:
    on_x86 = weight.device.type == "cpu" and torch.backends.mkl.is_available()
    if on_x86 and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available():
        return OneDnnProducts()
    return Products()


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, layer: nn.Linear, transposed: Tensor) -> Tensor:
        ctx.transposed = transposed
        return _multiply(rows, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return _multiply(gradients[0], ctx.transposed, None), None, None
