"""Which parts of a timm ViT are the plain ones that the engine has written out itself."""

from typing import Any

import torch
from timm.layers.attention import Attention
from timm.layers.layer_scale import LayerScale
from timm.layers.mlp import Mlp
from timm.layers.patch_embed import PatchEmbed
from timm.models.vision_transformer import Block, VisionTransformer
from torch import nn


def can_split(network: Any) -> bool:
    """Whether `SplitViT` can run it: one linear patch embedding, then pre-norm blocks."""
    return (
        isinstance(network, VisionTransformer)
        and type(network.patch_embed) is PatchEmbed
        and _absent(network.patch_embed, "norm")
        and all(type(layer) is Block for layer in network.blocks)
    )


def is_plain_block(layer: Any) -> bool:
    """LayerNorm, attention, LayerNorm and a GELU MLP, with biases and nothing else."""
    attention, mlp = layer.attn, layer.mlp
    return (
        type(attention) is Attention
        and type(mlp) is Mlp
        and _absent(layer, "ls1", "ls2")
        and _absent(attention, "q_norm", "k_norm", "norm", "gate")
        and _absent(mlp, "norm")
        and type(mlp.act) is nn.GELU
        and mlp.act.approximate == "none"
        and attention.qkv.out_features == 3 * attention.qkv.in_features
        and all(part.bias is not None for part in (attention.qkv, attention.proj, mlp.fc1, mlp.fc2))
        and all(map(_is_layer_norm, (layer.norm1, layer.norm2)))
    )


def reads_prefix(network: Any) -> bool:
    """Whether the head reads the normalised class token, and no patch."""
    return (
        network.global_pool == "token"
        and _absent(network, "attn_pool", "fc_norm")
        and _is_layer_norm(network.norm)
    )


def is_plain(network: Any) -> bool:
    return (
        _absent(network, "norm_pre")
        and all(map(is_plain_block, network.blocks))
        and reads_prefix(network)
    )


@torch.no_grad()
def simplified(network: nn.Module) -> nn.Module:
    """The same function with plainer parts, in place.

    A layer scale moves into the layer before it, and a missing bias becomes a zero one.
    """
    for module in network.modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and module.bias is None:
            module.bias = _frozen(module.weight.new_zeros(len(module.weight)))
    for layer in [module for module in network.modules() if type(module) is Block]:
        for name, before in (("ls1", layer.attn.proj), ("ls2", layer.mlp.fc2)):
            if type(scale := getattr(layer, name)) is LayerScale and isinstance(before, nn.Linear):
                before.weight = _frozen(before.weight * scale.gamma[:, None])
                before.bias = _frozen(before.bias * scale.gamma)
                setattr(layer, name, nn.Identity())
    return network


def _frozen(values: torch.Tensor) -> nn.Parameter:
    return nn.Parameter(values, requires_grad=False)


def _absent(module: nn.Module, *names: str) -> bool:
    return all(isinstance(getattr(module, name, None), nn.Identity | None) for name in names)


def _is_layer_norm(module: nn.Module) -> bool:
    return isinstance(module, nn.LayerNorm) and module.bias is not None
