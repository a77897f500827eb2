"""The repaired model's weights, in the layout of the original's."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor

from tokencx_core.catalog import ModelSpec
from tokencx_core.models import storing
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.models.loading import (
    WEIGHTS_FILE,
    assemble,
    network_of,
    read_weights,
    save_weights,
)

# Loading folds a ViT's layer scale into the layer before it.
_SCALED = re.compile(r"(.*)\.(?:(attn\.proj)|mlp\.fc2)\.weight")


def original_weights(home: Path, spec: ModelSpec) -> dict[str, Tensor]:
    """As timm's own network names them."""
    return dict(assemble(spec, read_weights(home, spec)).state_dict())


def with_tuned(
    spec: ModelSpec, original: Mapping[str, Tensor], tuned: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """`tuned` holds parameters of the network as it was loaded, which made it plainer."""
    weights = dict(original)
    for name, values in tuned.items():
        if spec.sides and values.shape != original[name].shape:  # one logit was made two
            values = values.chunk(2)[spec.sides.index(1)]
        weights[name] = values.detach().cpu()
        if spec.plain_vit and (match := _SCALED.fullmatch(name)):
            scale = f"{match[1]}.ls{1 if match[2] else 2}.gamma"
            if scale in original:
                weights[scale] = torch.ones_like(original[scale])
    return weights


def store_model(
    home: Path, original: ModelSpec, name: str, source: str, weights: Mapping[str, Tensor]
) -> ModelSpec:
    spec = original.model_copy(
        update={
            "name": name,
            "source": source,
            "fingerprint": fingerprint(network_of(original, weights)),
            "layout": "timm",
            **dict.fromkeys(("repository", "revision", "bare_fingerprint", "published_id")),
        }
    )
    with storing(home, spec) as folder:
        save_weights(weights, folder / WEIGHTS_FILE)
    return spec
