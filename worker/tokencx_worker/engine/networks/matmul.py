"""A block's matrix products, which take nine tenths of the time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear, scaled_dot_product_attention

Multiply = Callable[[Tensor], Tensor]
_USUAL_ROWS = 197  # oneDNN picks a layout for this many rows, and takes any number


class Products:
    """torch's own."""

    def __call__(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        """[rows, inputs] -> [rows, outputs]."""
        return linear(rows, layer.weight, layer.bias)

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        """Three of [images, heads, tokens, width] -> the same."""
        return scaled_dot_product_attention(queries, keys, values)


class OneDnnProducts(Products):
    """Still float32. Against MKL, torch's default on x86, oneDNN gains a tenth on a shared
    processor, and is about level on a free one.

    oneDNN is slow on a transposed view, so the few layers that pass a gradient keep a transposed
    copy of their weights, in its own layout. Their weights must not change afterwards.
    """

    def __init__(self) -> None:
        self._forward: dict[nn.Linear, Multiply] = {}
        self._backward: dict[nn.Linear, Multiply] = {}

    def __call__(self, layer: nn.Linear, rows: Tensor) -> Tensor:
        if layer not in self._forward:
            self._forward[layer] = self.forward_product(layer)
        if not rows.requires_grad:
            return self._forward[layer](rows)
        if layer not in self._backward:
            self._backward[layer] = self.backward_product(layer)
        product: Tensor = _Differentiable.apply(rows, self._forward[layer], self._backward[layer])
        return product

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        # torch's fused kernel computes all three gradients or none.
        if values.requires_grad and not queries.requires_grad:
            return attend_in_steps(queries, keys, values)
        return super().attend(queries, keys, values)

    def forward_product(self, layer: nn.Linear) -> Multiply:
        return lambda rows: _multiply(rows, layer.weight, layer.bias)

    def backward_product(self, layer: nn.Linear) -> Multiply:
        return packed_product(layer.weight.t(), None, torch.float32)


def attend_in_steps(queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    scores: Tensor = queries * queries.shape[-1] ** -0.5 @ keys.mT
    return scores.softmax(dim=-1) @ values


def packed_product(weight: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Multiply:
    """Float32 rows times a copy of `weight` [outputs, inputs] in oneDNN's layout and `dtype`."""
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.to(dtype).contiguous(), _USUAL_ROWS)
    offset = None if bias is None else bias.to(dtype)
    return lambda rows: _multiply(rows.to(dtype), packed, offset).float()


def has_onednn(weight: Tensor) -> bool:
    on_x86 = weight.device.type == "cpu" and torch.backends.mkl.is_available()
    return on_x86 and weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def fastest_products(weight: Tensor) -> Products:
    return OneDnnProducts() if has_onednn(weight) else Products()


def _multiply(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    product: Tensor = torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")
    return product


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, forward: Multiply, backward: Multiply) -> Tensor:
        ctx.multiply = backward
        return forward(rows)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        return ctx.multiply(gradients[0]), None, None
