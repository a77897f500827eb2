"""Where any network can be cut in two, as one recorded pass shows.

A *cut* is a module whose output is a feature map, and all that the rest of the network gets of the
image. Stored banks number their block by these cuts, so which modules count must never change.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from math import ceil
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.autograd.graph import Node
from torch.utils._pytree import tree_map_only

from tokencx_worker.engine.networks.hooks import exclusive_pass, local_hook

_MOST_PREFIX = 9  # a class token and registers
_OPENED_FROM = 1 / 8  # of the weight layers: a larger module is a stage, and holds blocks
_COARSEST_STRIDE, _LEAST_SIDE = 18, 6  # of a map that still tells an object's parts apart


class CannotCut(ValueError):
    """Its message ends a sentence that starts with the network's name."""


@dataclass(frozen=True)
class Layout:
    """How a layer holds its feature map."""

    order: Literal["channels_first", "channels_last", "tokens"]
    grid: tuple[int, int]
    channels: int
    prefix: int = 0
    contiguous: bool = True

    def tokens(self, output: Tensor) -> Tensor:
        """-> [images, prefix + cells, channels]."""
        if self.order == "channels_first":
            output = output.permute(0, 2, 3, 1)
        return output.flatten(1, -2)

    def output(self, tokens: Tensor) -> Tensor:
        """The inverse of `tokens`. It is a copy, since the next layer may work in place."""
        if self.order != "tokens":
            tokens = torch.unflatten(tokens, 1, self.grid)
        if self.order == "channels_first":
            tokens = tokens.permute(0, 3, 1, 2)
        kept = torch.contiguous_format if self.contiguous else torch.preserve_format
        return tokens.clone(memory_format=kept)


@dataclass(frozen=True)
class Shape:
    """Of a tensor that depends on the image, for one image."""

    sizes: tuple[int, ...]
    dtype: torch.dtype


@dataclass(frozen=True)
class Call:
    """A module's last call in the pass."""

    end: int  # calls end in this order
    output: Any  # with a `Shape` for each tensor that depends on the image
    is_only: bool


@dataclass(frozen=True)
class Cut:
    layer: str
    layout: Layout


