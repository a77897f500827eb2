"""The forms that an image has in Python: files, PIL images, arrays, tensors, datasets, loaders."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from tokencx.client.inputs import file_bytes, image_of_array
from tokencx_core.errors import DamagedImage, InvalidOption, NotAnImage
from tokencx_core.images import Photo, colour, decode

_IMAGE_KEYS = "pixel_values", "image", "img"
_ONE_IMAGE = str, os.PathLike, bytes, bytearray, memoryview, Image.Image, io.IOBase
_OVERSHOOT = 0.02  # a bicubic resize of a tensor passes black and white at sharp edges
_DARKEST_PHOTO = 16  # no normalization of the usual kind makes a value as large as this


class Item(NamedTuple):
    """An image of a dataset, and the rest of its row: a tuple, or a mapping by column."""

    image: Any
    rest: Any = ()


def is_batch(images: Any) -> bool:
    """Whether the argument holds any number of images, rather than being one."""
    if isinstance(images, Tensor | np.ndarray):
        return bool(images.ndim == 4)
    if isinstance(images, Mapping):
        return is_batch(item_of(images).image)
    return not isinstance(images, _ONE_IMAGE) and (
        isinstance(images, Iterable) or is_indexed(images)
    )


def is_indexed(dataset: Any) -> bool:
    """Whether it is a map-style dataset, whose items can be asked for in any order."""
    has_index = hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__")
    return has_index and not isinstance(dataset, IterableDataset | Mapping)


def items_of(images: Any) -> Iterator[Item]:
    """Yield each image as the user's own loop would get it. A loader's batches are taken apart."""
    if isinstance(images, Mapping):  # as a processor of transformers returns it
        yield from _rows(images)
    elif not is_batch(images):
        yield Item(images)
    elif isinstance(images, tuple | list) and len(images) == 2 and _is_labelled_batch(images):
        yield from _rows(images)
    elif is_indexed(images):
        yield from (row for at in range(len(images)) for row in _rows(images[at]))
    else:
        is_collated = isinstance(images, DataLoader) and images.batch_sampler is not None
        for batch in images:
            yield from _rows(batch, is_collated=is_collated)


def item_of(row: Any) -> Item:
    """Split a dataset's row into its image and the rest."""
    if isinstance(row, Mapping):
        if (key := next((key for key in _IMAGE_KEYS if key in row), None)) is None:
            raise InvalidOption(f"An item has the keys {[*row]}; call the photo 'image'.")
        return Item(row[key], {name: row[name] for name in row if name not in _IMAGE_KEYS})
    return Item(row[0], tuple(row[1:])) if isinstance(row, tuple | list) and row else Item(row)


def _is_labelled_batch(pair: Any) -> bool:
    return is_batch(pair[0]) and isinstance(pair[1], Tensor) and pair[1].ndim < 3


def _rows(batch: Any, *, is_collated: bool = False) -> Iterator[Item]:
    images, rest = item_of(batch)
    if is_collated and (isinstance(images, Mapping) or not _holds_images(images)):
        yield from map(item_of, batch)  # the loader's collate_fn leaves its rows as they are
    elif is_collated or is_batch(images):
        for at, image in enumerate(images):
            yield Item(image, _row(rest, at, len(images)))
    else:
        yield Item(images, rest)


def _holds_images(batch: Any) -> bool:
    if isinstance(batch, tuple | list):
        return all(type(each) is type(batch[0]) and np.ndim(each) != 1 for each in batch)
    return isinstance(batch, Tensor | np.ndarray)


def _row(columns: Any, at: int, count: int) -> Any:
    def cell(column: Any) -> Any:
        return column[at] if is_indexed(column) and np.shape(column)[:1] == (count,) else None

    if isinstance(columns, Mapping):
        return {name: cell(column) for name, column in columns.items()}
    return tuple(map(cell, columns))


def float_tensor(image: Any, *, is_input: bool | None) -> Tensor | None:
    """Return the image as [channels, height, width] if it is a float tensor, else None.

    A float array counts as one if its channels come first, or if `is_input` is true.
    """
    if isinstance(image, np.ndarray) and image.dtype.kind == "f":
        if _has_channels_first(image):
            image = torch.tensor(image)
        elif is_input:
            image = torch.tensor(np.atleast_3d(image)).permute(2, 0, 1)
    if not (isinstance(image, Tensor) and image.is_floating_point()):
        return None
    tensor = image.detach().as_subclass(Tensor).cpu().float()
    tensor = tensor[None] if tensor.ndim == 2 else tensor
    if tensor.ndim != 3 or len(tensor) not in (1, 3) or not tensor.numel():
        raise NotAnImage(
            f"A tensor of the shape {tuple(image.shape)} is not an image; give "
            "[channels, height, width] with one or three channels."
        )
    if not tensor.sum().isfinite():
        raise NotAnImage("The tensor holds nan or infinity; check the step that made it.")
    return tensor


def white_of(tensor: Tensor) -> int | None:
    """Return 1 or 255 if the values could be a photo's from 0 to that, and otherwise None."""
    low, high = map(float, tensor.aminmax())
    white = 1 if high < _DARKEST_PHOTO else 255
    return white if -_OVERSHOOT * white <= low and high <= (1 + _OVERSHOOT) * white else None


def photo_of(image: Any, max_pixels: int, at_least: int | None, bit_depth: int | None) -> Photo:
    """Return any form of a photo as upright 8-bit sRGB. Only a file's bytes are decoded."""
    if isinstance(image, Tensor):
        image = (image[None] if image.ndim == 2 else image).detach().cpu().numpy()
    if isinstance(image, np.ndarray):
        image = image_of_array(image.transpose(1, 2, 0) if _has_channels_first(image) else image)
    if not isinstance(image, Image.Image):
        data = file_bytes(image)
        return decode(data, max_pixels=max_pixels, at_least=at_least, bit_depth=bit_depth)
    warnings: list[str] = []
    try:
        upright = ImageOps.exif_transpose(image)
    except OSError as error:
        raise DamagedImage(f"The image cannot be decoded: {error}.") from None
    if upright.mode in ("YCbCr", "HSV", "RGBX", "PA", "RGBa"):
        upright = upright.convert("RGBA")
    upright = colour.to_8_bit(upright, warnings, colour.Depth(bit_depth))
    upright = colour.to_srgb(upright, image.info.get("icc_profile"), warnings)
    upright.info = {}
    return Photo(upright, *upright.size, tuple(warnings))


def _has_channels_first(array: np.ndarray[Any, Any]) -> bool:
    return array.ndim == 3 and array.shape[0] in (1, 3, 4) and array.shape[2] not in (1, 3, 4)
