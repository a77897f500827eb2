"""The images that a notebook holds, as files' bytes: one or a batch, and tensors too."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokencx.client.inputs import file_bytes
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import NotAnImage

_OVERSHOOT = 0.02  # a bicubic resize of a tensor passes black and white at sharp edges
_MOST_OUTSIDE = 0.02  # of the values


class Given(NamedTuple):
    data: bytes
    is_input: bool  # it was preprocessed already, so nothing more may be cut off


def is_batch(images: Any) -> bool:
    if hasattr(images, "ndim"):
        return bool(images.ndim == 4)
    one = str, os.PathLike, bytes, bytearray, memoryview, Image.Image, io.IOBase
    return isinstance(images, Iterable) and not isinstance(images, one)


def each_of(images: Any) -> Iterator[Any]:
    if isinstance(images, Mapping):  # as a processor of transformers returns it
        images = images.get("pixel_values", [images])
    return iter(images if is_batch(images) else [images])


def given(image: Any, spec: ModelSpec) -> Given:
    """A tensor has its channels first, and an array has them last, unless only the other fits."""
    is_tensor = hasattr(image, "detach")
    if is_tensor:
        image = (image[None] if image.ndim == 2 else image).detach().cpu()
        image = (image.float() if image.is_floating_point() else image).numpy()
    if not isinstance(image, np.ndarray):
        return Given(file_bytes(image), False)
    if image.ndim == 3 and image.shape[0] in (1, 3, 4):
        is_tensor |= image.shape[2] not in (1, 3, 4)
        image = image.transpose(1, 2, 0) if is_tensor else image
    if not (is_tensor and image.dtype.kind == "f" and image.size and image.ndim == 3):
        return Given(file_bytes(image), False)
    return Given(file_bytes(_as_photo(image, spec)), image.shape[:2] == spec.size)


def _as_photo(values: NDArray[Any], spec: ModelSpec) -> NDArray[Any]:
    """[height, width, channels], normalised or not -> from 0 to 1."""
    if values.shape[2] not in (1, 3):
        return values
    plain: NDArray[Any] = values * np.array(spec.std) + np.array(spec.mean)
    # A bright photo stays within 0 to 1 when it is normalised, but then lies on the 256 levels.
    if _is_photo(values) and not _is_on_levels(plain):
        return values.clip(0, 1)
    if _is_photo(plain):
        return plain.clip(0, 1)
    raise NotAnImage(
        f"A tensor with values from {values.min():.3g} to {values.max():.3g} is neither a photo "
        f"from 0 to 1, nor one that was normalised with the mean {spec.mean} and the std "
        f"{spec.std}. Pass the photo itself, or the `mean` and `std` that the model was trained on."
    )


def _is_photo(values: NDArray[Any]) -> bool:
    outside = abs(values - 0.5) > 0.5 + _OVERSHOOT
    return bool(np.isfinite(values).all() and outside.mean() <= _MOST_OUTSIDE)


def _is_on_levels(values: NDArray[Any]) -> bool:
    levels = values * 255
    return bool(np.ptp(levels, axis=(0, 1)).any() and abs(levels - levels.round()).max() < 0.01)
