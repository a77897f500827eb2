"""FullGrad's terms under the LibraGrad rules, for a network whose layers we do not know."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from tokencx_worker.engine.concepts.versus import Target, value_of
from tokencx_worker.engine.networks.hooks import local_hook
from tokencx_worker.engine.networks.libra import LibraMode


class Terms(NamedTuple):
    """Each has the shape of its layer's output without the channels."""

    image: Tensor
    blocks: list[Tensor]
    biases: list[Tensor]


def fullgrad_terms(network: nn.Module, image: Tensor, target: Target) -> Terms:
    """The image's term and the biases' add up to the logit."""
    rules, entering = LibraMode(), []
    channels_last = getattr(network, "output_fmt", None) == "NHWC"

    def watch(block: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        own = inputs[0].clone()
        entering.append((own, own.detach(), -1 if channels_last or own.ndim == 3 else 1))
        return own.clone(), *inputs[1:]  # the block may overwrite it

    images = image[None].detach().requires_grad_()
    with ExitStack() as hooks, torch.enable_grad(), rules:
        for block in _blocks(network):
            hooks.enter_context(block.register_forward_pre_hook(local_hook(watch)))
        logit = value_of(network(images)[0], target)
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
