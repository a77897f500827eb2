"""Vision transformers under timm's, torchvision's, transformers' and DINOv2's names."""

import math
from collections.abc import Mapping
from typing import Any

from tokencx_core.catalog import IMAGENET
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_worker.engine.networks import TRANSFORMERS_VIT
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import (
    Layout,
    activation_of,
    mlp_ratio,
    require_agreement,
)
from tokencx_worker.models.importers.parts import Parts, Tensors, lacking
from tokencx_worker.models.preprocessing import Preprocessing, Size, centre_crop, imagenet, pair

PATCHES = "patch_embed.proj.weight"

_DINOV2 = {r"^register_tokens": "reg_token", r"mlp\.w12": "mlp.fc1", r"mlp\.w3": "mlp.fc2"}
_TORCHVISION = {
    r"^class_token": "cls_token",
    r"^conv_proj": "patch_embed.proj",
    r"^encoder\.pos_embedding": "pos_embed",
    r"^encoder\.layers\.encoder_layer_": "blocks.",
    r"^encoder\.ln": "norm",
    r"\.ln_([12])": r".norm\1",
    r"self_attention\.in_proj_": "attn.qkv.",
    r"self_attention\.out_proj": "attn.proj",
    r"(?<=\d)\.mlp\.(0|linear_1)": ".mlp.fc1",
    r"(?<=\d)\.mlp\.(3|linear_2)": ".mlp.fc2",
}


