"""FullGrad's terms under the LibraGrad rules, for a network whose layers we do not know.

The rules replace torch's functions inside one `with` block and in one thread. They leave the
forward values as they are.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

_GATED = {"gelu", "silu", "hardswish", "mish", "tanh"}
_GATES = {"softmax", "sigmoid", "hardsigmoid"}
_PRODUCTS = {"mul", "matmul"}


class Terms(NamedTuple):
    """Each has the shape of its layer's output without the channels."""

    image: Tensor
    blocks: list[Tensor]
    biases: list[Tensor]


def fullgrad_terms(network: nn.Module, image: Tensor, target: int) -> Terms:
    """The image's term and the biases' add up to the logit."""
    rules, entering = _Rules(), []
    channels_last = getattr(network, "output_fmt", None) == "NHWC"

    def watch(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        own = inputs[0].clone()
        entering.append((own, own.detach(), -1 if channels_last or own.ndim == 3 else 1))
        return own.clone(), *inputs[1:]  # the block may overwrite it

    images = image[None].detach().requires_grad_()
    with ExitStack() as hooks, torch.enable_grad(), rules:
        for block in _blocks(network):
            hooks.enter_context(block.register_forward_pre_hook(watch))
        logit = network(images)[0, target]
    watched = [(images, image, 1), *entering, *rules.biased]
    gradients = torch.autograd.grad(logit, [at for at, _, _ in watched], materialize_grads=True)
    first, *terms = (
        (gradient * factor).sum(dim=axis)
        for gradient, (_, factor, axis) in zip(gradients, watched, strict=True)
    )
    return Terms(first, terms[: len(entering)], terms[len(entering) :])


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that timm calls blocks."""
    for child in module.children():
        if type(child).__name__.endswith(("Block", "Bottleneck")):
            yield child
        else:
            yield from _blocks(child)


class _Rules(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.biased: list[tuple[Tensor, Tensor, int]] = []  # output, bias and channel axis

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = func.__name__, kwargs or {}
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
        rows = inputs.reshape(len(inputs), groups, -1) if grouped else inputs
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


def _along(vector: Tensor, outputs: Tensor, axis: int) -> Tensor:
    return vector.view(-1, *[1] * (outputs.ndim - 2)) if axis == 1 else vector
