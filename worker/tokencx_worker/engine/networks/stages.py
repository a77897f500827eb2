"""Any network with feature maps, split at one of its `cuts`.

Both halves run the network's own `forward`. The trunk stops at the cut. In the tail, every module
before the cut returns zeros at once, and the cut returns the tokens that were given. So no
architecture needs code of its own.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, suppress
from functools import cache, partial
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_any_only, tree_map_only

from tokencx_worker.engine.maps import blur, minmax, patch_weights, upsample
from tokencx_worker.engine.networks.cuts import Anatomy, Cut, Shape
from tokencx_worker.engine.networks.hooks import intercepted
from tokencx_worker.engine.networks.rules import PLAIN, Rules
from tokencx_worker.engine.networks.split import SplitNetwork


class _Reached(Exception):
    """Ends the trunk's pass at the cut."""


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
        self.depth, self.block = anatomy.depth, block
        self.layer = anatomy.cuts[block - 1].layer
        own, self._last = anatomy.cuts[block - 1].layout, anatomy.late.layout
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
        self._before = cache(self._modules_before)

    @torch.no_grad()
    def trunk(self, images: Tensor, block: int) -> Tensor:
        if not block:
            return images
        found = []

        def stop(tokens: Tensor) -> Tensor:
            found.append(tokens)
            raise _Reached

        with self._watching(self.anatomy.cuts[block - 1], stop), suppress(_Reached):
            self.network(self._input(images))
        return found[0].contiguous()

    def tail(self, tokens: Tensor, block: int, rules: Rules = PLAIN) -> tuple[Tensor, Tensor]:
        """The late tokens are those of `Anatomy.late`. Block 0 takes the images themselves."""
        late, images = [tokens], tokens
        with ExitStack() as stack:
            stack.enter_context(self._watching(self.anatomy.late, partial(_kept, late)))
            if block:
                images, cut = (
                    tokens.new_zeros(len(tokens), 3, *self.size),
                    self.anatomy.cuts[block - 1],
                )
                for module, output in self._before(block):
                    skip = partial(_zeros, output, tokens)
                    stack.enter_context(intercepted(module, "_call_impl", skip))
                start = partial(_start, cut, self.anatomy.calls[cut.layer].output, tokens)
                stack.enter_context(
                    intercepted(self.network.get_submodule(cut.layer), "forward", start)
                )
            with rules.elsewhere():
                return self.network(self._input(images)).float(), late[-1]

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
        if self.anatomy.last_norm:  # a plain ViT gets the terms of `SplitViT`
            patches = slice(self.prefix, None)
            return by_token[:, patches], patch_weights(
                late[:, patches].float(), by_late[:, patches]
            )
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

    def _watching(self, cut: Cut, see: Callable[[Tensor], Tensor]) -> AbstractContextManager[None]:
        """Pass the tokens that leave `cut` through `see`."""

        def forward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
            output = original(*args, **kwargs)
            return with_first(output, cut.layout.output(see(cut.layout.tokens(first_of(output)))))

        return intercepted(self.network.get_submodule(cut.layer), "forward", forward)

    def _modules_before(self, block: int) -> list[tuple[nn.Module, Any]]:
        """Return the outermost modules that the tail can skip, with the shapes of their outputs."""
        calls, cut = self.anatomy.calls, self.anatomy.cuts[block - 1].layer
        skipped = {
            name
            for name, call in calls.items()
            if call.is_only
            and call.end < calls[cut].end
            and tree_any_only(Shape, lambda _: True, call.output)
        }
        return [
            (self.network.get_submodule(name), calls[name].output)
            for name in skipped
            if name.rpartition(".")[0] not in skipped | {cut}
        ]


class SplitModule(SplitStages):
    """A user's own module. An explanation runs it once, from the image to the output.

    Its logits are therefore the module's own, whatever has changed since the cuts were found, and
    the user's hooks see real activations.
    """

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.has_own_features = False

    def forward_through(
        self, images: Tensor, block: int, rules: Rules = PLAIN
    ) -> tuple[Tensor, Tensor, Tensor]:
        found: list[Tensor] = []

        def start(tokens: Tensor) -> Tensor:
            return _kept(found, tokens.detach().contiguous().requires_grad_())

        with (
            self._watching(self.anatomy.cuts[block - 1], start),
            self._watching(self.anatomy.late, partial(_kept, found)),
            torch.enable_grad(),
            rules.elsewhere(),
        ):
            logits = self.network(images)
        return found[0], logits, found[-1]

    def evidence_terms(
        self, by_token: Tensor, late: Tensor, by_late: Tensor
    ) -> tuple[Tensor, Tensor]:
        return super().evidence_terms(by_token.float(), late.float(), by_late.float())

    def _input(self, images: Tensor) -> Tensor:
        return images  # `UserModule` gives them the module's own type and layout


def first_of(output: Any) -> Tensor:
    """A module may return other things after its feature map."""
    first: Tensor = output if isinstance(output, Tensor) else output[0]
    return first


def with_first(output: Any, first: Tensor) -> Any:
    return type(output)([first, *output[1:]]) if isinstance(output, tuple | list) else first


def _kept(found: list[Tensor], tokens: Tensor) -> Tensor:
    found.append(tokens)
    return tokens


def _zeros(output: Any, like: Tensor, *args: Any, **kwargs: Any) -> Any:
    """Return a module's recorded output with zeros for each `Shape`, for `len(like)` images."""

    def zeros(shape: Shape) -> Tensor:
        return like.new_zeros(len(like) * shape.sizes[0], *shape.sizes[1:], dtype=shape.dtype)

    return tree_map_only(Shape, zeros, output)


def _start(cut: Cut, output: Any, tokens: Tensor, *args: Any, **kwargs: Any) -> Any:
    empty = _zeros(output, tokens)
    return with_first(empty, cut.layout.output(tokens).to(first_of(empty).dtype))
