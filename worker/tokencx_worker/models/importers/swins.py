"""Swin under timm's, torchvision's, transformers' and its authors' names."""

import math
from collections.abc import Mapping
from typing import Any

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.engine.networks import TRANSFORMERS_VIT
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import (
    Layout,
    activation_of,
    mlp_ratio,
    require_agreement,
)
from tokencx_worker.models.importers.parts import Parts
from tokencx_worker.models.importers.vits import PATCHES, patch_of
from tokencx_worker.models.preprocessing import imagenet, pair

TABLE = "attn.relative_position_bias_table"

# timm halves the grid at the start of a stage, and the others at the end of the one before.
_LATE_HALVING = {
    rf"^layers\.{at}\.downsample": f"layers.{at + 1}.downsample" for at in (3, 2, 1, 0)
}
TRANSFORMERS = {
    r"^embeddings\.norm": "patch_embed.norm",
    r"^encoder\.layers\.": "stage.",
    r"attention\.(self|relative_position_bias)\.": "attention.",
    r"attention\.relative_position": "attn.relative_position",
    **TRANSFORMERS_VIT,
    r"^stage\.": "layers.",
}
_TORCHVISION = {
    r"^features\.0\.0\.": "patch_embed.proj.",
    r"^features\.0\.2\.": "patch_embed.norm.",
    **{rf"^features\.{2 * at + 1}\.": f"layers.{at}.blocks." for at in range(4)},
    **{rf"^features\.{2 * at}\.": f"layers.{at}.downsample." for at in range(1, 4)},
    r"(?<=\d)\.mlp\.0": ".mlp.fc1",
    r"(?<=\d)\.mlp\.3": ".mlp.fc2",
}


def from_timm(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if "layers.0.downsample.reduction.weight" in parts.inside:
        parts.rename(_LATE_HALVING)
    layout = _from_shapes(parts)
    layout.notes.append(
        "No file names the architecture, so timm's Swin, with mean pooling, is assumed: see "
        f"{option('architecture')} and {option('pooling')}."
    )
    return layout


def from_torchvision(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.rename(_TORCHVISION)
    layout = _from_shapes(parts)
    layout.arguments |= {"variant": "swin", "shifts_each_way": True}
    return layout


def from_transformers(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if config.get("use_absolute_embeddings") or activation_of(config, "gelu") != "gelu":
        raise UnsupportedModel(
            "This Swin has use_absolute_embeddings, or a hidden_act other than gelu, which timm's "
            "lacks; use one without."
        )
    parts.rename(TRANSFORMERS | _LATE_HALVING)
    layout = _from_shapes(parts)
    require_agreement(config, **{name: layout.arguments[name] for name in ("depths", "qkv_bias")})
    epsilons = dict.fromkeys(("*.norm[12]", "norm"), config.get("layer_norm_eps", 1e-5))
    layout.arguments |= {"variant": "swin", "shifts_each_way": False, "epsilons": epsilons}
    layout.preprocessing = layout.preprocessing.at(pair(config.get("image_size", 224)))
    return layout


def _from_shapes(parts: Parts) -> Layout:
    weights = parts.inside
    firsts = [f"layers.{at}.blocks.0" for at in range(weights.count("layers.#"))]
    tables = [weights[f"{block}.{TABLE}"].shape for block in firsts]
    windows = [(math.isqrt(offsets) + 1) // 2 for offsets, _ in tables]
    patch = patch_of(weights)
    arguments = {
        "patch_size": patch,
        "embed_dim": len(weights[PATCHES]),
        "depths": [weights.count(f"layers.{at}.blocks.#") for at in range(len(firsts))],
        "num_heads": [heads for _, heads in tables],
        "window_size": [[side, side] for side in windows],
        "mlp_ratio": [mlp_ratio(*weights[f"{block}.mlp.fc1.weight"].shape) for block in firsts],
        "qkv_bias": f"{firsts[0]}.attn.qkv.bias" in weights,
    }
    size = pair(patch * 2 ** (len(firsts) - 1) * windows[-1])  # the last stage is one window
    return Layout(
        "swin_tiny_patch4_window7_224", arguments, parts, imagenet(size, "bicubic"), patch=patch
    )
