"""A model's own preprocessing, as timm and transformers write it down."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from tokencx_core.catalog import IMAGENET, Crop

Size = tuple[int, int]  # height, width
Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Preprocessing:
    size: Size
    mean: Triple = (0.5, 0.5, 0.5)
    std: Triple = (0.5, 0.5, 0.5)
    crop: Crop | None = None
    resample: str = "bicubic"

    def at(self, size: Size) -> "Preprocessing":
        """For another input size, with the same fraction cropped."""
        crop = self.crop
        if crop and size != self.size:
            tall, wide = (crop.resize[at] * size[at] // self.size[at] for at in (0, 1))
            crop = crop.model_copy(update={"resize": (tall, wide)})
        return Preprocessing(size, self.mean, self.std, crop, self.resample)


def centre_crop(size: Size, fraction: float, *, keep_proportions: bool = True) -> Crop:
    tall, wide = (math.floor(side / fraction) for side in size)
    return Crop(resize=(tall, wide), keep_proportions=keep_proportions)


def from_timm(config: Mapping[str, Any], size: Size) -> Preprocessing:
    """config: a `pretrained_cfg`. Its mode "border" pads, which is read as no crop."""
    mode, fraction = config.get("crop_mode") or "center", min(config.get("crop_pct") or 0.875, 1)
    crop = centre_crop(size, fraction, keep_proportions=mode == "center")
    resample = config.get("interpolation") or "bicubic"
    return Preprocessing(
        size,
        triple(config.get("mean", IMAGENET["mean"])),
        triple(config.get("std", IMAGENET["std"])),
        None if mode == "border" else crop,
        "bicubic" if resample == "random" else resample,
    )


def from_transformers(config: Mapping[str, Any], native: Size) -> Preprocessing:
    """config: a `preprocessor_config.json`."""
    kind = config.get("image_processor_type") or config.get("feature_extractor_type") or ""
    given = config.get("size", native)
    if isinstance(given, int) and kind.startswith(("Bit", "CLIP")):
        given = {"shortest_edge": given}
    by_edge = isinstance(given, dict) and given.get("shortest_edge")
    size = resize = pair(by_edge or given)
    if config.get("do_center_crop", kind.startswith(("Bit", "CLIP", "DeiT"))):
        size = pair(config.get("crop_size") or 224)
    crops = config.get("do_resize", True) and (by_edge or size != resize)
    # (x f - mean) / std, with x up to 255, is written for x / 255.
    scale = 255 * (config.get("rescale_factor", 1 / 255) if config.get("do_rescale", True) else 1)
    mean, std = config.get("image_mean", 0.5), config.get("image_std", 0.5)
    if not config.get("do_normalize", True):
        mean, std = 0, 1
    return Preprocessing(
        size,
        triple(mean, scale),
        triple(std, scale),
        Crop(resize=resize, keep_proportions=bool(by_edge)) if crops else None,
        Image.Resampling(config.get("resample", Image.Resampling.BILINEAR)).name.lower(),
    )


def pair(value: Any) -> Size:
    if isinstance(value, dict):
        value = value["height"], value["width"]
    height, width = (value, value) if isinstance(value, int) else value
    return int(height), int(width)


def triple(value: Any, scale: float = 1) -> Triple:
    values = [value] if isinstance(value, int | float) else list(value)
    red, green, blue = (round(v / scale, 9) for v in (values * 3 if len(values) == 1 else values))
    return red, green, blue
