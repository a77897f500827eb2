"""From a checkpoint, under any library's names, to a timm architecture that computes the same.

A family is known by the name of one tensor, and described by its shapes and its config.
"""

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from torch import Tensor

from tokencx_core.errors import UnsupportedModel, option
from tokencx_worker.models.checkpoint import Checkpoint, Choices
from tokencx_worker.models.importers import (
    clips,
    convnexts,
    efficientnets,
    named,
    recordings,
    resnets,
    swins,
    torchvisions,
    vits,
)
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.parts import Parts, listed, plainly_named, prefixes_of, split
from tokencx_worker.models.pretrained import has_transformers, transformers_model

Family = Callable[[Parts, Mapping[str, Any], Choices], Layout]

MODEL_TYPES = (
    *("vit", "deit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "ijepa"),
    *("resnet", "convnext", "convnextv2", "efficientnet", "swin", "clip", "siglip"),
)
# In each table the first pattern that ends a tensor's name decides.
_TRANSFORMERS: dict[str, Family] = {
    r"encoder\.layers\.0\.blocks\.0\.layernorm_before\.weight": swins.from_transformers,
    r"embeddings\.patch_embeddings\.projection\.weight": vits.from_transformers,
    r"embeddings\.patch_embedding\.weight": clips.from_transformers_tower,
    r"embedder\.embedder\.convolution\.weight": resnets.from_transformers,
    r"encoder\.stages\.0\.layers\.0\.dwconv\.weight": convnexts.from_transformers,
    r"encoder\.top_conv\.weight": efficientnets.from_transformers,
}
_TORCHVISION: dict[str, Family] = {
    r"encoder\.layers\.encoder_layer_0\.ln_1\.weight": vits.from_torchvision,
    r"features\.1\.0\.layer_scale": convnexts.from_torchvision,
    rf"features\.1\.0\.{swins.TABLE}": swins.from_torchvision,
    r"features\.2\.0\.block\.2\.fc1\.weight": efficientnets.from_torchvision,
}
_TIMM: dict[str, Family] = {
    rf"layers\.0\.blocks\.0\.{swins.TABLE}": swins.from_timm,
    r"pos_embed": vits.from_timm,
    r"stages\.0\.(blocks\.0\.conv_dw|0\.dwconv)\.weight": convnexts.from_timm,
    r"layer1\.0\.conv1\.weight": resnets.from_timm,
    r"4\.0\.conv1\.weight": resnets.from_timm,
}
_IS_OF_FAMILY: dict[Family, Callable[[Any], bool]] = {
    vits.from_timm: lambda weights: {vits.PATCHES, "blocks.0.norm1.weight"} <= weights.keys(),
    resnets.from_timm: resnets.is_plain,
}
# Fields of transformers' configs that are read, that the shapes show, or that no output depends on.
_KNOWN_FIELDS = re.compile(
    r"_.*|.*(drop|_token_id|_version|dtype|label|initializer_|_init_value|decoder|output_|text_).*"
    r"|architectures|model_type|problem_type|return_dict.*|chunk_size_feed_forward|use_cache"
    r"|(image|patch|window|hidden|intermediate|embedding)_sizes?|num_(\w+)|(embed|hidden)_dim"
    r"|(hidden|pooler)_act|(layer|batch)_norm_eps|batch_norm_momentum|qkv_bias|depths|mlp_ratio"
    r"|encoder_stride|mask_ratio|norm_pix_loss|layerscale_value|use_(swiglu_ffn|mask_token)"
    r"|apply_layernorm|reshape_hidden_states|stage_names|out_(features|indices)|layer_type"
    r"|downsample_in_\w+|(width|depth)_coefficient|depth_divisor|kernel_sizes|(in|out)_channels"
    r"|depthwise_padding|strides|expand_ratios|squeeze_expansion_ratio|pooling_type|path_norm"
    r"|patch_norm|use_absolute_embeddings|vision_config(_dict)?|vision_use_head|projection_dim"
    r"|finetuning_task|interpolate_(antialias|offset)|attn_implementation"
    r"|trained_as|model_args|pretrained_cfg"
)


def check_type(config: Mapping[str, Any]) -> None:
    """Raise for a config of transformers whose model can be neither converted nor recorded."""
    if not _is_of_other_type(config):
        return
    kind = repr(str(config["model_type"])[:80])
    if not vits.is_classifier(config):
        raise UnsupportedModel(
            f"The model's type is {kind}, and it is no classifier. Of transformers' backbones, "
            f"tokencx reads {', '.join(MODEL_TYPES)}; use one of those, or timm's version of this."
        )
    if not has_transformers():
        raise UnsupportedModel(
            f"The model's type is {kind}, which only transformers can build; install it with: "
            "pip install transformers. It is not needed once the model is added."
        )


def _is_of_other_type(config: Mapping[str, Any]) -> bool:
    kind = str(config.get("model_type", "vit")).removesuffix("_vision_model")
    return kind not in MODEL_TYPES and "architecture" not in config


def read_layout(checkpoint: Checkpoint, choices: Choices) -> Layout:
    weights, config = plainly_named(checkpoint.weights, choices.ignore), checkpoint.config
    if lora := [name for name in weights if re.search(r"\.lora_[AB]", name)]:
        raise UnsupportedModel(
            f"{lora[0]} belongs to a LoRA adapter, and no adapter_config.json gives its scale; "
            "save the model with save_pretrained(), or call merge_and_unload() before saving it."
        )
    name = str(choices.architecture or config.get("architecture"))
    is_file = checkpoint.module is None  # else, what no family fits is recorded from the module
    if is_file and _is_of_other_type(config):
        check_type(config)
        plain = replace(checkpoint, weights=weights)
        module = transformers_model(config["architectures"][0], plain)
        layout = recordings.of_module(module, checkpoint, choices)
    elif found := _family(_TRANSFORMERS, weights):
        layout = found[0](found[1], config, choices)
        layout.notes += _config_notes(config)
    elif found := _family(_TORCHVISION, weights):
        layout = found[0](found[1], config, choices)
    elif other := _other_of_torchvision(weights, name, is_file=is_file):
        layout = other
    else:
        return _from_timm(weights, checkpoint, choices)
    if choices.architecture:
        layout.notes.append(
            f"The weights are not under timm's names, so {option('architecture')} is unused."
        )
    return layout


def _other_of_torchvision(weights: dict[str, Tensor], name: str, *, is_file: bool) -> Layout | None:
    if "densenet" not in name and (found := named.from_torchvision(weights)):  # timm's is the same
        return found
    is_open = is_file and not named.is_timm_name(name)
    return torchvisions.from_torchvision(weights) if is_open else None


def _family(
    table: Mapping[str, Family], weights: Mapping[str, Tensor]
) -> tuple[Family, Parts] | None:
    for anchor, family in table.items():
        if prefixes := prefixes_of(weights, anchor):
            return family, split(weights, prefixes)
    return None


def _from_timm(weights: dict[str, Tensor], checkpoint: Checkpoint, choices: Choices) -> Layout:
    config = checkpoint.config
    if name := choices.architecture or config.get("architecture"):
        return named.from_name(name, weights, config, choices)
    if name := config.get("trained_as"):  # a script's setting, which it may have gone beyond
        with suppress(UnsupportedModel):
            if named.has_its_shapes(layout := named.from_name(name, weights, config, choices)):
                return layout
    if found := _family(_TIMM, weights):
        family, parts = found
        if _IS_OF_FAMILY.get(family, bool)(parts.inside):
            return named.as_configured(family(parts, config, choices), config)
    if checkpoint.module is None and (searched := named.from_shapes(weights, choices)):
        return searched
    raise UnsupportedModel(
        f"The weights are those of no network that tokencx knows: they start {listed(weights)}. "
        "Save the whole model's state_dict(). If timm made it, name it with "
        f"{option('architecture')}. If it is your own design, load it in Python and save it with "
        "tokencx.Explainer(model).save()."
    )


def _config_notes(config: Mapping[str, Any]) -> list[str]:
    if "model_type" not in config:
        return [
            "No config.json lies beside the weights, so transformers' defaults are assumed for "
            "the activation, the norms and the strides."
        ]
    fields = {**config, **(config.get("vision_config") or {})}
    if unread := [name for name in fields if fields[name] and not _KNOWN_FIELDS.fullmatch(name)]:
        return [f"tokencx does not read {listed(unread, 8)} in config.json, and runs no own code."]
    return []
