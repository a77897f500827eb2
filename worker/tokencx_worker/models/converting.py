"""From a checkpoint in memory to the network that tokencx serves. Nothing here touches a file."""

import json
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, UnsupportedModel, option
from tokencx_core.models import with_activation
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import empty_network, fingerprint
from tokencx_worker.engine.networks import vit_checks as anatomy
from tokencx_worker.engine.networks.cuts import CannotCut
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.activations import choose_activation
from tokencx_worker.models.agreement import TOLERANCE, by_autograd, disagreement
from tokencx_worker.models.checkpoint import Checkpoint, Choices, NoSuchBlock
from tokencx_worker.models.feature_maps import with_stage
from tokencx_worker.models.importers import read_layout
from tokencx_worker.models.importers.layout import Layout
from tokencx_worker.models.importers.recordings import of_module, record
from tokencx_worker.models.importers.state_dict import fill
from tokencx_worker.models.labels import choose_labels
from tokencx_worker.models.loading import assemble
from tokencx_worker.models.preprocessing import centre_crop, from_transformers, inherits_crop
from tokencx_worker.models.zero_shot import without_text


@dataclass(frozen=True)
class ConvertedModel:
    spec: ModelSpec
    weights: dict[str, Tensor]  # for `load_model`; they may share memory with the checkpoint's
    error: float | None  # against plain autograd; None for a model without concepts
    notes: tuple[str, ...]  # what was assumed or left out
    unknown: tuple[str, ...] = ()  # the `Choices` of preprocessing that nothing gave
    is_grey: bool = False


