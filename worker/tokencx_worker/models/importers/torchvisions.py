"""torchvision's networks that timm has no twin of. They are built by torchvision, and recorded."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.errors import option
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.named import as_torchvision_crops, has_all
from tokencx_worker.models.importers.parts import Parts, Tensors, lacking, prefixes_of, split
from tokencx_worker.models.importers.recordings import Outputs
from tokencx_worker.models.preprocessing import triple

_REGNET = "trunk_output.block1.block1-0.f.a.0.weight"
# A tensor that each family has, and the pattern of its members' names.
_FAMILIES = {
    _REGNET: "regnet_x_400mf",
    "features.1.0.attn.logit_scale": "swin_v2_*",
    "features.3.squeeze.weight": "squeezenet*",
    "features.10.weight": "alexnet",
    "inception3a.branch1.conv.weight": "googlenet",
    "stage2.0.branch1.0.weight": "shufflenet_*",
    "layers.8.0.layers.0.weight": "mnasnet*",
    "blocks.0.layers.0.layers.MBconv.layers.pre_norm.weight": "maxvit_*",
}


def from_torchvision(weights: Mapping[str, Tensor]) -> Layout | None:
    """None unless the tensors are those of one of `_FAMILIES`."""
    for anchor, pattern in _FAMILIES.items():
        if prefixes := prefixes_of(weights, re.escape(anchor)):
            from torchvision.models import list_models

            parts = split(weights, prefixes)
            for name in list_models(include=pattern):
                if network := _filled(name, parts):
                    return _layout(name, network, parts)
    return None


def _filled(name: str, parts: Parts) -> nn.Module | None:
    """Without its last linear layer. The tensors that it takes leave `parts`."""
    network, weights = _empty(name, parts.inside), parts.inside
    last = [*network.state_dict()][-1].rpartition(".")[0]
    if isinstance(network.get_submodule(last), nn.Linear):
        network.set_submodule(last, nn.Identity())
    if not has_all(weights, "", wanted := network.state_dict()):
        return None
    first = next(each for each in network.modules() if isinstance(each, nn.Conv2d))
    # In the same dict, whose metadata gives each module's version.
    wanted.update({key: weights.pop(key, torch.tensor(0)).cpu() for key in wanted})
    first.weight = nn.Parameter(next(t for t in wanted.values() if t.ndim == 4).float())  # if grey
    network.load_state_dict(wanted, assign=True)
    return network.float().eval().requires_grad_(False)


def _empty(name: str, weights: Tensors) -> nn.Module:
    from torchvision import models

    arguments: dict[str, Any] = {}
    if name == "googlenet":
        arguments = {"aux_logits": False, "init_weights": False}
    elif name.startswith("squeezenet"):  # whose head is a convolution, before a ReLU and the mean
        arguments = {"num_classes": len(weights["classifier.1.weight"])}
    with torch.device("meta"):
        network: nn.Module = (
            _regnet(weights) if _REGNET in weights else models.get_model(name, **arguments)
        )
    return network


def _regnet(weights: Tensors) -> Any:
    from torchvision.models.regnet import BlockParams, RegNet

    stages = [f"trunk_output.block{at}.block{at}-" for at in range(1, 5)]
    kernels = [weights[f"{stage}0.f.b.0.weight"] for stage in stages]
    blocks = BlockParams(
        depths=[weights.count(f"{stage}#") for stage in stages],
        widths=[len(kernel) for kernel in kernels],
        group_widths=[kernel.shape[1] for kernel in kernels],
        bottleneck_multipliers=[1.0] * len(stages),
        strides=[2] * len(stages),
        se_ratio=0.25 if f"{stages[0]}0.f.se.fc1.weight" in weights else None,
    )
    network = RegNet(blocks, stem_width=len(weights["stem.0.weight"]))
    if missing := [key for key in [*network.state_dict()][:-2] if _is_absent(key, weights)]:
        raise lacking(missing)
    return network


def _is_absent(name: str, weights: Tensors) -> bool:
    return name not in weights and not name.endswith("num_batches_tracked")


def _layout(name: str, network: nn.Module, parts: Parts) -> Layout:
    kind, usual = type(network).__name__, as_torchvision_crops(name)
    notes = [f"The tensors are those of torchvision's {kind}, which is assumed."]
    if name == "googlenet":
        usual = replace(usual, mean=triple(0.5), std=triple(0.5))
        notes.append(
            "It is assumed to have transform_input=True, as with torchvision's weights, which "
            f"makes ImageNet's mean and std into 0.5. If it has not, give {option('mean')} and "
            f"{option('std')}."
        )
    has_head = name.startswith("squeezenet")
    return Layout(
        kind, {}, parts, usual, notes=notes, module=Outputs(network), lacks_head=not has_head
    )
