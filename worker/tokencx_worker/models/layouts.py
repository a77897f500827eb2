"""From a checkpoint in timm's or transformers' layout to a timm architecture that holds it."""

import math
import re
from dataclasses import dataclass, field, replace
from typing import Any

import timm
import torch
from timm.layers.pos_embed import resample_abs_pos_embed
from timm.models.vision_transformer import VisionTransformer
from torch import Tensor

from tokencx_core.catalog import IMAGENET
from tokencx_core.errors import UnsupportedModel
from tokencx_worker.engine.networks import TOKEN_AND_MEAN, create_network, from_transformers_layout
from tokencx_worker.models import preprocessing
from tokencx_worker.models.preprocessing import Preprocessing, Size, pair
from tokencx_worker.models.sources import Checkpoint

MODEL_TYPES = "vit", "deit", "vit_mae", "vit_msn", "dinov2", "dinov2_with_registers", "ijepa"
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_python": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_WRAPPERS = r"(module|_orig_mod|model|timm_model|backbone|net)\."
_PATCHES = "patch_embed.proj.weight"


@dataclass
class Layout:
    architecture: str
    arguments: dict[str, Any]
    weights: dict[str, Tensor]  # under timm's names
    preprocessing: Preprocessing
    grid: Size | None = None  # that the position embedding has; None: not a ViT
    antialias: bool = True  # when that embedding is resampled
    assumed: list[str] = field(default_factory=list)  # "heads", "preprocessing", "pooling"

    def resize(self, size: Size) -> None:
        """Take inputs of this size, down to whole patches."""
        if self.grid is not None:
            patch = self.weights[_PATCHES].shape[-1]
            grid = size[0] // patch, size[1] // patch
            if min(grid) < 2:
                raise UnsupportedModel(f"The input must be {2 * patch} pixels or more each way.")
            size = grid[0] * patch, grid[1] * patch
            if grid != self.grid and "pos_embed" in self.weights:
                self.weights["pos_embed"] = self._positions(self.grid, grid)
            self.grid, self.arguments["img_size"] = grid, list(size)
        self.preprocessing = self.preprocessing.at(size)

    def _positions(self, old: Size, new: Size) -> Tensor:
        table = self.weights["pos_embed"]
        prefix = table.shape[1] - math.prod(old)
        resampled: Tensor = resample_abs_pos_embed(
            table, [*new], [*old], prefix, antialias=self.antialias
        )
        return resampled


def read_layout(checkpoint: Checkpoint, architecture: str | None, heads: int | None) -> Layout:
    weights, config = _unwrapped(checkpoint.weights), checkpoint.config
    named = architecture or config.get("architecture")
    if not named and config.get("model_type", "vit") not in MODEL_TYPES:
        raise UnsupportedModel(
            f"The model's type is {config['model_type']!r}. Of transformers' models, tokencx "
            f"reads {', '.join(MODEL_TYPES)}; use one of those, or timm's version of this one."
        )
    if any("embeddings.patch_embeddings." in name for name in weights):
        return _transformers(replace(checkpoint, weights=weights), heads)
    if named:
        return _timm(named, weights, config, heads)
    if _PATCHES not in weights or "blocks.0.attn.qkv.weight" not in weights:
        raise UnsupportedModel(
            "The weights are no ViT in timm's or transformers' layout (the first is "
            f"{min(weights, default='missing')!r}). If timm made them, name the model with "
            "--architecture."
        )
    layout = _from_shapes(weights, heads)
    layout.assumed.append("preprocessing")
    return layout


