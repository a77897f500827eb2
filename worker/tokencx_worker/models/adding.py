"""`models add`: read a source, describe it, check it and store it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import torch

from tokencx_core.catalog import Activation, ModelSpec
from tokencx_core.errors import InvalidOption, UnsupportedModel
from tokencx_core.models import check_name, storing, with_activation
from tokencx_worker.engine import anatomy
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import create_network, fingerprint
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.models.activations import choose_activation
from tokencx_worker.models.agreement import TOLERANCE, by_autograd, disagreement
from tokencx_worker.models.labels import choose_labels
from tokencx_worker.models.layouts import Layout, read_layout
from tokencx_worker.models.loading import WEIGHTS_FILE, assemble, save_weights
from tokencx_worker.models.preprocessing import Size, Triple, centre_crop
from tokencx_worker.models.sources import Checkpoint, read_source


@dataclass(frozen=True)
class Choices:
    """What a user says in place of the source's own files. None: as those say."""

    revision: str | None = None
    architecture: str | None = None
    heads: int | None = None
    labels: Sequence[str] | None = None
    input_size: Size | None = None
    mean: Triple | None = None
    std: Triple | None = None
    crop: float | None = None  # the fraction of the shorter side that is kept; 0: no crop
    pooling: Literal["token", "mean"] | None = None
    block: int | None = None
    activation: Activation | None = None


@dataclass(frozen=True)
class AddedModel:
    spec: ModelSpec
    error: float | None  # against plain autograd; None outside the ViTs, which run on it
    notes: tuple[str, ...]  # what was assumed


def default_block(depth: int) -> int:
    """Three quarters of the way, as block 9 of 12, and never the last."""
    return min((3 * depth + 2) // 4, depth - 1)


def add_model(home: Path, name: str, source: str, choices: Choices | None = None) -> AddedModel:
    choices = choices or Choices()
    check_name(home, name)
    checkpoint = read_source(source, choices.revision)
    try:
        layout = read_layout(checkpoint, choices.architecture, choices.heads)
        _apply(choices, layout)
        spec, notes = _describe(name, checkpoint, layout, choices)
        spec, error = _check(spec, assemble(spec, layout.weights))
    except (LookupError, ValueError, TypeError, RuntimeError, AssertionError) as failure:
        cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:300]
        raise UnsupportedModel(
            f"The weights and their description do not fit together ({cause}). Put the model's "
            "own config.json beside the weights, or name its timm model with --architecture."
        ) from failure
    with storing(home, spec) as folder:
        save_weights(layout.weights, folder / WEIGHTS_FILE)
    return AddedModel(spec, error, tuple(notes))


def _apply(choices: Choices, layout: Layout) -> None:
    layout.resize(choices.input_size or layout.preprocessing.size)
    own = layout.preprocessing
    crop = own.crop
    if choices.crop is not None:
        crop = centre_crop(own.size, choices.crop) if choices.crop else None
    mean, std = choices.mean or own.mean, choices.std or own.std
    layout.preprocessing = replace(own, mean=mean, std=std, crop=crop)
    if choices.pooling:
        if layout.grid is None or (
            choices.pooling == "token" and "cls_token" not in layout.weights
        ):
            raise InvalidOption("This model has no class token to choose; leave out --pooling.")
        layout.arguments["global_pool"] = "token" if choices.pooling == "token" else "avg"


def _describe(
    name: str, checkpoint: Checkpoint, layout: Layout, choices: Choices
) -> tuple[ModelSpec, list[str]]:
    with torch.device("meta"):
        network = create_network(layout.architecture, **layout.arguments)
    if (colours := getattr(network, "in_chans", 3)) != 3:
        raise UnsupportedModel(f"The model takes {colours} colour channels; use one for RGB.")
    is_vit, own = anatomy.can_split(network), layout.preprocessing
    if not is_vit and not network.num_classes:
        raise UnsupportedModel(
            f"{layout.architecture} is no plain ViT and has no head, so nothing can explain it; "
            "use a version with a classifier."
        )
    labels, notes = choose_labels(network.num_classes, choices.labels, checkpoint.config)
    if "heads" in layout.assumed:
        notes.append(
            f"No file gives the attention heads, so {layout.arguments['num_heads']} of 64 channels "
            "each are assumed. A wrong number gives wrong answers: see --heads."
        )
    if "preprocessing" in layout.assumed and not (choices.mean and choices.std):
        notes.append(
            "No file gives the preprocessing, so the one shown is assumed. It must be the one of "
            "training: see --mean, --std and --crop."
        )
    fields: dict[str, Any] = {
        "input_size": own.size[0],
        "input_width": None if own.size[0] == own.size[1] else own.size[1],
        "resample": own.resample,
        "patch_size": network.patch_embed.patch_size[0] if is_vit else 1,
        "block": _block(len(network.blocks), choices.block) if is_vit else 0,
    }
    spec = ModelSpec(
        name=name,
        architecture=layout.architecture,
        architecture_args=layout.arguments,
        family="vit" if is_vit else type(network).__name__,
        source=checkpoint.origin,
        labels=labels,
        crop=own.crop,
        channels=network.num_features,
        mean=own.mean,
        std=own.std,
        **fields,
    )
    if spec.has_head or choices.activation:
        activation, assumed = choose_activation(spec.outputs, choices.activation, checkpoint.config)
        spec = with_activation(spec, activation)
        notes += assumed if labels is not None else []  # ImageNet's classes exclude each other
    return spec, notes


def _block(depth: int, chosen: int | None) -> int:
    if depth < 2:
        raise UnsupportedModel("The model has one block, and concepts need two; use a deeper one.")
    if chosen is not None and not 1 <= chosen < depth:
        raise InvalidOption(f"The block is {chosen}; this model offers 1 to {depth - 1}.")
    return chosen or default_block(depth)


def _check(spec: ModelSpec, network: Any) -> tuple[ModelSpec, float | None]:
    """Run the model, and complete its description with what only a run shows."""
    plain = Backbone(network, spec.mean, spec.std, plain_vit=False)
    images = torch.stack([plain.normalise(pixels) for pixels in seeded_pixels(1, spec.size)])
    if not spec.plain_vit:
        if network.forward_features(images).ndim != 4:
            raise UnsupportedModel(
                f"{spec.architecture} is neither a plain ViT nor a network with a feature map "
                "(it may have relative or rotary positions, or another kind of block); "
                "use a ViT, DeiT, DINOv2, MAE or CLIP of timm's VisionTransformer class."
            )
        stride = round(spec.input_size / plain.record(images).features(0)[0].shape[1])
        found = {"patch_size": stride, "fingerprint": fingerprint(network)}
        return spec.model_copy(update=found), None
    expected = by_autograd(network, images, spec.block)
    vit = SplitViT(anatomy.simplified(network), spec.mean, spec.std)
    if not (error := disagreement(vit, images, spec.block, expected)) <= TOLERANCE:
        raise UnsupportedModel(
            f"tokencx's pass through this model differs from plain autograd by {error:.1e}, over "
            f"the limit of {TOLERANCE:.0e}, so it was not added; please report the architecture."
        )
    found = {"fast_path": anatomy.is_plain(network), "fingerprint": fingerprint(network)}
    return spec.model_copy(update=found), error
