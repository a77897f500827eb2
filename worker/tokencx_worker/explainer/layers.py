"""Any timm network, read at several layers. Each gives a map: [images, rows, columns, channels].

A layer's activation h is its map's mean. Its gradient is the sum of the map's gradients, so that
<gradient, v> is the logit's slope when every cell moves along v.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks.cuts import layout_of
from tokencx_worker.engine.networks.hooks import local_hook

MOST_LAYERS = 9
LOGITS = ".logits"  # no module's name starts with a dot


class _Enough(Exception):
    """Ends a forward pass at the last layer that is wanted."""


class Layers:
    """Hooks last for one pass, during which no other thread may use the network."""

    def __init__(self, backbone: Backbone, spec: ModelSpec) -> None:
        self._backbone, self._spec = backbone, spec
        self._network: Any = backbone.network

    def choose(self) -> list[str]:
        """Return the module names of up to nine blocks, evenly spaced."""
        if vit := self._backbone.vit:
            # The last block's patches get no gradient from a head that reads the class token.
            names = [f"blocks.{at}" for at in range(max(vit.depth // 4 - 1, 0), vit.depth - 1)]
        else:
            names = self._late_blocks()
        if not names:
            raise InvalidOption(f"{self._spec.name} has no layer with a feature map to test.")
        places = torch.linspace(0, len(names) - 1, min(len(names), MOST_LAYERS)).round()
        return [names[int(at)] for at in places]

    @torch.no_grad()
    def maps(self, pixels: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Return each named layer's map. The layers after the last of them are not run."""
        found: dict[str, Tensor] = {}

        def keep(name: str, output: Tensor) -> None:
            found[name] = self._cells(output).clone()  # the next layer may work in place
            if len(found) == len(set(names)):
                raise _Enough

        with suppress(_Enough):
            self._run(pixels, names, keep)
        return found

    @torch.no_grad()
    def activations(self, pixels: Tensor, names: Sequence[str]) -> dict[str, Tensor]:
        """Return each layer's mean activation, [images, channels], and the logits as `LOGITS`."""
        found: dict[str, Tensor] = {}

        def keep(name: str, output: Tensor) -> None:
            found[name] = self._cells(output).mean(dim=(1, 2))

        logits = self._run(pixels, names, keep)
        return found | {LOGITS: logits}

    @torch.enable_grad()
    def gradients(self, pixels: Tensor, names: Sequence[str], target: int) -> dict[str, Tensor]:
        """Return the target logit's gradient at each layer, [images, channels], and the logits."""
        shifts: dict[str, Tensor] = {}

        def shift(name: str, output: Tensor) -> Tensor:
            output = output.clone()
            images, _, _, channels = self._cells(output).shape
            shifts[name] = output.new_zeros(images, channels, requires_grad=True)
            self._cells(output).add_(shifts[name][:, None, None])
            return output

        logits = self._run(pixels, names, shift)
        slopes = torch.autograd.grad(logits[:, target].sum(), list(shifts.values()))
        return dict(zip(shifts, slopes, strict=True)) | {LOGITS: logits.detach()}

    def _run(
        self, pixels: Tensor, names: Sequence[str], hook: Callable[[str, Any], Tensor | None]
    ) -> Tensor:
        def call(name: str, module: nn.Module, inputs: object, output: Any) -> Tensor | None:
            return hook(name, output)

        with ExitStack() as hooks:
            for name in dict.fromkeys(names):
                module = self._network.get_submodule(name)
                hooks.enter_context(module.register_forward_hook(local_hook(partial(call, name))))
            logits: Tensor = self._network(torch.stack([*map(self._backbone.normalise, pixels)]))
        return logits

    def _cells(self, output: Tensor) -> Tensor:
        """Return a view of a layer's output, without the class and register tokens."""
        if output.ndim == 3:
            if self._backbone.stages and (
                layout := layout_of((1, *output.shape[1:]), self._spec.size, channels_last=True)
            ):
                return torch.unflatten(output[:, layout.prefix :], 1, layout.grid)
            prefix = getattr(self._network, "num_prefix_tokens", 0)
            return torch.unflatten(output[:, prefix:], 1, self._spec.grid)
        channels_last = getattr(self._network, "output_fmt", None) == "NHWC"
        if layout := layout_of((1, *output.shape[1:]), self._spec.size, channels_last):
            channels_last = layout.order == "channels_last"
        return output if channels_last else output.permute(0, 2, 3, 1)

    @torch.no_grad()
    def _late_blocks(self) -> list[str]:
        """Return the blocks of the last two resolutions, or the last nine if those are fewer."""
        calls: list[tuple[str, int]] = []

        def note(name: str, output: Any) -> None:
            if isinstance(output, Tensor) and output.ndim in (3, 4):
                with suppress(RuntimeError):  # tokens that do not make the model's grid
                    calls.append((name, self._cells(output).shape[1]))

        stages = {stage: _blocks_of(self._network, stage) for stage in _stages(self._network)}
        if not stages and (split := self._backbone.stages):  # it is not one of timm's
            stages = {cut.layer: [] for cut in split.anatomy.cuts}
        candidates = [name for stage, blocks in stages.items() for name in (stage, *blocks)]
        self._run(torch.zeros(1, *self._spec.size, 3, dtype=torch.uint8), candidates, note)
        called = [name for name, _ in calls]
        rows = {name: count for name, count in calls if called.count(name) == 1}
        wanted = {
            name
            for stage, blocks in stages.items()
            for name in [block for block in blocks if block in rows] or [stage]
        }
        names = [name for name in rows if name in wanted]
        coarsest = sorted({rows[name] for name in names})[:2]
        late = [name for name in names if rows[name] in coarsest]
        return max(late, names[-MOST_LAYERS:], key=len)


def _stages(network: Any) -> list[str]:
    """Return the modules that timm lists as feature maps, without the stem if there are others."""
    modules = dict(network.named_modules())
    listed = getattr(network, "feature_info", [])
    stages = [info for info in getattr(listed, "info", listed) if info["module"] in modules]
    later = [info for info in stages if info["reduction"] > 2]
    return [info["module"] for info in (later if len(later) > 1 else stages)]


def _blocks_of(network: nn.Module, stage: str) -> list[str]:
    module = network.get_submodule(stage)
    if isinstance(inner := getattr(module, "blocks", None), nn.Sequential | nn.ModuleList):
        return [f"{stage}.blocks.{name}" for name, _ in inner.named_children()]
    if isinstance(module, nn.Sequential) and all(any(True for _ in b.children()) for b in module):
        return [f"{stage}.{name}" for name, _ in module.named_children()]
    return []
