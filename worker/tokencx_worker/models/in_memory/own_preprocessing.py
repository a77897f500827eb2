"""The preprocessing that a module of timm or transformers brings along."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

from timm.data.config import resolve_data_config
from timm.data.transforms_factory import create_transform
from torch import nn

from tokencx_core.errors import option
from tokencx_worker.engine.networks.hooks import exclusive_pass
from tokencx_worker.models.configs import read_json
from tokencx_worker.models.importers.state_dict import NORMALISING
from tokencx_worker.models.importers.vits import is_classifier
from tokencx_worker.models.in_memory.state import cache_of
from tokencx_worker.models.modules import config_of, part_with, source_folder
from tokencx_worker.models.preprocessing import (
    Preprocessing,
    from_timm,
    from_transformers,
    inherits_crop,
    pair,
)
from tokencx_worker.models.sources import preprocessor_in


class OwnPreprocessing(NamedTuple):
    """What a module's config says. All fields are empty if it has none.

    Attributes:
        settings: The size, the normalization and the crop.
        transform: The library's own transform, where `settings` cannot express it.
        doubt: Why the model may have been trained otherwise, as a sentence for the user.
    """

    settings: Preprocessing | None = None
    transform: Callable[..., Any] | None = None
    doubt: str | None = None


def own_preprocessing(module: nn.Module) -> OwnPreprocessing:
    """Read the module's config. A model whose head was replaced does not inherit its crop."""
    with exclusive_pass():
        cache = cache_of(module)
    if (found := cache.findings.get(OwnPreprocessing)) is None:
        cache.keep(OwnPreprocessing, found := _read(module))
    return found


def input_channels(module: nn.Module) -> int:
    """Return 1 if the module's first convolution takes grey images, and otherwise 3."""
    first = next((part for part in module.modules() if isinstance(part, nn.Conv2d)), None)
    return 1 if first is not None and first.in_channels == 1 else 3


def _read(module: nn.Module) -> OwnPreprocessing:
    if _may_normalise(module):
        return OwnPreprocessing()
    config, transform = config_of(module), None
    if published := config.get("pretrained_cfg"):
        inner = part_with(module, "pretrained_cfg")
        if "input_size" not in published:
            return OwnPreprocessing()
        settings, unfollowed = from_timm(published, pair(published["input_size"][-2:]))
        if unfollowed:
            transform = create_transform(**resolve_data_config(pretrained_cfg=published))
        has_new_head = inherits_crop(published, _classes(module, inner))
    elif (folder := source_folder(module)) and (processor := preprocessor_in(folder)):
        inner, native = part_with(module, "base_model_prefix"), config.get("image_size") or 224
        settings, unfollowed = from_transformers(processor, pair(native), config.get("model_type"))
        if unfollowed:
            from transformers import AutoImageProcessor

            transform = AutoImageProcessor.from_pretrained(folder)
        saved = read_json(folder / "config.json")
        has_same_head = is_classifier(saved) and _count(saved) == _count(config)
        has_new_head = is_classifier(config) and not has_same_head
    else:
        return OwnPreprocessing()
    if input_channels(module) == 1 and len({*settings.mean}) + len({*settings.std}) > 2:
        return OwnPreprocessing()
    cause = None
    if has_new_head:
        settings, transform = replace(settings, crop=None), None if settings.crop else transform
        cause = "has a new head, so its config describes only its pretraining"
    elif inner is not module and not hasattr(module, "peft_config"):
        cause = "has no config of its own, only the network inside it has"
    doubt = cause and (
        f"{type(module).__name__} {cause}. It is given "
        f"{'the center of the photo' if settings.crop else 'the whole photo'} at "
        f"{settings.size[0]} x {settings.size[1]} pixels, with the mean {settings.mean} and the "
        f"std {settings.std}. If it was trained otherwise, give {option('transform')}."
    )
    return OwnPreprocessing(settings, transform, doubt)


def _count(config: dict[str, Any]) -> int:
    return len(config.get("id2label") or range(2))  # transformers leaves its default out


def _classes(module: nn.Module, inner: nn.Module) -> int:
    """Return the outputs of the last layer. `num_classes` misses a head that was assigned."""
    head = inner.get_classifier() if module is inner else module  # type: ignore[operator]
    heads = nn.ModuleList(head) if isinstance(head, tuple) else head
    layers = [part for part in heads.modules() if isinstance(part, nn.Linear | nn.Conv2d)]
    return len(layers[-1].weight) if layers else 0


def _may_normalise(module: nn.Module) -> bool:
    """Whether any part keeps a mean and a std, as torchvision's `Normalize` does."""
    names = ([*vars(part), *part._buffers.keys()] for part in module.modules())
    return any(
        sum(name.endswith(("mean", "std")) and bool(NORMALISING.search(name)) for name in own) == 2
        for own in names
    )
