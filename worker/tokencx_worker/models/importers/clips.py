"""The image towers of transformers' CLIP and SigLIP."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.importers.layout import Layout, activation_of, require_agreement
from tokencx_worker.models.importers.parts import Parts
from tokencx_worker.models.importers.vits import PATCHES, from_shapes, is_classifier
from tokencx_worker.models.preprocessing import from_transformers, pair

_NAMES = {
    r"^embeddings\.class_embedding": "cls_token",
    r"^embeddings\.patch_embedding": "patch_embed.proj",
    r"^embeddings\.position_embedding\.weight": "pos_embed",
    r"^pre_layrnorm": "norm_pre",
    r"^post_layernorm": "norm",
    r"^(encoder\.)?layers\.": "blocks.",
    r"layer_norm([12])": r"norm\1",
    r"self_attn\.([qkv])_proj": r"attn.\1",
    r"self_attn\.out_proj": "attn.proj",
    r"^head\.probe": "attn_pool.latent",
    r"^head\.attention\.in_proj_": "attn_pool.in.",
    r"^head\.attention\.out_proj": "attn_pool.proj",
    r"^head\.layernorm": "attn_pool.norm",
    r"^head\.mlp": "attn_pool.mlp",
}


def from_transformers_tower(parts: Parts, config: Mapping[str, Any], choices: Choices) -> Layout:
    if is_classifier(config):  # both read the mean of the patches, and CLIP before its last norm
        parts.discard(rf"^{re.escape(parts.prefix)}head\.")
    parts.rename(_NAMES)
    weights, own = parts.inside, config.get("vision_config") or config
    is_clip, width = "cls_token" in weights, len(weights[PATCHES])
    weights["pos_embed"] = weights["pos_embed"][None]
    if is_clip:
        weights["cls_token"] = weights["cls_token"][None, None]
    for kind in ("weight", "bias") if "attn_pool.latent" in weights else ():
        both = torch.split(weights[f"attn_pool.in.{kind}"], [width, 2 * width])
        weights[f"attn_pool.q.{kind}"], weights[f"attn_pool.kv.{kind}"] = both
        del weights[f"attn_pool.in.{kind}"]
    # These configs leave out what equals their class's defaults.
    heads = choices.heads or own.get("num_attention_heads", 12 if own and width == 768 else None)
    native = pair(own["image_size"]) if "image_size" in own else None
    layout = from_shapes(parts, heads, native, choices.input_size)
    require_agreement(own, num_hidden_layers=layout.arguments["depth"])
    layout.antialias = False
    layout.arguments |= {
        "has_sinks": True,
        "norm_eps": own.get("layer_norm_eps", 1e-5 if is_clip else 1e-6),
        "act_layer": activation_of(own, "quick_gelu" if is_clip else "gelu_pytorch_tanh"),
    }
    if is_clip and is_classifier(config):
        parts.discard(r"post_layernorm\.")
        layout.arguments |= {"global_pool": "avg", "final_norm": False}
    size = layout.preprocessing.size
    usual = from_transformers({}, size, "clip" if is_clip else "siglip")[0]
    layout.preprocessing = usual.at(size)
    return layout
