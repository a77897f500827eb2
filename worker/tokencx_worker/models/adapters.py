"""Merges a LoRA adapter, as peft saves it, into the weights that it was trained on."""

import re
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.engine.networks import renamed
from tokencx_worker.models.importers.parts import listed
from tokencx_worker.models.importers.swins import TRANSFORMERS

MERGE = "merge it with peft's merge_and_unload(), save the result and add that"

_LORA = re.compile(r"(.+)\.lora_(A\.weight|B\.weight|B\.bias|magnitude_vector)(\.weight)?")
_BASE_MODEL = re.compile(r"^(vit|deit|dinov2\w*|ijepa|swin|resnet|convnext\w*|efficientnet)\.")
_OTHER_VARIANTS = re.compile(
    r"(?!auto_|megatron).*_config|use_(?!rslora|dora).*|.*_tokens|layer_replication"
    r"|target_parameters|trainable_token_indices"
)


def merged(
    base: Mapping[str, Tensor], adapter: Mapping[str, Tensor], config: Mapping[str, Any]
) -> dict[str, Tensor]:
    """`config` is that of adapter_config.json. A module that was saved whole is replaced."""
    _check(config)
    weights, places = dict(base), {_plain(name): name for name in base}
    modules: dict[str, dict[str, Tensor]] = {}
    for saved, tensor in adapter.items():
        name = re.sub(r"^base_model\.model\.|\.(base_layer|modules_to_save)(?=\.)", "", saved)
        if found := _LORA.fullmatch(name):
            modules.setdefault(found[1], {})[found[2]] = tensor.float()
        elif ".original_module." not in name:  # which one that was saved whole replaces
            weights[places.get(_plain(name), name)] = tensor
    for module, own in modules.items():
        weights |= _changed(weights, places.get(_plain(f"{module}.weight")), module, own, config)
    return weights


def _changed(
    weights: Mapping[str, Tensor],
    name: str | None,
    module: str,
    own: Mapping[str, Tensor],
    config: Mapping[str, Any],
) -> dict[str, Tensor]:
    """W + scale B A, for the one `module` whose weight the base calls `name`."""
    down, up = own.get("A.weight"), own.get("B.weight")
    if down is None or up is None:
        raise UnsupportedModel(f"The adapter lacks a half of {module}; save it again.")
    if name is None or weights[name].shape != (len(up), *down.shape[1:]):
        raise UnsupportedModel(
            f"The adapter changes {module}, which the base lacks or has in another shape; name "
            f"the model that it was trained on with {option('base')}."
        )
    scale = _alpha(config, module) / len(down) ** (0.5 if config.get("use_rslora") else 1)
    rows = weights[name].float().flatten(1) + scale * up.flatten(1) @ down.flatten(1)
    if "magnitude_vector" in own:  # DoRA
        rows *= own["magnitude_vector"].view(-1, 1) / rows.norm(dim=1, keepdim=True)
    changed = {name: rows.view(weights[name].shape)}
    if "B.bias" in own:
        bias = name.removesuffix("weight") + "bias"
        changed[bias] = weights[bias].float() + scale * own["B.bias"]
    return changed


def _plain(name: str) -> str:
    """transformers names a tensor in one way in its files, and in another in its modules."""
    name = re.sub(r"^(timm_model|vision_model)\.", "", _BASE_MODEL.sub("", name))
    return (
        renamed(name, TRANSFORMERS)
        if not name.startswith("encoder.layers.") or ".blocks." in name
        else name
    )


def _alpha(config: Mapping[str, Any], module: str) -> float:
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return float(alpha)
    return float(config.get("lora_alpha", 8))


def _check(config: Mapping[str, Any]) -> None:
    if (kind := str(config.get("peft_type", "LORA"))).upper() != "LORA":
        raise UnsupportedModel(f"The adapter is of the kind {kind[:40]}, not LoRA; {MERGE}.")
    unknown = [name for name, value in config.items() if value and _OTHER_VARIANTS.fullmatch(name)]
    if config.get("init_lora_weights", True) not in (True, False, "gaussian", "orthogonal"):
        unknown.append("init_lora_weights")  # the others change the base too
    if unknown:
        raise UnsupportedModel(f"The adapter sets {listed(unknown)}, which tokencx lacks; {MERGE}.")