def from_timm(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if "register_tokens" in parts.inside or "blocks.0.mlp.w12.weight" in parts.inside:
        parts.rename(_DINOV2)
        _unplace_registers(parts.inside)
    size = (config.get("pretrained_cfg") or {}).get("input_size")
    layout = from_shapes(parts, choices.heads, size and pair(size[-2:]), choices.input_size)
    layout.notes.append(
        "No file names the architecture, so timm's usual GELU and LayerNorm are assumed: see "
        f"{option('architecture')}."
    )
    note_pooling(layout, choices)
    return layout


def from_torchvision(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.rename(_TORCHVISION)
    width = len(parts.inside[PATCHES])
    published = {768: 12, 1024: 16, 1280: 16}.get(width)  # vit_b, vit_l and vit_h
    layout = from_shapes(parts, choices.heads or published, wanted=choices.input_size)
    if published:
        layout.preprocessing = imagenet(layout.preprocessing.size, "bilinear")
        if not choices.heads:
            layout.notes.append(
                f"torchvision's {published} attention heads are assumed: {option('heads')}."
            )
    return layout


def from_transformers(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    parts.take_in("cls_classifier|distillation_classifier")
    if not any(name.startswith(("encoder.", "layers.")) for name in parts.inside):
        parts.take_in(r"encoder\.layer\..+")  # as ViT-MSN's classifier is saved
    parts.rename(TRANSFORMERS_VIT)
    weights, kind = parts.inside, config.get("model_type")
    is_dino, has_registers = "blocks.0.ls1.gamma" in weights, "reg_token" in weights
    _unplace_registers(weights)
    if "dist_token" in weights and "head_dist.weight" not in weights:
        weights["reg_token"] = weights.pop("dist_token")  # no head reads it
    native = pair(config["image_size"]) if "image_size" in config else None
    heads = choices.heads or config.get("num_attention_heads")
    layout = from_shapes(parts, heads, native, choices.input_size)
    layout.antialias, arguments = has_registers, layout.arguments
    require_agreement(config, num_hidden_layers=arguments["depth"], qkv_bias=arguments["qkv_bias"])
    usual_eps = 1e-6 if is_dino or kind == "vit_msn" else 1e-12
    arguments["norm_eps"] = config.get("layer_norm_eps", usual_eps)
    if (activation := activation_of(config, "gelu")) != "gelu":
        arguments["act_layer"] = activation
    others = [name for name in weights if name.startswith("head")] + [*parts.outside]
    has_head = any("decoder" not in name for name in others)
    if kind == "vit_mae" and not has_head:
        arguments["global_pool"] = "avg"  # its class token was never trained to sum up
    elif has_head and not is_classifier(config):
        note_pooling(layout, choices)
    layout.preprocessing = Preprocessing(layout.preprocessing.size, resample="bilinear")
    if is_dino:
        crop = centre_crop((224, 224), 0.875)
        layout.preprocessing = Preprocessing((224, 224), crop=crop, **IMAGENET)
    return layout


def is_classifier(config: Mapping[str, Any]) -> bool:
    """Whether the model is one of transformers' own classifiers, whose forward pass is known."""
    return any("ForImageClassification" in str(name) for name in config.get("architectures") or ())


def from_shapes(
    parts: Parts, heads: int | None, native: Size | None = None, wanted: Size | None = None
) -> Layout:
    """A ViT's shapes tell all of it but the heads, the pooling, the activation and the epsilon.

    `native` is the input size that its config gives, and `wanted` the one that the user does.
    """
    weights = parts.inside
    width, hidden = len(weights[PATCHES]), len(weights["blocks.0.mlp.fc1.weight"])
    if not heads and width % 64:
        raise UnsupportedModel(f"No config.json gives the attention heads; give {option('heads')}.")
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    prefix = registers + ("cls_token" in weights) + ("dist_token" in weights)
    positions, patch = weights["pos_embed"].shape[1], patch_of(weights)
    if not (prefix or wanted) and math.isqrt(positions - 1) ** 2 == positions - 1:
        raise lacking(["cls_token"])
    grid, notes = grid_of([positions - prefix, positions], patch, native, wanted)
    by_mean = "fc_norm.weight" in weights or "cls_token" not in weights
    arguments = {
        "in_chans": 3,
        "patch_size": patch,
        "embed_dim": width,
        "depth": weights.count("blocks.#"),
        "num_heads": checked_heads(heads or width // 64, width),
        "mlp_ratio": mlp_ratio(hidden, width),
        "num_classes": 1,
        "qkv_bias": "blocks.0.attn.qkv.bias" in weights,
        "qk_norm": "blocks.0.attn.q_norm.weight" in weights,
        "init_values": 1 if "blocks.0.ls1.gamma" in weights else None,
        "class_token": "cls_token" in weights,
        "reg_tokens": registers,
        "no_embed_class": math.prod(grid) == positions,
        "pre_norm": "norm_pre.weight" in weights,
        "fc_norm": "fc_norm.weight" in weights,
        "global_pool": "map" if "attn_pool.latent" in weights else "avg" if by_mean else "token",
    }
    if weights["blocks.0.mlp.fc2.weight"].shape[1] * 2 == hidden:
        arguments["mlp_layer"] = "swiglu"
    if "blocks.0.attn.proj.bias" not in weights:
        arguments["proj_bias"] = False
    if not heads:
        notes.append(
            f"No file gives the attention heads, so {width // 64} of 64 channels each are "
            f"assumed. A wrong number gives wrong answers: see {option('heads')}."
        )
    return Layout(
        "deit_base_distilled_patch16_224" if "dist_token" in weights else "vit_base_patch16_224",
        arguments,
        parts,
        Preprocessing((grid[0] * patch, grid[1] * patch)),
        patch=patch,
        grid=grid,
        notes=notes,
    )


def patch_of(weights: Tensors) -> int:
    *_, tall, wide = weights[PATCHES].shape
    if tall != wide:
        raise UnsupportedModel(f"The patches are {tall} x {wide}; use a model with square ones.")
    return tall


def checked_heads(heads: int, width: int) -> int:
    if heads < 1 or width % heads:
        raise InvalidOption(
            f"{heads} attention heads do not divide {width}; correct {option('heads')}."
        )
    return heads


def grid_of(
    counts: list[int], patch: int, native: Size | None, wanted: Size | None
) -> tuple[Size, list[str]]:
    """The patches that the position embedding was trained for: one of `counts` in all."""
    squares = [(side, side) for count in counts if (side := math.isqrt(count)) ** 2 == count]
    for size in filter(None, (native, wanted)):
        if math.prod(grid := (size[0] // patch, size[1] // patch)) in counts:
            if size is wanted and squares and grid not in squares:
                return grid, [f"The model is assumed to be trained at {size[0]} x {size[1]}."]
            return grid, []
    if not squares:
        raise UnsupportedModel(
            f"The position embedding has {counts[0]} patches of {patch} pixels, which make no "
            f"square; give the height and width of training with {option('input_size')}, as "
            "256x128."
        )
    return squares[0], []


def note_pooling(layout: Layout, choices: Choices) -> None:
    pooling = layout.arguments.get("global_pool")
    if not choices.pooling and pooling in ("token", "avg"):
        read = "the class token" if pooling == "token" else "the mean of the patches"
        layout.notes.append(
            f"No file gives the pooling, so {read} is assumed: see {option('pooling')}."
        )


def _unplace_registers(weights: Tensors) -> None:
    """DINOv2's registers get no position, so the class token takes its own along."""
    if "reg_token" in weights:
        weights["cls_token"] = weights["cls_token"].float() + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
