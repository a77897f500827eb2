"""ResNets, wide ones and ResNeXts. timm and torchvision name their tensors alike."""

import re
from collections.abc import Mapping
from typing import Any

from tokencx_core.errors import option
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import Layout, activation_of, require_agreement
from tokencx_worker.models.importers.parts import Parts, Tensors
from tokencx_worker.models.preprocessing import imagenet

# As `nn.Sequential(*resnet.children())` numbers them.
_NUMBERED = {r"^0\.": "conv1.", r"^1\.": "bn1."} | {
    rf"^{at + 3}\.(?=\d+\.[a-z]+\d?\.)": f"layer{at}." for at in range(1, 5)
}
_TRANSFORMERS = {
    r"^embedder\.embedder\.convolution": "conv1",
    r"^embedder\.embedder\.normalization": "bn1",
    **{rf"^encoder\.stages\.{at}\.layers": f"layer{at + 1}" for at in range(4)},
    **{rf"\.layer\.{at}\.convolution": f".conv{at + 1}" for at in range(3)},
    **{rf"\.layer\.{at}\.normalization": f".bn{at + 1}" for at in range(3)},
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def is_plain(weights: Tensors) -> bool:
    """False for timm's many relatives, with deep stems, attention or other norms."""
    other = re.compile(r"conv1\.\d|layer\d\.\d+\.(?!(conv\d|bn\d|downsample\.[01])\.\w+$)")
    has_statistics = any(name.endswith("running_var") for name in weights)
    return has_statistics and not any(map(other.match, weights))


def from_timm(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if "conv1.weight" not in parts.inside:
        parts.rename(_NUMBERED)
    layout = _from_shapes(parts)
    layout.notes.append(
        "No file names the architecture, so torchvision's ResNet, with ReLU and mean pooling, is "
        f"assumed: see {option('architecture')} and {option('pooling')}."
    )
    return layout


def from_transformers(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.rename(_TRANSFORMERS)
    layout = _from_shapes(parts)
    kind = "bottleneck" if layout.architecture == "resnet50" else "basic"
    require_agreement(config, depths=layout.arguments["layers"], layer_type=kind)
    layout.arguments |= {
        "act_layer": activation_of(config, "relu"),
        "relu_inside": True,
        "first_stride": 2 if config.get("downsample_in_first_stage") else 1,
        "strides_early": bool(config.get("downsample_in_bottleneck")),
    }
    layout.preprocessing = imagenet((224, 224), "bicubic")
    return layout


def _from_shapes(parts: Parts) -> Layout:
    weights = parts.inside
    depths = [depth for at in range(1, 5) if (depth := weights.count(f"layer{at}.#"))]
    convolutions = range(1, 4 if "layer1.0.conv3.weight" in weights else 3)
    widths = [
        [len(weights[f"layer{stage + 1}.0.conv{at}.weight"]) for at in convolutions]
        for stage in range(len(depths))
    ]
    arguments = {
        "variant": "resnet",
        "stem": len(weights["conv1.weight"]),
        "layers": depths,
        "widths": widths,
        "groups": widths[0][0] // weights["layer1.0.conv2.weight"].shape[1],
    }
    architecture = "resnet50" if len(convolutions) == 3 else "resnet18"
    return Layout(architecture, arguments, parts, imagenet((224, 224), "bilinear"))
