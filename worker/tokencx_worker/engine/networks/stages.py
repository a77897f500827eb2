"""Any network with feature maps, split at one of its `cuts`.

Both halves run the network's own `forward`, on copies of its modules that share its weights. The
trunk stops at the cut. In the tail every module before the cut returns zeros at once, and the cut
returns the tokens that were given. So no architecture needs code of its own.
"""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from tokencx_worker.engine.maps import blur, minmax, upsample
from tokencx_worker.engine.networks.cuts import Anatomy, Cut, Shape
from tokencx_worker.engine.networks.rules import PLAIN, Rules
from tokencx_worker.engine.networks.split import SplitNetwork


@dataclass
class _Pass:
    """What a pass puts into the network's `forward`, and takes out of it."""

    entering: Tensor
    leaving: Tensor


_current: ContextVar[_Pass] = ContextVar("pass")


class _Reached(Exception):
    pass


class SplitStages(SplitNetwork):
    """The blocks' maps differ in shape, so `block` says which of them holds the evidence."""

    def __init__(
        self,
        network: nn.Module,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        anatomy: Anatomy,
        classes: int,
        block: int,
    ) -> None:
        super().__init__(network, mean, std)
        self.anatomy, self.size, self.classes = anatomy, anatomy.size, classes
        self.depth, self.block = len(anatomy.cuts), block
        self.layer = anatomy.cuts[block - 1].layer
        own, self._last = anatomy.cuts[block - 1].layout, anatomy.cuts[-1].layout
        self.prefix, self.grid, self.channels = own.prefix, own.grid, own.channels
        self.evidence_blocks = [
            at
            for at, cut in enumerate(anatomy.cuts, 1)
            if (cut.layout.prefix, cut.layout.grid, cut.layout.channels)
            == (self.prefix, self.grid, self.channels)
        ]
        # Whether timm's `forward_features` gives a map.
        self.has_own_features = (
            hasattr(network, "forward_features") and self._last.order != "tokens"
        )
        self._trunk, self._tail = cache(self._stopping_at), cache(self._starting_at)

    @torch.no_grad()
    def trunk(self, images: Tensor, block: int) -> Tensor:
        if not block:
            return images
        token = _current.set(state := _Pass(images, images))
        try:
            with suppress(_Reached):
                self._trunk(block)(self._input(images))
        finally:
            _current.reset(token)
        return state.leaving.contiguous()

    def tail(self, tokens: Tensor, block: int, rules: Rules = PLAIN) -> tuple[Tensor, Tensor]:
        """The late tokens are the last feature map. Block 0 takes the images themselves."""
        network = self._tail(block)
        images = tokens.new_zeros(len(tokens), 3, *self.size) if block else tokens
        token = _current.set(state := _Pass(tokens, tokens))
        try:
            with rules.elsewhere():
                return network(self._input(images)).float(), state.leaving
        finally:
            _current.reset(token)

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        logits: Tensor = self.network(self._input(images))
        return logits.float()

    def last_map(self, late: Tensor) -> Tensor:
        """The late tokens, or their gradient -> [images, channels, rows, columns]."""
        return torch.unflatten(late[:, self._last.prefix :].mT, 2, self._last.grid).float()

    def evidence_terms(
        self, by_token: Tensor, late: Tensor, by_late: Tensor
    ) -> tuple[Tensor, Tensor]:
        """A stride of 2 gives every other cell most of the gradient, which the blur evens out.

        This Grad-CAM has no ReLU. A CNN's is negative on the parts that other classes have too,
        and these would then belong to no concept.
        """
        weights = self.last_map(by_late).mean(dim=(2, 3), keepdim=True)
        cam = upsample((weights * self.last_map(late)).sum(dim=1), self.grid)
        return blur(by_token[:, self.prefix :], self.grid, 0.5), minmax(cam.flatten(1))

    def tail_parameters(self, block: int) -> dict[str, nn.Parameter]:
        calls = self.anatomy.calls
        end = calls[self.anatomy.cuts[block - 1].layer].end

        def is_later(name: str) -> bool:
            while (name := name.rpartition(".")[0]) not in calls:
                pass
            # A parameter of the network itself, such as its positions, belongs to no block.
            return bool(name) and calls[name].end > end

        return {name: own for name, own in self.network.named_parameters() if is_later(name)}

    def on(self, network: nn.Module) -> Self:
        return type(self)(network, self.mean, self.std, self.anatomy, self.classes, self.block)

    def _input(self, images: Tensor) -> Tensor:
        return images.to(self.dtype).contiguous(memory_format=torch.channels_last)

    def _stopping_at(self, block: int) -> nn.Module:
        cut = self.anatomy.cuts[block - 1]
        return _with_forwards(self.network, {cut.layer: partial(_stop, cut)})

    def _starting_at(self, block: int) -> nn.Module:
        cuts, calls = self.anatomy.cuts, self.anatomy.calls
        forwards: dict[str, Callable[..., Any]] = {cuts[-1].layer: partial(_keep, cuts[-1])}
        if block:
            cut = cuts[block - 1]
            own = calls[cut.layer]
            forwards |= {
                name: partial(_skip, call.output)
                for name, call in calls.items()
                if call.is_only and call.end < own.end
            }
            forwards[cut.layer] = partial(_start, cut, own.output)
        return _with_forwards(self.network, forwards)


def _with_forwards(network: nn.Module, forwards: Mapping[str, Callable[..., Any]]) -> nn.Module:
    """A copy with the same weights, in which the named modules call these with their `forward`."""
    by_module = {network.get_submodule(name): forward for name, forward in forwards.items()}

    @cache  # a module may have two parents
    def copied(module: nn.Module) -> nn.Module:
        twin = copy.copy(module)
        twin._modules = {
            name: None if child is None else copied(child)
            for name, child in module._modules.items()
        }
        if module in by_module:
            twin.forward = partial(by_module[module], twin.forward)
        return twin

    return copied(network)


def first_of(output: Any) -> Tensor:
    """A module may return other things after its feature map."""
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def with_first(output: Any, first: Tensor) -> Any:
    return type(output)([first, *output[1:]]) if isinstance(output, tuple | list) else first


def _stop(cut: Cut, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
    _current.get().leaving = cut.layout.tokens(first_of(forward(*args, **kwargs)))
    raise _Reached


def _keep(cut: Cut, forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    _current.get().leaving = tokens = cut.layout.tokens(first_of(output))
    return with_first(output, cut.layout.output(tokens))


def _skip(output: Any, *args: Any, **kwargs: Any) -> Any:
    like = _current.get().entering

    def zeros(shape: Shape) -> Tensor:
        return like.new_zeros(len(like) * shape.sizes[0], *shape.sizes[1:])

    return tree_map_only(Shape, zeros, output)


def _start(cut: Cut, output: Any, *args: Any, **kwargs: Any) -> Any:
    return with_first(_skip(output), cut.layout.output(_current.get().entering))
