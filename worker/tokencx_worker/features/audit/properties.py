"""Simple measurements of a photo's pixels and of its file, which need no model."""

import io
import math
from collections.abc import Sequence
from contextlib import suppress
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, avg_pool2d, interpolate

from tokencx_core.datasets import StoredImage
from tokencx_core.errors import DamagedImage, NotAnImage, NotFound
from tokencx_core.tasks import Pixels
from tokencx_worker.passes.reading import Decoded


class Property(NamedTuple):
    name: str
    low: str  # describes photos with a low value, after "they tend to be"
    high: str
    noticeable: float  # the smallest difference that is worth words


# `descriptions.colour_word` words these two together, since either alone can mislead.
COLOUR = (
    Property("colour temperature", "bluer", "less blue", 0.03),
    Property("tint", "less red", "redder", 0.03),
)
IMAGE_PROPERTIES = (
    Property("brightness", "darker", "brighter", 0.05),
    Property("contrast", "lower in contrast", "higher in contrast", 0.025),
    Property("saturation", "less colourful", "more colourful", 0.12),
    *COLOUR,
    Property("sharpness", "blurrier", "sharper", 0.2),
    Property("amount of texture", "smoother", "more textured", 0.2),
    Property("share of flat areas", "more textured", "smoother", 0.08),
    Property("brightness of the corners", "darker in the corners", "brighter in the corners", 0.08),
)
FILE_PROPERTIES = (
    Property("resolution", "lower in resolution", "higher in resolution", 0.1),
    Property("aspect ratio", "narrower", "wider", 0.05),
    Property("file size", "stored in fewer bytes per pixel", "stored in more bytes per pixel", 0.2),
    Property(
        "JPEG quality", "saved at a lower JPEG quality", "saved at a higher JPEG quality", 0.1
    ),
)
PROPERTIES = IMAGE_PROPERTIES + FILE_PROPERTIES

_SIDE, _SCALES = 224, 5
_FLAT = 0.004  # a Laplacian under one grey level
_TO_OPPONENT = torch.tensor([[0.299, 0.587, 0.114], [1, -1, 0], [0.5, 0.5, -1]]) / 255


def measure_pixels(photos: Sequence[Pixels]) -> tuple[Tensor, Tensor]:
    """Return each photo's `IMAGE_PROPERTIES`, and a vector of its colour and texture statistics."""
    pixels = torch.from_numpy(np.stack(photos)).float()
    image = (pixels @ _TO_OPPONENT.T).permute(0, 3, 1, 2).contiguous()
    if image.shape[2:] != (_SIDE, _SIDE):
        image = interpolate(image, (_SIDE, _SIDE), mode="bilinear", antialias=True)
    pyramid = [image]
    for _ in range(_SCALES - 1):
        pyramid.append(avg_pool2d(pyramid[-1], 2))
    # Colour has little detail at the finest scale, which is by far the dearest.
    textures = [_texture(image[:, :1]), *map(_texture, pyramid[1:])]
    small = pyramid[2]
    grey, colour = small[:, 0].flatten(1).clamp(0, 1), small[:, 1:].flatten(2)
    cells = adaptive_avg_pool2d(small[:, :1], 7)[:, 0]
    angles = torch.arange(8) * math.pi / 4
    hues = (torch.stack([angles.cos(), angles.sin()], dim=1) @ colour).relu().mean(dim=2)
    statistics = [
        *textures,
        adaptive_avg_pool2d(small[:, :1], 5).flatten(1),
        adaptive_avg_pool2d(small[:, 1:], 3).flatten(1),
        small.std(dim=(2, 3)),
        torch.stack([torch.histc(own, 10, 0, 1) / len(own) for own in grey]).sqrt(),
        hues.sqrt(),
    ]
    properties = [
        grey.mean(dim=1),
        grey.std(dim=1),
        colour.square().sum(dim=1).sqrt().mean(dim=1).sqrt(),
        colour[:, 1].mean(dim=1),
        colour[:, 0].mean(dim=1),
        textures[0][:, 1] - textures[2][:, 1],
        textures[1][:, 1],
        textures[0][:, 0],
        cells[:, ::6, ::6].mean(dim=(1, 2)) - cells[:, 1:6, 1:6].mean(dim=(1, 2)),
    ]
    return torch.stack(properties, dim=1), torch.cat(statistics, dim=1)


def measure_file(photo: Decoded) -> list[float]:
    """Return a photo's `FILE_PROPERTIES`. Those that it does not have are NaN."""
    (width, height), source = photo.size, photo.entry.source
    density = quality = math.nan
    if isinstance(source, StoredImage):
        with suppress(NotFound, NotAnImage, DamagedImage, OSError, ValueError):
            density = math.log(source.size() / (width * height))
            if file_format(photo.entry.name) == "JPEG":
                with Image.open(io.BytesIO(source.read()), formats=["JPEG"]) as image:
                    steps = getattr(image, "quantization", {}).get(0, [math.nan])
                    quality = -math.log(max(np.mean(steps), 1))
    return [math.log(width * height), math.log(width / height), density, quality]


def file_format(name: str) -> str:
    """Return the format that a file's name gives, such as "JPEG", or "" if it gives none."""
    suffix = PurePosixPath(name).suffix.lower()
    return Image.registered_extensions().get(suffix, suffix[1:].upper())


def _texture(image: Tensor) -> Tensor:
    """Return the share of flat pixels, then log mean and log RMS responses to a few filters.

    The first filter is the Laplacian of the brightness.
    """
    middle = image[..., 1:-1, 1:-1]
    right, below = image[..., 1:-1, 2:] - middle, image[..., 2:, 1:-1] - middle
    laplacian = right + below + image[..., 1:-1, :-2] + image[..., :-2, 1:-1] - 2 * middle
    diagonals = image[:, :1, 2:, 2:] - middle[:, :1], image[:, :1, 2:, :-2] - middle[:, :1]
    sizes = torch.cat([laplacian, right[:, :1], below[:, :1], *diagonals], dim=1).abs_().flatten(2)
    energies = torch.cat([sizes.mean(dim=2), sizes.norm(dim=2) / sizes.shape[2] ** 0.5], dim=1)
    flat = (sizes[:, :1] < _FLAT).float().mean(dim=2)
    return torch.cat([flat, (energies + _FLAT / 2).log()], dim=1)
