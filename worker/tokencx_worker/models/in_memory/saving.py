"""Converts a module for storing, so that the bank which was fitted in memory still fits it."""

import torch
from torch import Tensor, nn

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import UnsupportedModel
from tokencx_worker.engine.networks.cuts import find_cuts
from tokencx_worker.engine.networks.heads import give_both_sides
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.feature_maps import with_stage
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.loading import network_of
from tokencx_worker.models.modules import convert_module
from tokencx_worker.models.preprocessing import Preprocessing


def converted_like(
    name: str, module: nn.Module, model: LoadedModel, settings: Preprocessing
) -> tuple[ModelSpec, dict[str, Tensor]]:
    """Return the description and the weights of a stored model that answers as `model` does.

    Its evidence block is the one with the same activations, whatever number that has there.

    Args:
        name: The stored model's name.
        module: The user's module.
        model: That module as `load_module` gave it.
        settings: The stored model's preprocessing.
    """
    live = model.spec
    choices = Choices(
        labels=live.labels or None,
        activation=live.activation if live.has_head else None,
        input_size=settings.size,
        mean=settings.mean,
        std=settings.std,
        crop=0,
        resample=settings.resample,
    )
    converted = convert_module(name, module, choices)
    spec = converted.spec.model_copy(update={"crop": settings.crop, "bit_depth": live.bit_depth})
    network = network_of(spec, converted.weights)
    images = torch.stack([*map(model.backbone.normalise, seeded_pixels(1, spec.size))])
    # A module may run in half precision, and its copy always runs in float32.
    tolerance = (
        1e-3 if next(module.parameters()).element_size() > 2 and not images.is_cuda else 0.05
    )
    if live.has_concepts and spec.has_concepts:
        tokens = model.network.trunk(images, live.block).float().cpu()
        spec = _at_same_block(spec, network, images.cpu(), tokens, tolerance)
    if spec.sides:
        give_both_sides(network, spec.sides)
    if live.has_head and not is_close(
        network(images.cpu()), model.backbone.logits(images), tolerance
    ):
        raise UnsupportedModel(
            f"{live.name} cannot be stored, since its stored form would give other logits. Save "
            "the part of it that returns the logits, with any adapter merged."
        )
    return spec, converted.weights


def _at_same_block(
    spec: ModelSpec, network: nn.Module, images: Tensor, tokens: Tensor, tolerance: float
) -> ModelSpec:
    split: SplitNetwork
    if spec.plain_vit:
        split = SplitViT(network, spec.mean, spec.std)
    else:
        split = SplitStages(network, spec.mean, spec.std, find_cuts(network, spec.size), 0, 1)
    blocks = range(1, split.depth + (not spec.plain_vit))
    for block in sorted(blocks, key=lambda at: abs(at - spec.block)):
        if is_close(split.trunk(images, block), tokens, tolerance):
            if spec.plain_vit:
                return spec.model_copy(update={"block": block})
            return with_stage(spec, network, block)[0]
    raise UnsupportedModel(
        "The stored form of this model has no block that ends where its concepts are read; "
        "choose another with block=."
    )


def is_close(ours: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two tensors have one shape, and differ by at most this part of their norm."""
    expected = expected.cpu()
    return ours.shape == expected.shape and bool(
        (ours - expected).norm() <= tolerance * expected.norm()
    )
