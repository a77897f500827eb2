"""The models that tokencx knows, as data. Nothing here loads weights."""

import hashlib
import math
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from tokencx_core.classes import ClassList, both_sides, imagenet_classes, named_classes
from tokencx_core.errors import InvalidSetting, UnknownModel

# Model and bank names become folder names.
NAME_PATTERN = r"[A-Za-z0-9][A-Za-z0-9._-]{0,63}"

# How outputs become probabilities. A sigmoid judges each alone, and a regression has none.
Activation = Literal["softmax", "sigmoid", "regression"]


class View(NamedTuple):
    """The part of an upright photo that a model sees, in pixels. Every map covers it exactly."""

    x0: float
    y0: float
    x1: float
    y1: float


class Crop(BaseModel):
    """The input is cut from the middle of the photo, after that was resized to `resize`."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    resize: tuple[float, float]  # height, width
    keep_proportions: bool  # True: resized to the smallest size that covers `resize`


class Stage(BaseModel):
    """The feature map that holds the evidence, in a network that is no plain ViT."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    layer: str  # the module at which `ModelSpec.block` ends
    grid: tuple[int, int]  # rows, columns


def _is_none(value: object) -> bool:
    return value is None


class ModelSpec(BaseModel):
    """A model's description, and the format of `$TOKENCX_HOME/models/<name>/model.json`.

    A field that was added later is written only where it is set. So the `digest` of an older
    model stays as it was, and an older reader refuses a model that it would misread.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    format_version: Literal[1] = 1
    name: str
    architecture: str  # a timm name
    family: str = "vit"  # "vit" is timm's plain ViT or DeiT; any other word is any other network
    fast_path: bool = True  # False: a ViT with a block or a pooling that takes the general path
    architecture_args: dict[str, Any] = {}
    repository: str | None = None  # on the hub; None: `model.safetensors` beside `model.json`
    revision: str | None = None
    layout: Literal["timm", "transformers"] = "timm"
    fingerprint: str | None = None  # of the weights, where it is known before they are loaded
    bare_fingerprint: str | None = None  # what it was before `models probe` added the head
    source: str | None = None  # what `models add` read
    labels: tuple[str, ...] | None = Field(None, repr=False)  # None: ImageNet's; empty: no head
    input_size: int  # the height
    input_width: int | None = None  # None: as the height
    crop: Crop | None = None  # None: the whole photo is resized to the input
    resample: Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"] = "bicubic"
    patch_size: int  # outside the plain ViTs, the stride of `stage` or of the last feature map
    channels: int  # there
    block: int  # the evidence block of new banks, counted from 1; 0: it has no concepts
    stage: Stage | None = Field(None, exclude_if=_is_none)
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
    published_id: str | None = None  # `model_id` in the published banks, if it has one
    head: Activation | None = Field(None, exclude_if=_is_none)  # None: see `activation`
    # How many bits of a 16-bit photo's samples are in use. None: as each file says or suggests.
    bit_depth: int | None = Field(None, ge=8, le=16, exclude_if=_is_none)

    @property
    def plain_vit(self) -> bool:
        return self.family == "vit"

    @property
    def has_concepts(self) -> bool:
        """False for a network that cannot be cut, or whose feature map was never chosen."""
        return self.plain_vit or self.stage is not None

    @property
    def digest(self) -> str:
        """Changes when the model is probed, replaced or given another activation."""
        return self._digest

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        copy = super().model_copy(update=update, deep=deep)
        for remembered in ("_digest", "_classes"):
            vars(copy).pop(remembered, None)
        return copy

    @cached_property
    def _digest(self) -> str:
        """Computed once, since every request needs it and a model may have 20,000 labels."""
        # Stored jobs and folder runs hold the digest that this model had with the bicubic filter.
        stored = self.model_copy(update={"resample": "bicubic"})
        described = stored if self.name == "vit_b16_orig" else self
        return hashlib.sha256(described.model_dump_json().encode()).hexdigest()[:16]

    @property
    def grid(self) -> tuple[int, int]:
        if self.stage:
            return self.stage.grid
        height, width = self.size
        return height // self.patch_size, width // self.patch_size

    @property
    def size(self) -> tuple[int, int]:
        """The input's height and width."""
        return self.input_size, self.input_width or self.input_size

    @property
    def photo_side(self) -> int:
        """The `at_least` to decode a photo with."""
        return math.ceil(max(self.crop.resize if self.crop else self.size))

    @property
    def has_head(self) -> bool:
        return self.labels != ()

    @property
    def outputs(self) -> int:
        """How many the stored head has. One logit may have a label for each of its sides."""
        if self.labels is None:
            return len(imagenet_classes())
        return 1 if self.architecture_args.get("num_classes") == 1 else len(self.labels)

    @property
    def activation(self) -> Activation:
        return self.head or ("sigmoid" if self.outputs == 1 else "softmax")

    @property
    def multi_label(self) -> bool:
        return self.activation == "sigmoid" and self.outputs > 1

    @property
    def sides(self) -> tuple[int, int] | None:
        """The sign that each of a one-logit model's two classes gives the logit; else None.

        Two labels name the targets 0 and 1 of training. A single one names the high side.
        """
        if self.outputs != 1 or self.activation != "sigmoid" or not self.labels:
            return None
        return (1, -1) if len(self.labels) == 1 else (-1, 1)

    @property
    def classes(self) -> ClassList:
        return self._classes

    @cached_property
    def _classes(self) -> ClassList:
        if self.labels is None:
            return imagenet_classes()
        return both_sides(self.labels[0]) if self.sides == (1, -1) else named_classes(self.labels)

    @property
    def class_labels(self) -> tuple[str, ...] | None:
        """As `labels`, with one for each of `classes`."""
        if self.labels and self.sides == (1, -1):
            return self.labels[0], self.classes[1].label
        return self.labels

    def resized(self, width: int, height: int) -> tuple[int, int]:
        """The width and height that a photo has before the input is cut from it."""
        if self.crop is None:
            return self.size[::-1]
        tall, wide = self.crop.resize
        if self.crop.keep_proportions:
            by_width = wide * height >= tall * width
            wide, tall = (
                (wide, wide * height / width) if by_width else (tall * width / height, tall)
            )
        return max(int(wide), self.size[1]), max(int(tall), self.size[0])

    def view(self, width: int, height: int) -> View:
        """What the model sees of a photo of this size."""
        (wide, tall), (rows, columns) = self.resized(width, height), self.size
        left, top = (wide - columns) // 2, (tall - rows) // 2
        return View(
            left * width / wide,
            top * height / tall,
            (left + columns) * width / wide,
            (top + rows) * height / tall,
        )


