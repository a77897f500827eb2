"""Whatever a caller holds, as the bytes of an image file."""

import io
import os
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from tokencx_core.errors import DamagedImage, NotAnImage, NotFound, TooLarge, WorkerDied
from tokencx_core.images.files import read_file

ImageInput = str | os.PathLike[str] | bytes | BinaryIO | Image.Image | NDArray[Any]

# What is one photo's own fault, and no reason to give up on the others.
PHOTO_ERRORS = NotFound, NotAnImage, DamagedImage, TooLarge, WorkerDied

_LOSSLESS_PIXELS = 16_000_000  # beyond this, a PNG can pass a server's default limit


def file_bytes(image: ImageInput) -> bytes:
    if isinstance(image, str | os.PathLike):
        return read_file(Path(image).expanduser(), None)
    if isinstance(image, bytes | bytearray | memoryview):
        return bytes(image)
    if isinstance(image, np.ndarray):
        return _encode(image_of_array(image))
    if isinstance(image, Image.Image):
        return _encode(image)
    if hasattr(image, "read"):
        return image.read()
    raise NotAnImage(
        f"A {type(image).__name__} is not an image; give a path, bytes, a PIL image or a numpy "
        "array (for a tensor: tensor.permute(1, 2, 0).numpy())."
    )


def image_of_array(array: NDArray[Any]) -> Image.Image:
    if array.ndim == 3 and array.shape[2] == 1:
        array = array[..., 0]
    if not array.size or not (array.ndim == 2 or (array.ndim == 3 and array.shape[2] in (3, 4))):
        raise NotAnImage(
            f"An array of shape {array.shape} is not an image; give [height, width], or "
            "[height, width, 3 or 4] in RGB order."
        )
    if array.dtype == np.uint8:
        return Image.fromarray(array)
    white = 65_535 if array.dtype == np.uint16 else 255 if array.dtype.kind in "iu" else 1
    if array.dtype.kind not in "biuf" or not -1e-3 <= array.min() <= array.max() <= white + 1e-3:
        raise NotAnImage(
            f"An array of {array.dtype} must hold values from 0 to {white}; undo any "
            "normalisation, or convert it to uint8."
        )
    return Image.fromarray((array * np.float32(255 / white)).round().astype(np.uint8))


def _encode(image: Image.Image) -> bytes:
    """The colour profile travels along, and the server treats the mode as it would in a file."""
    profile = image.info.get("icc_profile")
    try:
        image = ImageOps.exif_transpose(image)
    except OSError as error:
        raise DamagedImage(f"The image cannot be decoded: {error}.") from None
    if image.mode in ("YCbCr", "HSV", "RGBX"):
        image = image.convert("RGB")
    elif image.mode in ("PA", "RGBa"):
        image = image.convert("RGBA")
    file = io.BytesIO()
    if image.width * image.height > _LOSSLESS_PIXELS and image.mode in ("RGB", "L", "CMYK"):
        image.save(file, "JPEG", quality=95, subsampling=0, icc_profile=profile)
    elif image.mode in ("1", "L", "LA", "P", "RGB", "RGBA", "I;16"):
        image.save(file, "PNG", compress_level=1, icc_profile=profile)
    else:
        image.save(file, "TIFF", icc_profile=profile)
    return file.getvalue()