def default_block(depth: int) -> int:
    """Three quarters of the way, as block 9 of 12, and never the last."""
    return min((3 * depth + 2) // 4, depth - 1)


def convert(
    name: str,
    checkpoint: Checkpoint,
    choices: Choices | None = None,
    *,
    recording: nn.Module | None = None,
) -> ConvertedModel:
    """The checkpoint's tensors are left as they are. `recording` stands in for any family."""
    choices = choices or Choices()
    try:
        if recording is None:
            checkpoint, choices, text_head = without_text(checkpoint, choices)
            layout = read_layout(checkpoint, choices)
        else:
            layout, text_head = of_module(recording, checkpoint, choices), None
        _choose_input(layout, checkpoint, choices)
        if layout.module is not None and (shown := record(layout, choices)):
            choices = replace(choices, activation=choices.activation or shown)
        _choose_pooling(layout, choices)
        weights = fill(layout, checkpoint.config, choices)
        weights |= text_head.placed(layout) if text_head else {}
        unknown = _choose_pixels(layout, checkpoint.config, choices)
        spec = _describe(name, checkpoint, layout, choices)
        network = assemble(spec, weights)
        spec, error = (
            _check(spec, network) if spec.plain_vit else _cut(spec, network, layout, choices.block)
        )
    except (
        LookupError,
        ValueError,
        TypeError,
        RuntimeError,
        AssertionError,
        AttributeError,
        ArithmeticError,
    ) as failure:
        cause = " ".join(f"{type(failure).__name__}: {failure}".split())[:300]
        raise UnsupportedModel(
            f"The weights do not fit their configs or the flags ({cause}). Use the configs that "
            f"were saved with the model, unedited, and the {option('input_size')} of its training."
        ) from failure
    notes = *checkpoint.notes, *layout.parts.notes, *layout.notes
    return ConvertedModel(
        spec, weights, error, tuple(dict.fromkeys(notes)), unknown, layout.is_grey
    )


def _choose_input(layout: Layout, checkpoint: Checkpoint, choices: Choices) -> None:
    processor, kind = checkpoint.preprocessor, checkpoint.config.get("model_type")
    if processor and not layout.knows_preprocessing and "data_config" not in processor:
        layout.preprocessing, notes = from_transformers(processor, layout.preprocessing.size, kind)
        layout.knows_preprocessing = True
        layout.notes += notes
    layout.resize(choices.input_size or layout.preprocessing.size)


def _choose_pooling(layout: Layout, choices: Choices) -> None:
    if choices.pooling == "token" and "cls_token" not in layout.parts.inside:
        raise InvalidOption(
            f"This model has no class token to choose; leave out {option('pooling')}."
        )
    if choices.pooling:
        layout.arguments["global_pool"] = "avg" if choices.pooling == "mean" else choices.pooling


def _choose_pixels(layout: Layout, config: dict[str, Any], choices: Choices) -> tuple[str, ...]:
    """Complete the preprocessing, and return the names of the choices that are only guesses."""
    own, is_known = layout.preprocessing, layout.knows_preprocessing
    crop, published = (
        own.crop,
        {"architecture": layout.architecture, **config.get("pretrained_cfg", {})},
    )
    if choices.crop is not None:
        crop = centre_crop(own.size, choices.crop) if choices.crop else None
    elif crop and (not is_known or inherits_crop(published, layout.arguments["num_classes"])):
        cause = (
            "The head is new, so the config's crop is that of pretraining"
            if is_known
            else "No file gives a crop"
        )
        layout.notes.append(f"{cause}. The model sees the whole photo: see {option('crop')}.")
        crop = None
    mean, std = choices.mean or own.mean, choices.std or own.std
    if min(std) <= 0:
        raise UnsupportedModel(f"The config's std is {std}; give one above 0 with {option('std')}.")
    resample = choices.resample or own.resample
    layout.preprocessing = replace(own, mean=mean, std=std, crop=crop, resample=resample)
    if is_known:
        return ()
    if not choices.resample:
        layout.notes.append(
            f"No file gives the filter, so {resample} is assumed: see {option('resample')}."
        )
    is_sized = choices.input_size or config.keys() & {"image_size", "pretrained_cfg"}
    if layout.patch and not is_sized:
        layout.notes.append(
            f"The weights fit an input of {own.size[0]} x {own.size[1]}, which is assumed: "
            f"see {option('input_size')}."
        )
    needed = [] if layout.knows_levels else ["mean", "std"]
    needed += [] if is_sized or layout.patch else ["input_size"]
    return tuple(name for name in needed if getattr(choices, name) is None)


def _describe(name: str, checkpoint: Checkpoint, layout: Layout, choices: Choices) -> ModelSpec:
    network = empty_network(layout.architecture, **layout.arguments)
    is_vit, own = anatomy.can_split(network), layout.preprocessing
    labels, notes = choose_labels(network.num_classes, choices.labels, checkpoint.config)
    fields: dict[str, Any] = {
        "input_size": own.size[0],
        "input_width": None if own.size[0] == own.size[1] else own.size[1],
        "resample": own.resample,
        "patch_size": network.patch_embed.patch_size[0] if is_vit else 1,
        "block": vit_block(len(network.blocks), choices.block) if is_vit else 0,
    }
    spec = ModelSpec(
        name=name,
        architecture=layout.architecture,
        architecture_args=json.loads(json.dumps(layout.arguments)),  # as they will be read
        family="vit" if is_vit else _family(layout, network),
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
    layout.notes += notes
    return spec


def _family(layout: Layout, network: nn.Module) -> str:
    return type(network).__name__ if layout.module is None else f"recorded {layout.architecture}"


def vit_block(depth: int, chosen: int | None) -> int:
    """Return the chosen block of a plain ViT, or the default one."""
    if depth < 2:
        raise UnsupportedModel("The model has one block, and concepts need two; use a deeper one.")
    if chosen is not None and not 1 <= chosen < depth:
        raise NoSuchBlock(f"The block is {chosen}; this model offers 1 to {depth - 1}.")
    return chosen or default_block(depth)


def _cut(
    spec: ModelSpec, network: Any, layout: Layout, block: int | None
) -> tuple[ModelSpec, float | None]:
    """As `_check`, for a network that is no plain ViT."""
    spec = spec.model_copy(update={"fingerprint": fingerprint(network)})
    try:
        return with_stage(spec, network, block)
    except CannotCut as cause:
        zeros = torch.zeros(1, 3, *spec.size)
        last = network.forward_features(zeros) if layout.module is None else None
        if last is None or last.ndim != 4 or not spec.has_head:
            raise UnsupportedModel(
                f"{spec.architecture} {cause}, so nothing can explain it; use a plain ViT, or a "
                "network with feature maps, such as a ResNet, ConvNeXt, EfficientNet or Swin."
            ) from cause
        layout.notes.append(f"It has no concepts, since it {cause}. The other methods work.")
        return spec.model_copy(update={"patch_size": spec.input_size // last.shape[2]}), None


def _check(spec: ModelSpec, network: Any) -> tuple[ModelSpec, float | None]:
    """Run a plain ViT, and complete its description with what only a run shows."""
    plain = Backbone(network, spec.mean, spec.std, plain_vit=False)
    images = torch.stack([plain.normalise(pixels) for pixels in seeded_pixels(1, spec.size)])
    expected = by_autograd(network, images, spec.block)
    vit = SplitViT(anatomy.simplified(network), spec.mean, spec.std)
    if not (error := disagreement(vit, images, spec.block, expected)) <= TOLERANCE:
        raise UnsupportedModel(
            f"tokencx's pass through this model differs from plain autograd by {error:.1e}, over "
            f"the limit of {TOLERANCE:.0e}, so it was not added; please report the architecture."
        )
    found = {"fast_path": anatomy.is_plain(network), "fingerprint": fingerprint(network)}
    return spec.model_copy(update=found), error
