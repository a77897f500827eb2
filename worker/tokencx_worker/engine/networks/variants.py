"""timm networks that are changed to compute exactly what another library's network does.

Each takes JSON values, so that `model.json` can describe it.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import timm
import torch
from timm.layers.create_act import get_act_layer
from timm.models._builder import build_model_with_cfg
from timm.models._efficientnet_builder import decode_arch_def
from timm.models.efficientnet import EfficientNet
from timm.models.swin_transformer import SwinTransformerBlock
from torch import Tensor, nn
from torch.nn.functional import pad

from tokencx_worker.engine.networks.recorded import RecordedNetwork


def resnet(
    architecture: str,
    stem: int,
    widths: Sequence[Sequence[int]],
    groups: int = 1,
    first_stride: int = 1,
    strides_early: bool = False,
    relu_inside: bool = False,
    **arguments: Any,
) -> Any:
    """`widths` holds, for each stage, the channels that leave each convolution of a block.

    A bottleneck that `strides_early` does so in its first convolution, and not in its second.
    With `relu_inside`, only a block's last activation is the network's own.
    """
    network: Any = timm.create_model(architecture, channels=[8] * len(widths), **arguments)
    network.conv1, network.bn1 = nn.Conv2d(3, stem, 7, 2, 3, bias=False), nn.BatchNorm2d(stem)
    entering = network.feature_info[0]["num_chs"] = stem
    for stage, leaving in zip(network.feature_info[1:], widths, strict=True):
        stride = first_stride if stage["module"] == "layer1" else 2
        strided = 1 if strides_early or len(leaving) == 2 else 2
        for block in network.get_submodule(stage["module"]):
            block.downsample = None
            if stride > 1 or entering != leaving[-1]:
                shortcut = nn.Conv2d(entering, leaving[-1], 1, stride, bias=False)
                block.downsample = nn.Sequential(shortcut, nn.BatchNorm2d(leaving[-1]))
            for at, width in enumerate(leaving, 1):
                side = getattr(block, f"conv{at}").kernel_size[0]
                step, parts = stride if at == strided else 1, groups if side > 1 else 1
                layer = nn.Conv2d(entering, width, side, step, side // 2, groups=parts, bias=False)
                setattr(block, f"conv{at}", layer)
                setattr(block, f"bn{at}", nn.BatchNorm2d(entering := width))
                if relu_inside and at < len(leaving):
                    setattr(block, f"act{at}", nn.ReLU())
            stride = 1
        stage |= {"num_chs": entering, "reduction": stage["reduction"] * first_stride}
    for absent in range(len(widths), 4):
        network.add_module(f"layer{absent + 1}", nn.Identity())
    network.num_features = network.head_hidden_size = entering
    network.reset_classifier(network.num_classes, network.global_pool.pool_type)
    return network


def convnext(architecture: str, depths: list[int], dims: list[int], **arguments: Any) -> Any:
    """It may have fewer than timm's four stages."""
    spare = 4 - len(depths)
    network: Any = timm.create_model(
        architecture, depths=depths + [1] * spare, dims=dims + dims[-1:] * spare, **arguments
    )
    network.stages = network.stages[: len(depths)]
    network.feature_info = network.feature_info[: len(depths)]
    return network


class _UnevenConv(nn.Conv2d):
    """Pads one more on the right and below, as TensorFlow does for an input of even size."""

    def forward(self, images: Tensor) -> Tensor:
        return super().forward(pad(images, (0, 1, 0, 1)))


def efficientnet(
    architecture: str,
    stages: list[list[str]],
    act_layer: str = "silu",
    bn_eps: float = 1e-5,
    uneven: Sequence[str] = (),
    **arguments: Any,
) -> Any:
    """`stages` holds the blocks in timm's notation, and `uneven` names convolutions."""
    network: Any = build_model_with_cfg(
        EfficientNet,
        architecture,
        pretrained=False,
        block_args=decode_arch_def(stages),
        round_chs_fn=int,
        act_layer=get_act_layer(act_layer),
        norm_layer=partial(nn.BatchNorm2d, eps=bn_eps),
        **arguments,
    )
    for name in uneven:
        old = network.get_submodule(name)
        sizes = old.in_channels, old.out_channels, old.kernel_size, old.stride
        new = _UnevenConv(*sizes, old.kernel_size[0] // 2 - 1, groups=old.groups, bias=False)
        network.set_submodule(name, new)
    return network


class _PadsFirst(SwinTransformerBlock):
    """Pads to whole windows before it shifts them. timm pads afterwards."""

    def _attn(self, cells: Tensor) -> Tensor:
        (_, rows, columns, _), (tall, wide) = cells.shape, self.window_size
        padded = pad(cells, (0, 0, 0, -columns % wide, 0, -rows % tall))
        mixed: Tensor = super()._attn(padded)  # type: ignore[no-untyped-call]
        return mixed[:, :rows, :columns]


def swin(architecture: str, shifts_each_way: bool, **arguments: Any) -> Any:
    """No block shifts along a side that fits one window; or, unless `shifts_each_way`, at all."""
    network: Any = timm.create_model(architecture, always_partition=True, **arguments)
    for block in (block for stage in network.layers for block in stage.blocks):
        shifts = [side > block.window_size[0] for side in block.input_resolution]
        shifts = shifts if shifts_each_way else [all(shifts)] * 2
        block.shift_size = tuple(a * b for a, b in zip(block.shift_size, shifts, strict=True))
        block.attn_mask, block.__class__ = block.get_attn_mask(), _PadsFirst
    return network


VARIANTS: dict[str, Any] = {
    "resnet": resnet,
    "convnext": convnext,
    "efficientnet": efficientnet,
    "swin": swin,
    "recorded": RecordedNetwork,
}


class UnitLength(nn.Module):
    def forward(self, features: Tensor) -> Tensor:
        return features * torch.rsqrt(features.square().sum(dim=-1, keepdim=True))


def head_of(layers: Sequence[Sequence[Any]]) -> nn.Sequential:
    """Each layer is a kind and its sizes: ["linear", 768, 32], ["relu"], ["layer_norm", 32]."""
    kinds: dict[str, Any] = {
        "linear": nn.Linear,
        "layer_norm": nn.LayerNorm,
        "batch_norm": nn.BatchNorm1d,
        "unit_length": UnitLength,
    }
    made = ((kinds.get(kind) or get_act_layer(kind))(*sizes) for kind, *sizes in layers)
    return nn.Sequential(*made)
