"""ConvNeXt and ConvNeXt V2, under timm's, torchvision's, transformers' and their authors' names."""

from collections.abc import Mapping
from typing import Any

from tokencx_core.errors import option
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import Layout, activation_of, require_agreement
from tokencx_worker.models.importers.parts import Parts
from tokencx_worker.models.preprocessing import imagenet, pair

_BLOCK = {r"\.dwconv": ".conv_dw", r"\.pwconv": ".mlp.fc", r"(?<=\d)\.grn": ".mlp.grn"}
_AUTHORS = {
    r"^downsample_layers\.0\.": "stem.",
    r"^stages\.(\d)\.(\d+)\.": r"stages.\1.blocks.\2.",
    r"^downsample_layers\.(\d)\.": r"stages.\1.downsample.",
    r"^norm\.": "head.norm.",
    **_BLOCK,
    r"grn\.gamma": "grn.weight",
    r"grn\.beta": "grn.bias",
}
_TRANSFORMERS = {
    r"^embeddings\.patch_embeddings": "stem.0",
    r"^embeddings\.layernorm": "stem.1",
    r"^encoder\.stages\.(\d)\.layers": r"stages.\1.blocks",
    r"^encoder\.stages\.(\d)\.downsampling_layer": r"stages.\1.downsample",
    r"^layernorm": "head.norm",
    r"(?<=\d)\.layernorm": ".norm",
    r"layer_scale_parameter": "gamma",
    **_BLOCK,
}
_TORCHVISION = {
    r"^features\.0\.": "stem.",
    **{rf"^features\.{2 * at + 1}\.": f"stages.{at}.blocks." for at in range(4)},
    **{rf"^features\.{2 * at}\.": f"stages.{at}.downsample." for at in range(1, 4)},
    r"\.block\.0": ".conv_dw",
    r"\.block\.2": ".norm",
    r"\.block\.3": ".mlp.fc1",
    r"\.block\.5": ".mlp.fc2",
    r"layer_scale$": "gamma",
    r"^classifier\.0\.": "head.norm.",
}


def from_timm(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if "stem.0.weight" not in parts.inside:
        parts.rename(_AUTHORS)
    layout = _from_shapes(parts, "bicubic")
    layout.notes.append(
        "No file names the architecture, so the usual ConvNeXt, with GELU and mean pooling, is "
        f"assumed: see {option('architecture')} and {option('pooling')}."
    )
    return layout


def from_torchvision(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.rename(_TORCHVISION)
    return _from_shapes(parts, "bilinear")


def from_transformers(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.rename(_TRANSFORMERS)
    layout = _from_shapes(parts, "bicubic")
    depths = layout.arguments["depths"]
    require_agreement(config, num_stages=len(depths))
    require_agreement({"depths": config.get("depths", depths)[: len(depths)]}, depths=depths)
    is_scaled = "stages.0.blocks.0.gamma" in parts.inside
    if is_scaled != (config.get("layer_scale_init_value", is_scaled) > 0):
        require_agreement(config, layer_scale_init_value="above 0" if is_scaled else 0)
    layout.arguments |= {
        "act_layer": activation_of(config, "gelu"),
        "epsilons": {"head.norm": config.get("layer_norm_eps", 1e-12)},
    }
    layout.preprocessing = layout.preprocessing.at(pair(config.get("image_size", 224)))
    return layout


def _from_shapes(parts: Parts, resample: str) -> Layout:
    weights = parts.inside
    stages = [f"stages.{at}.blocks" for at in range(weights.count("stages.#"))]
    first = f"{stages[0]}.0"
    arguments = {
        "variant": "convnext",
        "depths": [weights.count(f"{stage}.#") for stage in stages],
        "dims": [len(weights[f"{stage}.0.conv_dw.weight"]) for stage in stages],
        "patch_size": weights["stem.0.weight"].shape[-1],
        "use_grn": f"{first}.mlp.grn.weight" in weights,
    }
    architecture = "convnext_tiny" if f"{first}.gamma" in weights else "convnextv2_tiny"
    return Layout(architecture, arguments, parts, imagenet((224, 224), resample))
