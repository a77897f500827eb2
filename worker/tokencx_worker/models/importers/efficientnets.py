"""EfficientNet under torchvision's and transformers' names."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tokencx_core.errors import UnsupportedModel
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import Layout, activation_of, require_agreement
from tokencx_worker.models.importers.parts import Parts, Tensors
from tokencx_worker.models.preprocessing import imagenet, pair

_STRIDES = 1, 2, 2, 2, 1, 2, 1
_TRANSFORMERS = {
    r"^embeddings\.convolution": "conv_stem",
    r"^embeddings\.batchnorm": "bn1",
    r"^encoder\.top_conv": "conv_head",
    r"^encoder\.top_bn": "bn2",
}
# A block's layers: in transformers, and in timm with an expansion and without one.
_LAYERS = (
    ("expansion.expand_conv", "conv_pw", ""),
    ("expansion.expand_bn", "bn1", ""),
    ("depthwise_conv.depthwise_conv", "conv_dw", "conv_dw"),
    ("depthwise_conv.depthwise_norm", "bn2", "bn1"),
    ("squeeze_excite.reduce", "se.conv_reduce", "se.conv_reduce"),
    ("squeeze_excite.expand", "se.conv_expand", "se.conv_expand"),
    ("projection.project_conv", "conv_pwl", "conv_pw"),
    ("projection.project_bn", "bn3", "bn2"),
)
# The input size of torchvision's B0 to B7, by their last channels and their number of blocks.
_SIZES = {(1280, 23): 240, (1408, 23): 288, (1536, 26): 300, (1792, 32): 380, (2048, 39): 456}
_SIZES |= {(2304, 45): 528, (2560, 55): 600}


def from_torchvision(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    weights, last = parts.inside, len(_STRIDES) + 1
    if weights.count("features.#") != last + 1:
        raise UnsupportedModel(
            "This EfficientNet lacks the usual seven stages, and no file gives its strides; "
            "use one of torchvision's B0 to B7."
        )
    rules = {r"^features\.0\.0\.": "conv_stem.", r"^features\.0\.1\.": "bn1."}
    rules |= {rf"^features\.{last}\.0\.": "conv_head.", rf"^features\.{last}\.1\.": "bn2."}
    for stage in range(last - 1):
        for at in range(weights.count(f"features.{stage + 1}.#")):
            block = f"features.{stage + 1}.{at}.block"
            steps = [("0", "1"), ("0", "1"), ("fc1", "fc2"), ("0", "1")]
            steps = steps[-weights.count(f"{block}.#") :]
            names = [f"{block}.{step}.{name}" for step, two in enumerate(steps) for name in two]
            rules |= _block_rules(names, f"blocks.{stage}.{at}")
    parts.rename(rules)
    layout = _from_shapes(parts, _STRIDES, skips_first=True)
    channels, stages = layout.arguments["num_features"], layout.arguments["stages"]
    layout.arguments["bn_eps"] = 1e-3 if channels >= 2048 else 1e-5  # B5 and up
    layout.preprocessing = layout.preprocessing.at(
        pair(_SIZES.get((channels, sum(map(len, stages))), 224))
    )
    return layout


def from_transformers(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    weights, strides = parts.inside, config.get("strides", _STRIDES)
    rules, places = dict(_TRANSFORMERS), []
    if "num_block_repeats" not in config:
        raise UnsupportedModel(
            "An EfficientNet's weights do not show its stages and padding; "
            "put its config.json beside them."
        )
    scale, count = config.get("depth_coefficient", 3.1), len(config.get("in_channels", strides))
    for stage, repeats in enumerate(config["num_block_repeats"][:count]):
        places += [f"blocks.{stage}.{at}" for at in range(math.ceil(scale * repeats))]
    require_agreement({"depth": len(places)}, depth=weights.count("encoder.blocks.#"))
    for at, place in enumerate(places):
        names = [f"encoder.blocks.{at}.{layer[0]}" for layer in _LAYERS]
        rules |= _block_rules(names if f"{names[0]}.weight" in weights else names[2:], place)
    parts.rename(rules)
    layout = _from_shapes(parts, strides, skips_first=False)
    even = {places[at] for at in config.get("depthwise_padding", ()) if at < len(places)}
    halving = [f"blocks.{stage}.0" for stage in range(count) if strides[stage] == 2]
    layout.arguments |= {
        "act_layer": activation_of(config, "swish"),
        "bn_eps": config.get("batch_norm_eps", 1e-3),
        "global_pool": "max" if config.get("pooling_type") == "max" else "avg",
        "uneven": ["conv_stem", *(f"{block}.conv_dw" for block in halving if block not in even)],
    }
    layout.preprocessing = layout.preprocessing.at(pair(config.get("image_size", 600)))
    return layout


def _block_rules(names: Sequence[str], block: str) -> dict[str, str]:
    """`names` are the block's layers in the order of `_LAYERS`, without any that it lacks."""
    timms = [layer[1 if len(names) == len(_LAYERS) else 2] for layer in _LAYERS][-len(names) :]
    return {rf"^{old}\.": f"{block}.{new}." for old, new in zip(names, timms, strict=True)}


def _from_shapes(parts: Parts, strides: Sequence[int], *, skips_first: bool) -> Layout:
    """`skips_first`: whether a stage's first block adds its input too, where the shapes allow."""
    weights = parts.inside
    stages = [
        [
            _notation(weights, f"blocks.{stage}.{at}", 1 if at else strides[stage])
            + ("" if at or skips_first else "_noskip")
            for at in range(weights.count(f"blocks.{stage}.#"))
        ]
        for stage in range(weights.count("blocks.#"))
    ]
    arguments = {
        "variant": "efficientnet",
        "stem_size": len(weights["conv_stem.weight"]),
        "num_features": len(weights["conv_head.weight"]),
        "stages": stages,
    }
    return Layout("efficientnet_b0", arguments, parts, imagenet((224, 224), "bicubic"))


def _notation(weights: Tensors, block: str, stride: int) -> str:
    expands = f"{block}.conv_pwl.weight" in weights
    inner, *_, kernel = weights[f"{block}.conv_dw.weight"].shape
    entering = weights[f"{block}.conv_pw.weight"].shape[1]
    leaving = len(weights[f"{block}.conv_pwl.weight" if expands else f"{block}.conv_pw.weight"])
    squeeze = len(weights[f"{block}.se.conv_reduce.weight"]) / entering
    kind = "ir" if expands else "ds"
    return f"{kind}_r1_k{kernel}_s{stride}_e{inner / entering:g}_c{leaving}_se{squeeze:.5g}"
