"""A model's own preprocessing, as timm and transformers write it down."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import timm
from PIL import Image

from tokencx_core.catalog import IMAGENET, Crop
from tokencx_core.errors import option

Size = tuple[int, int]  # height, width
Triple = tuple[float, float, float]

CLIP: dict[str, Any] = {
    "size": {"shortest_edge": 224},
    "do_center_crop": True,
    "resample": 3,
    "image_mean": (0.48145466, 0.4578275, 0.40821073),
    "image_std": (0.26862954, 0.26130258, 0.27577711),
}
_BY_256 = {"size": {"shortest_edge": 256}, "do_center_crop": True}
# Of transformers' image processors. Each lists where it differs from the first.
_CLASS_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {
        "do_resize": True,
        "size": 224,
        "resample": 2,
        "do_center_crop": False,
        "crop_size": 224,
        "do_rescale": True,
        "rescale_factor": 1 / 255,
        "do_normalize": True,
        "image_mean": 0.5,
        "image_std": 0.5,
    },
    "DeiT": {"size": 256, "do_center_crop": True, "resample": 3},
    "Beit": {"resample": 3},
    "Siglip": {"size": {"height": 224, "width": 224}, "resample": 3},
    "Bit": CLIP,
    "CLIP": CLIP,
    "ConvNext": {"size": {"shortest_edge": 384}, "crop_pct": 0.875, "resample": 3},
    "EfficientNet": {"size": 346, "crop_size": 289, "resample": 3, "include_top": True},
    "MobileNetV1": _BY_256,
    "MobileNetV2": _BY_256,
    "MobileViT": {
        "size": {"shortest_edge": 224},
        "do_center_crop": True,
        "crop_size": 256,
        "resample": 3,
        "do_normalize": False,
        "do_flip_channel_order": True,
    },
}
_BY_EDGE = "Bit", "CLIP", "Siglip", "ConvNext", "Mobile"  # they read one number so
_PROCESSOR_OF = {
    **dict.fromkeys(("dinov2", "dinov2_with_registers"), "Bit"),
    **dict.fromkeys(("resnet", "regnet", "convnext", "convnextv2"), "ConvNext"),
    **dict.fromkeys(("mobilenet_v1", "mobilenet_v2"), "MobileNetV2"),
    **dict.fromkeys(("mobilevit", "mobilevitv2"), "MobileViT"),
    "deit": "DeiT",
    "efficientnet": "EfficientNet",
    "clip": "CLIP",
    "siglip": "Siglip",
}
_READ = re.compile(
    "|".join(_CLASS_DEFAULTS["ViT"])
    + r"|_.*|.*_(type|class|labels|format)|do_convert_rgb|crop_pct|include_top|rescale_offset"
    + "|default_to_square|device|return_tensors|disable_grouping"
)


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


def imagenet(size: Size, resample: str, fraction: float = 0.875) -> Preprocessing:
    """What most classifiers of ImageNet were measured with."""
    return Preprocessing(size, crop=centre_crop(size, fraction), resample=resample, **IMAGENET)


def from_timm(config: Mapping[str, Any], size: Size) -> tuple[Preprocessing, list[str]]:
    """config: a `pretrained_cfg`. The notes say what tokencx does in another way."""
    mode, fraction = config.get("crop_mode") or "center", config.get("crop_pct") or 0.875
    crop = centre_crop(size, min(fraction, 1), keep_proportions=mode == "center")
    resample = config.get("interpolation") or "bicubic"
    found = Preprocessing(
        size,
        triple(config.get("mean", IMAGENET["mean"])),
        triple(config.get("std", IMAGENET["std"])),
        None if mode == "border" else crop,
        "bicubic" if resample == "random" else resample,
    )
    pads = {"crop_mode": mode == "border", "crop_pct": fraction > 1}
    return found, _not_followed([name for name, does in pads.items() if does])


def inherits_crop(config: Mapping[str, Any], classes: int) -> bool:
    """Whether a `pretrained_cfg` only repeats the crop of weights whose head has been replaced."""
    name = ".".join(filter(None, (config.get("architecture"), config.get("tag"))))
    try:
        published = timm.get_pretrained_cfg(name)
    except RuntimeError:  # timm does not know the tag
        return False
    is_replaced = published is not None and classes not in (0, published.num_classes)
    return is_replaced and config.get("crop_pct") == getattr(published, "crop_pct", None)


def from_transformers(
    config: Mapping[str, Any], native: Size, model_type: str | None = None
) -> tuple[Preprocessing, list[str]]:
    """config: that of an image processor. What it leaves out is as its class has it.

    `native` is the model's own input size. The notes say what tokencx does in another way.
    """
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(named or ""))
    kind, notes = kind or _PROCESSOR_OF.get(str(model_type), "ViT"), []
    if kind not in _CLASS_DEFAULTS:
        notes.append(
            f"tokencx does not know {named}, so it reads that config as a ViTImageProcessor's: "
            f"see {option('mean')}, {option('std')} and {option('crop')}."
        )
    given = {name: value for name, value in config.items() if value is not None}
    fields = _CLASS_DEFAULTS["ViT"] | _CLASS_DEFAULTS.get(kind, {}) | given
    size, crop, unread = _geometry(fields, kind, native)
    unread += [name for name, value in fields.items() if value and not _READ.fullmatch(name)]
    unread += ["crop_pct"] if "crop_pct" in given and kind != "ConvNext" else []
    mean, std = (triple(fields[name]) for name in ("image_mean", "image_std"))
    centre, spread = (mean, std) if fields["do_normalize"] else (triple(0), triple(1))
    if kind == "EfficientNet" and fields["do_rescale"] and fields.get("rescale_offset"):
        centre = triple([value + 1 for value in centre])
    if kind == "EfficientNet" and fields["include_top"]:  # it divides once more
        spread = triple([first * second for first, second in zip(spread, std, strict=True)])
    # (x f - mean) / std, with x up to 255, is written for x / 255.
    scale = 255 * (fields["rescale_factor"] if fields["do_rescale"] else 1)
    resample = Image.Resampling(fields["resample"]).name.lower()
    found = Preprocessing(size, triple(centre, scale), triple(spread, scale), crop, resample)
    return found, notes + _not_followed(unread)


def _geometry(
    fields: Mapping[str, Any], kind: str, native: Size
) -> tuple[Size, Crop | None, list[str]]:
    """The input's size, its crop, and the fields that neither can follow."""
    given, unread = fields["size"], []
    if isinstance(given, int) and kind.startswith(_BY_EDGE):
        given = {"shortest_edge": given}
    if isinstance(given, dict):
        given = {name: value for name, value in given.items() if value}
        unread += sorted(given.keys() - {"shortest_edge", "height", "width"})
        given = given if given.keys() & {"shortest_edge", "height"} else native
    edge = given.get("shortest_edge") if isinstance(given, dict) else None
    size = resize = pair(edge or given)
    if edge and kind == "ConvNext":
        resize, edge = (pair(int(edge / fields["crop_pct"])), edge) if edge < 384 else (size, None)
    elif edge and not fields["do_center_crop"]:  # the model would get photos of any proportions
        unread.append("shortest_edge without a crop")
    if fields["do_center_crop"]:
        size = pair(fields["crop_size"])
    if not fields["do_resize"]:
        return size if fields["do_center_crop"] else native, None, [*unread, "do_resize"]
    if size[0] > resize[0] or size[1] > resize[1]:
        unread.append("crop_size")
    crops = edge or size != resize
    return size, Crop(resize=resize, keep_proportions=bool(edge)) if crops else None, unread


def _not_followed(fields: list[str]) -> list[str]:
    if not fields:
        return []
    return [
        f"tokencx cannot follow the preprocessing's {', '.join(fields)}, so the model sees photos "
        f"only as shown: see {option('input_size')} and {option('crop')}."
    ]


def pair(value: Any) -> Size:
    if isinstance(value, dict):
        value = value["height"], value["width"]
    height, width = (value, value) if isinstance(value, int) else value
    return int(height), int(width)


def triple(value: Any, scale: float = 1) -> Triple:
    values = [value] if isinstance(value, int | float) else list(value)
    red, green, blue = (round(v / scale, 9) for v in (values * 3 if len(values) == 1 else values))
    return red, green, blue
