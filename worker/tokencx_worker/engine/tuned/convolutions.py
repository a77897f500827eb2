"""A faster float32 form of a frozen convolutional network on an x86 CPU.

torch converts a convolution's weights to oneDNN's layout on every call, which takes a third of a
late layer's time. Here they are converted once, and each batch norm is folded into the convolution
before it. The outputs differ from the plain network's by rounding alone.
"""

import copy
from collections import Counter
from contextlib import ExitStack
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.grad import conv2d_input
from torch.nn.utils.fusion import fuse_conv_bn_weights

from tokencx_worker.engine.networks.matmul import has_onednn
from tokencx_worker.engine.networks.stages import SplitStages

_LEAST_CONVOLUTIONS = 8  # with fewer, the gain does not pay for the check
_MAX_ERROR = 1e-4  # of the logits, relative to their norm


def packed_stages(split: SplitStages) -> SplitStages | None:
    """Return the same split of a faster copy, or None if there is no gain or the two disagree.

    The copy shares all other weights. Its convolutions do not follow a later change of theirs.
    """
    plain = split.network
    if sum(map(_can_pack, plain.modules())) < _LEAST_CONVOLUTIONS:
        return None
    shared = {id(tensor): tensor for tensor in chain(plain.parameters(), plain.buffers())}
    packed = split.on(copy.deepcopy(plain, shared))
    image = torch.randn(1, 3, *split.size, generator=torch.Generator().manual_seed(0))
    expected, norms = _logits_and_norms(packed, image)
    cuts = {packed.network.get_submodule(cut.layer) for cut in split.anatomy.cuts}
    for layer in filter(_can_pack, packed.network.modules()):
        norm: Any = None if layer in cuts else norms.get(layer)
        if norm is not None:
            norm.forward = _identity
        layer.forward = _PackedConvolution(layer, norm)
    # This fails if anything but its batch norm also reads a convolution's output.
    agrees = (packed.logits(image) - expected).norm() <= _MAX_ERROR * expected.norm()
    return packed if agrees else None


def _can_pack(layer: Any) -> bool:
    return (
        type(layer) is nn.Conv2d
        and has_onednn(layer.weight)
        and (layer.groups, layer.padding_mode) == (1, "zeros")
        and not isinstance(layer.padding, str)
    )


def _logits_and_norms(
    split: SplitStages, image: Tensor
) -> tuple[Tensor, dict[nn.Module, nn.BatchNorm2d]]:
    """Run one pass, and find the batch norm that takes each convolution's output."""
    calls: list[tuple[nn.Module, nn.Module | None]] = []  # each layer, and the one that fed it
    latest: dict[nn.Module, Tensor] = {}

    def note(layer: nn.Module, inputs: tuple[Any, ...], output: Tensor) -> None:
        source = next((own for own, given in latest.items() if inputs and given is inputs[0]), None)
        calls.append((layer, source))
        latest.clear()
        latest[layer] = output

    with ExitStack() as hooks:
        for layer in split.network.modules():
            if _can_pack(layer) or (type(layer) is nn.BatchNorm2d and layer.track_running_stats):
                hooks.enter_context(layer.register_forward_hook(note))
        logits = split.logits(image)
    counts = Counter(layer for layer, _ in calls)
    return logits, {
        source: layer
        for layer, source in calls
        if isinstance(layer, nn.BatchNorm2d) and source and counts[layer] == counts[source] == 1
    }


def _identity(features: Tensor) -> Tensor:
    return features


class _PackedConvolution:
    """A convolution's `forward`, which passes a gradient to its input but not to its weights."""

    def __init__(self, layer: Any, norm: Any) -> None:
        self._layer, self._norm = layer, norm
        self._geometry = layer.padding, layer.stride, layer.dilation, 1
        self._packed: dict[tuple[object, ...], tuple[Tensor, Tensor | None]] = {}
        pairs = zip(layer.padding, layer.dilation, layer.kernel_size, strict=True)
        self._keeps_size = layer.stride == (1, 1) and all(2 * p == d * (k - 1) for p, d, k in pairs)

    def __call__(self, features: Tensor) -> Tensor:
        if not features.requires_grad:
            return self.forward(features)
        output: Tensor = _Differentiable.apply(features, self)
        return output

    def forward(self, features: Tensor) -> Tensor:
        return self._convolve(features, mirrored=False)

    def backward(self, gradient: Tensor, shape: torch.Size) -> Tensor:
        if self._keeps_size:  # the gradient is then a convolution with the mirrored kernels
            return self._convolve(gradient, mirrored=True)
        padding, stride, dilation, _ = self._geometry
        found: Tensor = conv2d_input(
            shape, self._backward_weight, gradient, stride, padding, dilation
        )
        return found

    def _convolve(self, features: Tensor, *, mirrored: bool) -> Tensor:
        # The best layout depends on the map's size. With any other, oneDNN reorders the weights on
        # every call, which can take fifteen times as long as the convolution.
        if (key := (mirrored, *features.shape[2:])) not in self._packed:
            weight, bias = self._folded()
            if mirrored:
                weight, bias = weight.transpose(0, 1).flip(2, 3), None
            weight = weight.detach().contiguous(memory_format=torch.channels_last)
            pack, shape = torch.ops.mkldnn._reorder_convolution_weight, [1, *features.shape[1:]]
            self._packed[key] = pack(weight, *self._geometry, shape), bias
        own = features.contiguous(memory_format=torch.channels_last)
        found: Tensor = torch.ops.mkldnn._convolution_pointwise(
            own, *self._packed[key], *self._geometry, "none", [], ""
        )
        return found

    @cached_property
    def _backward_weight(self) -> Tensor:
        return self._folded()[0].contiguous(memory_format=torch.channels_last)

    def _folded(self) -> tuple[Tensor, Tensor | None]:
        layer, norm = self._layer, self._norm
        if norm is None:
            return layer.weight, layer.bias
        statistics = norm.running_mean, norm.running_var, norm.eps
        return fuse_conv_bn_weights(layer.weight, layer.bias, *statistics, norm.weight, norm.bias)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, convolution: _PackedConvolution) -> Tensor:
        ctx.convolution, ctx.shape = convolution, features.shape
        return convolution.forward(features)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return ctx.convolution.backward(gradients[0], ctx.shape), None
