"""The LibraGrad rules for layers that we do not know.

They replace torch's functions inside one `with` block and in one thread, and leave the forward
values as they are.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GATED = {"gelu", "silu", "hardswish", "mish", "tanh"}
_GATES = {"softmax", "sigmoid", "hardsigmoid", "rsqrt"}
_PRODUCTS = {"mul", "matmul"}


class LibraMode(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.biased: list[tuple[Tensor, Tensor, int]] = []  # output, bias and channel axis

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__.partition(".")[0], kwargs or {}  # ATen's: "mul.Tensor"
        live = [isinstance(each, Tensor) and each.requires_grad for each in args[:2]]
        if not any(live):
            return func(*args, **kwargs)
        inputs, *rest = args
        if name in _GATES:
            return func(inputs.detach().clone(), *rest, **kwargs)
        if name in _GATED:
            held = inputs.detach()
            return inputs * (func(held.clone(), *rest, **kwargs) / held).where(held != 0, 0)
        if name == "scaled_dot_product_attention":
            return func(inputs.detach(), rest[0].detach(), *rest[1:], **kwargs)
        if name == "div" and live[1]:
            return func(inputs, rest[0].detach(), **kwargs)
        if name == "rms_norm":
            return _rms_norm(*args, **kwargs)
        if name in ("layer_norm", "group_norm"):
            return self._norm(name == "group_norm", *args, **kwargs)
        outputs = func(*args, **kwargs)
        if name in _PRODUCTS and all(live):
            return (outputs + outputs.detach()) / 2
        if name == "batch_norm":
            zero = inputs.new_zeros(1, inputs.shape[1], *[1] * (inputs.ndim - 2))
            return self._with_bias(outputs, func(zero, *rest, **kwargs).flatten(), 1)
        if name in ("linear", "conv2d"):
            bias = rest[1] if len(rest) > 1 else kwargs.get("bias")
            return self._with_bias(outputs, bias, -1 if name == "linear" else 1)
        return outputs

    def _norm(
        self,
        grouped: bool,
        inputs: Tensor,
        groups: Any,
        weight: Tensor | None = None,
        bias: Tensor | None = None,
        eps: float = 1e-5,
    ) -> Tensor:
        rows = inputs.reshape(len(inputs), groups, -1) if grouped else inputs.flatten(-len(groups))
        centred = rows - rows.mean(dim=-1, keepdim=True)
        scale = (centred.detach().square().mean(dim=-1, keepdim=True) + eps).rsqrt()
        outputs, axis = (centred * scale).reshape(inputs.shape), 1 if grouped else -1
        if weight is not None:
            outputs = outputs * _along(weight, outputs, axis)
        if bias is not None:
            outputs = outputs + _along(bias, outputs, axis)
        return self._with_bias(outputs, bias, axis)

    def _with_bias(self, outputs: Tensor, bias: Tensor | None, axis: int) -> Tensor:
        if bias is None:
            return outputs
        self.biased.append((outputs, _along(bias, outputs, axis), axis))
        return outputs.clone()  # the next layer may overwrite it


def _rms_norm(
    inputs: Tensor, shape: Any, weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    power = inputs.detach().square().mean(dim=-1, keepdim=True)
    outputs = inputs * (power + (torch.finfo(inputs.dtype).eps if eps is None else eps)).rsqrt()
    return outputs if weight is None else outputs * weight


def _along(vector: Tensor, outputs: Tensor, axis: int) -> Tensor:
    return vector.view(-1, *[1] * (outputs.ndim - 2)) if axis == 1 else vector