def _unwrapped(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Without the prefixes that DataParallel, torch.compile and training frameworks add."""
    while weights and all(re.match(_WRAPPERS, name) for name in weights):
        weights = {name.partition(".")[2]: tensor for name, tensor in weights.items()}
    return weights


def _timm(
    name: str, weights: dict[str, Tensor], config: dict[str, Any], heads: int | None
) -> Layout:
    if not re.fullmatch(r"\w[\w.-]*", name) or not timm.is_model(name):
        raise UnsupportedModel(f"timm {timm.__version__} has no {name!r}; check the name.")
    arguments = dict(config.get("model_args") or {})
    if forbidden := [key for key in arguments if key.startswith(("pretrained", "checkpoint"))]:
        raise UnsupportedModel(f"model_args may not load other weights; delete {forbidden[0]}.")
    if pooling := config.get("global_pool"):
        arguments.setdefault("global_pool", pooling)
    with torch.device("meta"):
        network = create_network(name, **arguments)
    own = {**network.pretrained_cfg, **config.get("pretrained_cfg", {})}
    size = pair(arguments.get("img_size") or own["input_size"][1:])
    layout = Layout(name.partition(".")[0], arguments, weights, preprocessing.from_timm(own, size))
    if "pretrained_cfg" not in config:
        layout.assumed.append("preprocessing")
    head = own["classifier"] if isinstance(own["classifier"], str) else own["classifier"][0]
    arguments["num_classes"] = len(weights.get(f"{head}.weight", ()))
    if isinstance(network, VisionTransformer) and _PATCHES in weights:
        if "fc_norm.weight" in weights and network.global_pool == "token" and not pooling:
            arguments["global_pool"] = "avg"
        arguments |= {"fc_norm": "fc_norm.weight" in weights, "dynamic_img_size": False}
        if heads:
            arguments["num_heads"] = heads
        patch = weights[_PATCHES].shape[-1]
        layout.grid = size[0] // patch, size[1] // patch
        if "pos_embed" in weights:
            count = weights["pos_embed"].shape[1]
            count -= 0 if network.no_embed_class else network.num_prefix_tokens
            if count != math.prod(layout.grid):  # fine-tuned at another size
                layout.grid = _square(count)
                layout.preprocessing = layout.preprocessing.at(pair(layout.grid[0] * patch))
    return layout


def _from_shapes(weights: dict[str, Tensor], heads: int | None, size: Size | None = None) -> Layout:
    """A ViT's shapes tell all of it but the heads, the activation and the norms' epsilon."""
    width, colours, patch, _ = weights[_PATCHES].shape
    if not heads and width % 64:
        raise UnsupportedModel("No config.json gives the attention heads; give --heads.")
    hidden = len(weights["blocks.0.mlp.fc1.weight"])
    registers = weights["reg_token"].shape[1] if "reg_token" in weights else 0
    prefix = registers + ("cls_token" in weights) + ("dist_token" in weights)
    positions = weights["pos_embed"].shape[1]
    patches = positions - prefix
    grid = (size[0] // patch, size[1] // patch) if size else None
    if patches != (math.prod(grid) if grid else math.isqrt(patches) ** 2):
        patches = positions
    grid = grid or _square(patches)
    by_mean = "fc_norm.weight" in weights or "cls_token" not in weights
    arguments = {
        "in_chans": colours,
        "patch_size": patch,
        "embed_dim": width,
        "depth": sum(bool(re.fullmatch(r"blocks\.\d+\.norm1\.weight", key)) for key in weights),
        "num_heads": heads or width // 64,
        "mlp_ratio": (hidden + 0.5) / width if hidden % width else hidden // width,  # timm floors
        "num_classes": len(weights.get("head.weight", ())),
        "qkv_bias": "blocks.0.attn.qkv.bias" in weights,
        "qk_norm": "blocks.0.attn.q_norm.weight" in weights,
        "init_values": 1 if "blocks.0.ls1.gamma" in weights else None,
        "class_token": "cls_token" in weights,
        "reg_tokens": registers,
        "no_embed_class": patches == positions,
        "pre_norm": "norm_pre.weight" in weights,
        "fc_norm": "fc_norm.weight" in weights,
        "global_pool": "map" if "attn_pool.latent" in weights else "avg" if by_mean else "token",
    }
    if weights["blocks.0.mlp.fc2.weight"].shape[1] * 2 == hidden:
        arguments["mlp_layer"] = "swiglu"
    return Layout(
        "deit_base_distilled_patch16_224" if "dist_token" in weights else "vit_base_patch16_224",
        arguments,
        weights,
        Preprocessing((grid[0] * patch, grid[1] * patch)),
        grid,
        assumed=[] if heads else ["heads"],
    )


def _transformers(checkpoint: Checkpoint, heads: int | None) -> Layout:
    config, weights = checkpoint.config, from_transformers_layout(checkpoint.weights)
    is_dino, has_registers = "blocks.0.ls1.gamma" in weights, "reg_token" in weights
    if has_registers:  # they get no position, so the class token takes its own along
        weights["cls_token"] = weights["cls_token"] + weights["pos_embed"][:, :1]
        weights["pos_embed"] = weights["pos_embed"][:, 1:]
    if "dist_token" in weights and "head_dist.weight" not in weights:
        weights["reg_token"] = weights.pop("dist_token")  # no head reads it
    native = pair(config["image_size"]) if "image_size" in config else None
    layout = _from_shapes(weights, heads or config.get("num_attention_heads"), native)
    layout.antialias, arguments = has_registers, layout.arguments
    arguments["norm_eps"] = config.get("layer_norm_eps", 1e-6 if is_dino else 1e-12)
    if (activation := config.get("hidden_act", "gelu")) not in _ACTIVATIONS:
        raise UnsupportedModel(
            f"The activation {activation!r} is none of {', '.join(_ACTIVATIONS)}; "
            "use another model."
        )
    if _ACTIVATIONS[activation] != "gelu":
        arguments["act_layer"] = _ACTIVATIONS[activation]
    if "head.weight" not in weights:
        if config.get("model_type") == "vit_mae":  # its class token was never trained to sum up
            arguments["global_pool"] = "avg"
    elif weights["head.weight"].shape[1] == 2 * arguments["embed_dim"]:
        arguments["global_pool"] = TOKEN_AND_MEAN
    native = layout.preprocessing.size
    if checkpoint.preprocessor:
        layout.preprocessing = preprocessing.from_transformers(checkpoint.preprocessor, native)
        return layout
    layout.assumed.append("preprocessing")
    layout.preprocessing = Preprocessing(native, resample="bilinear")
    if is_dino:
        crop = preprocessing.centre_crop((224, 224), 0.875)
        layout.preprocessing = Preprocessing((224, 224), crop=crop, **IMAGENET)
    return layout


def _square(patches: int) -> Size:
    if (side := math.isqrt(patches)) ** 2 != patches:
        raise UnsupportedModel(
            f"The position embedding has {patches} patches, which make no square; "
            "put the model's config.json, with its input size, beside the weights."
        )
    return side, side
