"""LibraGrad's backward rules (Mehri, Baghshah and Pilehvar, arXiv 2411.16760).

The rules hold constant whatever multiplies a token: a norm's scale, an activation's gate and the
attention weights. The network is then affine around its input, so gradient times input, with the
biases' terms, adds up to the logit. The forward values do not change.

Each rule is one function here. `rules.LIBRA` applies them to a plain ViT's layers, and `LibraMode`
to any other network.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

_GATED = {"gelu", "silu", "hardswish", "mish", "tanh"}
_GATES = {"softmax", "sigmoid", "hardsigmoid", "rsqrt"}
_PRODUCTS = {"mul", "matmul"}


def normalised(rows: Tensor, eps: float, *, centre: bool = True) -> Tensor:
    """Normalise the last axis. The mean keeps its gradient, and the scale has none."""
    if centre:
        rows = rows - rows.mean(dim=-1, keepdim=True)
    held = rows.detach().to(torch.promote_types(rows.dtype, torch.float32))
    return rows * (held.square().mean(dim=-1, keepdim=True) + eps).rsqrt().to(rows)


def gated(activation: Callable[[Tensor], Tensor], inputs: Tensor) -> Tensor:
    """Compute an activation as x * gate(x), with no gradient through the gate."""
    held = inputs.detach()
    return inputs * activation(held).div_(held).nan_to_num_(0)


class LibraMode(TorchFunctionMode):
    """Applies the rules to torch's functions, inside one `with` block and in one thread."""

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
        # The copies are for functions that work in place.
        if name in _GATES:
            return func(inputs.detach().clone(), *rest, **kwargs)
        if name in _GATED:
            return gated(lambda held: func(held.clone(), *rest, **kwargs), inputs)
        if name in ("scaled_dot_product_attention", "multi_head_attention_forward"):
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
        outputs, axis = normalised(rows, eps).reshape(inputs.shape), 1 if grouped else -1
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
    outputs = normalised(
        inputs, torch.finfo(inputs.dtype).eps if eps is None else eps, centre=False
    )
    return outputs if weight is None else outputs * weight


def _along(vector: Tensor, outputs: Tensor, axis: int) -> Tensor:
    return vector.view(-1, *[1] * (outputs.ndim - 2)) if axis == 1 else vector