_BASE_16: dict[str, Any] = {"input_size": 224, "patch_size": 16, "channels": 768, "block": 9}
IMAGENET: dict[str, Any] = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def _backbone(
    name: str, family: str, weights: str, block: int, layer: str, channels: int, **rest: Any
) -> ModelSpec:
    fields = {"input_size": 224, "patch_size": 16, **IMAGENET, **rest}
    side = fields["input_size"] // fields["patch_size"]
    return ModelSpec(
        name=name,
        family=family,
        architecture=weights.partition(".")[0],
        repository=f"timm/{weights}",
        channels=channels,
        block=block,
        stage=Stage(layer=layer, grid=(side, side)),
        **fields,
    )


BUILT_IN = {
    spec.name: spec
    for spec in (
        ModelSpec(
            name="vit_b16",
            architecture="vit_base_patch16_224",
            repository="timm/vit_base_patch16_224.augreg2_in21k_ft_in1k",
            published_id="vit",
            **_BASE_16,
        ),
        ModelSpec(
            name="deit_b16_distilled",
            architecture="deit_base_distilled_patch16_224",
            repository="timm/deit_base_distilled_patch16_224.fb_in1k",
            published_id="deit_distilled",
            **IMAGENET,
            **_BASE_16,
        ),
        ModelSpec(
            name="vit_b16_orig",
            architecture="vit_base_patch16_224",
            repository="google/vit-base-patch16-224",
            revision="3f49326eb077187dfe1c2a2bb15fbd74e6ab91e3",
            layout="transformers",
            resample="bilinear",
            fingerprint="d9603478613816fdc0e32c88c254fd7c674c80fe692952a70197980f96dd3554",
            **_BASE_16,
        ),
        _backbone(
            "resnet18",
            "ResNet",
            "resnet18.a1_in1k",
            8,
            "layer3.1",
            256,
            revision="491b427b45c94c7fb0e78b5474cc919aff584bbf",
        ),
        _backbone(
            "resnet50",
            "ResNet",
            "resnet50.a1_in1k",
            15,
            "layer3.5",
            1024,
            revision="767268603ca0cb0bfe326fa87277f19c419566ef",
        ),
        _backbone(
            "swin_b",
            "Swin",
            "swin_base_patch4_window7_224.ms_in22k_ft_in1k",
            22,
            "layers.2.blocks.17",
            512,
        ),
        _backbone("pvt_v2_b2", "PVT", "pvt_v2_b2.in1k", 16, "stages.2", 320),
        _backbone(
            "maxvit_small", "MaxViT", "maxvit_small_tf_224.in1k", 10, "stages.2.blocks.4", 384
        ),
        _backbone(
            "mobilevitv2_100",
            "MobileViT",
            "mobilevitv2_100.cvnets_in1k",
            11,
            "stages.3.1.conv_proj",
            384,
            input_size=256,
            mean=(0, 0, 0),
            std=(1, 1, 1),
        ),
        _backbone(
            "efficientvit_b1",
            "EfficientViT",
            "efficientvit_b1.r224_in1k",
            7,
            "stages.2.blocks.3",
            128,
        ),
        _backbone(
            "efficientvit_b2",
            "EfficientViT",
            "efficientvit_b2.r224_in1k",
            8,
            "stages.2.blocks.4",
            192,
        ),
    )
}


def model_folder(home: Path, name: str) -> Path:
    return home / "models" / name


def model_names(home: Path) -> list[str]:
    local = sorted(path.parent.name for path in home.glob("models/[!.]*/model.json"))
    return list(dict.fromkeys([*BUILT_IN, *local]))


def find_model(home: Path, name: str) -> ModelSpec:
    if name in BUILT_IN:
        return BUILT_IN[name]
    path = model_folder(home, name) / "model.json"
    if not re.fullmatch(NAME_PATTERN, name) or not path.is_file():
        known = ", ".join(model_names(home))
        raise UnknownModel(f"There is no model {name[:80]!r}; use one of {known}.")
    try:
        return ModelSpec.model_validate_json(path.read_text("utf-8-sig"))
    except (ValidationError, UnicodeError, OSError) as error:
        cause = " ".join(str(error).split())[:200]
        raise InvalidSetting(f"The model.json of {name!r} is not valid: {cause}") from None