@dataclass(frozen=True)
class Anatomy:
    cuts: tuple[Cut, ...]  # block b ends at `cuts[b - 1]`
    calls: dict[str, Call]
    size: tuple[int, int]
    last_norm: Cut | None = None  # of a plain ViT: the first norm of its last block

    @property
    def depth(self) -> int:
        """The number of blocks. The last block of a plain ViT ends at no cut."""
        return len(self.cuts) + bool(self.last_norm)

    @property
    def late(self) -> Cut:
        """The feature map that Grad-CAM reads."""
        return self.last_norm or self.cuts[-1]

    def default_block(self) -> int:
        """The end of the last stage that is fine enough for parts: stage 3 of a ResNet.

        Where that is also the last stage, three quarters of the way, as in a ViT.
        """
        grids = [cut.layout.grid for cut in self.cuts]
        least = max(self.size[0] / _COARSEST_STRIDE, _LEAST_SIDE)
        grid = min([grid for grid in grids if grid[0] >= least] or [max(grids)])
        blocks = [block for block, own in enumerate(grids, 1) if own == grid]
        if blocks[-1] < len(grids):
            return blocks[-1]
        return max(blocks[0], min((3 * self.depth + 2) // 4, self.depth - 1))


def find_cuts(
    network: nn.Module,
    size: tuple[int, int],
    example: Tensor | None = None,
    *,
    as_vit: bool = False,
) -> Anatomy:
    """Run a frozen network once, with hooks that last for that pass, and return its cuts.

    Args:
        network: From normalized images to logits.
        size: The input's height and width.
        example: The input to run it on, [1, 3, height, width]. The default is seeded noise.
        as_vit: Count only pre-norm transformer blocks, as `SplitViT` does, if there are any.
    """
    calls: dict[str, Call] = {}
    maps: dict[str, tuple[Node, Layout]] = {}
    norms: dict[str, Node | None] = {}  # the input of each
    clock, channels_last = count(), getattr(network, "output_fmt", None) == "NHWC"

    def shape_of(tensor: Tensor) -> Shape | Tensor:
        return Shape(tensor.shape, tensor.dtype) if tensor.requires_grad else tensor

    def note(name: str, module: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        first = output[0] if type(output) in (tuple, list) and output else output
        if name in calls:
            maps.pop(name, None)
        elif (node := getattr(first, "grad_fn", None)) and (
            layout := layout_of(first.shape, size, channels_last)
        ):
            maps[name] = node, replace(layout, contiguous=first.is_contiguous())
            if isinstance(module, nn.LayerNorm | nn.RMSNorm) and inputs:
                norms[name] = inputs[0].grad_fn
        calls[name] = Call(next(clock), tree_map_only(Tensor, shape_of, output), name not in calls)

    if example is None:
        noise = torch.randn(1, 3, *size, generator=torch.Generator().manual_seed(0))
        example = noise.to(next(network.parameters())).contiguous(memory_format=torch.channels_last)
    image = example.detach().requires_grad_()
    with exclusive_pass(), ExitStack() as hooks, torch.enable_grad():
        for name, module in network.named_modules():
            if not isinstance(module, torch.jit.ScriptModule):  # which takes no hooks
                hook = local_hook(partial(note, name))
                hooks.enter_context(module.register_forward_hook(hook, prepend=True))
        logits = network(image)
    if not isinstance(logits, Tensor) or logits.grad_fn is None:
        raise CannotCut("passes no gradient from its output to the image")
    narrow = _bottlenecks(logits.grad_fn, image)
    branching = {n: maps[n][1] for n in norms if n in maps and maps[n][0] not in narrow}
    maps = {name: found for name, found in maps.items() if name and found[0] in narrow}
    # A pre-norm block starts with a norm that reads the output of the block before it.
    ends = {node: Cut(name, layout) for name, (node, layout) in maps.items()}
    starts = [(ends[at], name) for name, at in norms.items() if name in branching and at in ends]
    if as_vit and len(starts) > 1 and len({cut.layout.grid for cut, _ in starts}) == 1:
        last_norm = Cut(starts[-1][1], branching[starts[-1][1]])
        return Anatomy(tuple(cut for cut, _ in starts[1:]), calls, size, last_norm)
    # The head's layers do not count, so that a new head leaves the blocks' numbers as they are.
    last = max((calls[name].end for name in maps), default=0)
    body = {
        module: calls[name].end
        for name, module in network.named_modules()
        if name in calls and calls[name].end <= last and _has_matrix(module)
    }
    named = _block_ends(network, set(maps), set(body))
    by_node = {maps[name][0]: name for name in sorted(named, key=lambda n: -calls[n].end)}
    found = [Cut(name, maps[name][1]) for name in by_node.values()]
    cuts = _one_for_each_block(found, calls, list(body.values()))
    while cuts and not _has_patch_gradient(logits, *maps[cuts[-1].layer]):
        cuts.pop()
    if not cuts:
        raise CannotCut("has no module whose output is a feature map that all else depends on")
    return Anatomy(tuple(cuts), calls, size)


def layout_of(shape: Sequence[int], size: tuple[int, int], channels_last: bool) -> Layout | None:
    """Of one image's output. A feature map has about the image's proportions."""

    def is_grid(rows: int, columns: int) -> bool:
        return rows * columns > 1 and abs(rows * size[1] - columns * size[0]) <= max(size) * 1.5

    if len(shape) == 4 and shape[0] == 1:
        _, first, second, third = shape
        ways = [
            Layout("channels_first", (second, third), first),
            Layout("channels_last", (first, second), third),
        ]
        fitting = [way for way in ways[:: -1 if channels_last else 1] if is_grid(*way.grid)]
        return min(fitting, key=lambda way: _skew(way.grid, size), default=None)
    if len(shape) == 3 and shape[0] == 1:
        _, tokens, channels = shape
        strides = sorted(range(1, 65), key=lambda stride: (size[0] % stride, size[1] % stride))
        for stride in strides:
            for rounded in (int, ceil):
                rows, columns = (rounded(side / stride) for side in size)
                if rows * columns > 1 and 0 <= tokens - rows * columns <= min(_MOST_PREFIX, rows):
                    return Layout("tokens", (rows, columns), channels, tokens - rows * columns)
    return None


def _skew(grid: tuple[int, int], size: tuple[int, int]) -> int:
    return abs(grid[0] * size[1] - grid[1] * size[0])


def _bottlenecks(last: Node, image: Tensor) -> set[Node]:
    """Return the nodes of an autograd graph that every path from `last` to the image passes."""
    after: dict[Node, list[Node]] = {last: []}
    unseen = [last]
    while unseen:
        node = unseen.pop()
        for earlier in filter(None, (each for each, _ in node.next_functions)):
            unseen += [earlier] * (earlier not in after)
            after.setdefault(earlier, []).append(node)
    unseen = [node for node in after if getattr(node, "variable", None) is image]
    from_image = set(unseen)
    while unseen:
        unseen += (later := set(after[unseen.pop()]) - from_image)
        from_image |= later

    def before(node: Node) -> list[Node]:
        return [earlier for earlier, _ in node.next_functions if earlier in from_image]

    waiting = Counter(earlier for node in from_image for earlier in before(node))
    found, ready, reached = set(), [last], {last}
    while ready:
        reached.remove(node := ready.pop())
        if not reached:
            found.add(node)
        for earlier in before(node):
            reached.add(earlier)
            waiting[earlier] -= 1
            ready += [earlier] * (not waiting[earlier])
    return found


def _has_matrix(module: nn.Module) -> bool:
    return any(own.ndim > 1 for own in module.parameters(recurse=False))


def _block_ends(
    module: nn.Module, cuts: set[str], weighted: set[nn.Module], name: str = ""
) -> Iterator[str]:
    """Of the modules named in `cuts`, those that are not inside a small one."""
    if name in cuts:
        yield name
        if len(weighted.intersection(module.modules())) <= _OPENED_FROM * len(weighted):
            return
    for child, inner in module.named_children():
        yield from _block_ends(inner, cuts, weighted, f"{name}.{child}".lstrip("."))


def _one_for_each_block(cuts: list[Cut], calls: dict[str, Call], weighted: list[int]) -> list[Cut]:
    """In the order of the pass. A norm or an activation belongs to the block before it.

    `weighted` says when each layer with a matrix ends.
    """
    kept = {}
    for cut in sorted(cuts, key=lambda cut: calls[cut.layer].end):
        kept[sum(end <= calls[cut.layer].end for end in weighted), cut.layout.grid] = cut
    return list(kept.values())


def _has_patch_gradient(logits: Tensor, node: Node, layout: Layout) -> bool:
    """A head that reads the class token gives the last block's patches none."""
    if not layout.prefix:
        return True
    edge = torch.autograd.graph.GradientEdge(node, 0)
    (gradient,) = torch.autograd.grad(logits[0, 0], edge, retain_graph=True)
    return bool(gradient[:, layout.prefix :].any())
