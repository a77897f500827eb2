"""From any pixel mode and colour profile to 8-bit sRGB on white."""

import io
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

from tokencx_core.errors import DamagedImage
from tokencx_core.images import cicp

_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}
_SENSOR_DEPTHS = 8, 10, 12, 14, 16


class Depth(NamedTuple):
    """How many bits of a 16-bit sample are in use, as far as that is declared."""

    of_model: int | None = None  # it outranks the file's, since the model was trained with it
    of_file: int | None = None


def is_deep(image: Image.Image) -> bool:
    """Whether the image is grey with over 8 bits, which Pillow's `convert` would clip to white."""
    return image.mode == "F" or image.mode.startswith("I")


def to_8_bit(image: Image.Image, warnings: list[str], depth: Depth) -> Image.Image:
    """Return the same picture in a mode that can be resampled: L, LA, RGB, RGBA or CMYK."""
    if is_deep(image):
        values = np.asarray(image)
        grey = scale_to_8_bit(values, warnings, depth)
        if isinstance(key := image.info.get("transparency"), int):
            grey[values == key] = 255
        return Image.fromarray(grey)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode == "CMYK":
        mode = "CMYK"
    elif image.mode != "LAB" and image.has_transparency_data:  # Lab's "A" is a colour axis
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def scale_to_8_bit(
    samples: NDArray[Any], warnings: list[str], depth: Depth, bits: int = 16
) -> NDArray[np.uint8]:
    """Scale all bands alike. `bits` is the size that a sample has in the file."""
    if samples.dtype == np.uint8 and bits == 8:
        return samples
    with np.errstate(over="ignore"):
        values = samples.astype(np.float32)
    np.copyto(values, 0, where=~np.isfinite(values))
    is_float, lowest, highest = samples.dtype.kind == "f", float(values.min()), float(values.max())
    black: float = 0
    white: float
    if bits < 16 and samples.dtype.kind in "bu":
        white = 2**bits - 1
    elif not is_float and lowest >= 0 and highest <= 65535:
        white = 2 ** _sensor_depth(samples, int(highest), depth, warnings) - 1
    elif is_float and lowest >= 0 and highest <= 1:
        white = 1
    else:
        is_levels = is_float and lowest >= 0 and 16 <= highest <= 255
        black, white = (0, 255) if is_levels else (min(lowest, 0), max(highest, 0))
        warnings.append(f"Pixel values from {black:g} to {white:g} were scaled to black to white.")
    values *= 255 / (white - black)
    values -= black * 255 / (white - black)
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)


def _sensor_depth(samples: NDArray[Any], highest: int, depth: Depth, warnings: list[str]) -> int:
    """Return the declared depth, or else the smallest usual one that holds the values."""
    if depth.of_model:
        if highest >> depth.of_model:
            raise DamagedImage(
                f"Pixel values reach {highest}, and the model takes {depth.of_model} bits, which "
                f"end at {2**depth.of_model - 1}; export the photo with that depth or with 8 bits."
            )
        return depth.of_model
    if depth.of_file:  # larger values were shifted to the full range, as PNG prescribes
        return 16 if highest >> depth.of_file else depth.of_file
    found = next(bits for bits in _SENSOR_DEPTHS if not highest >> bits)
    if found == 16 or not (samples % np.uint16(257)).any():  # 8 bits, widened to the full range
        return 16
    warnings.append(
        f"Pixel values from 0 to {2**found - 1} were scaled to black to white, since they fit "
        f"{found} bits. `tokencx models set --bit-depth` gives all photos one scale."
    )
    return found


def to_srgb(
    image: Image.Image, profile: bytes | cicp.CodePoints | None, warnings: list[str]
) -> Image.Image:
    """Apply the ICC profile or code points to a result of `to_8_bit`, and lay it on white."""
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if alpha is not None:
        image = image.convert(image.mode[:-1])
    if isinstance(profile, cicp.CodePoints):
        image = cicp.to_srgb(image.convert("RGB"), profile, warnings)
    elif isinstance(profile, bytes) and profile:
        try:
            if transform := _srgb_transform(profile, image.mode):
                image = transform.apply(image.convert(transform.input_mode))
        except (ImageCms.PyCMSError, OSError, ValueError):
            warnings.append("The colour profile is damaged or does not fit; sRGB was assumed.")
    if image.mode != "RGB":
        image = image.convert("RGB")
    if alpha is None:
        return image
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=alpha)
    return white


@lru_cache(maxsize=8)
def _srgb_transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    """None where the profile is sRGB already, so that such pixels stay exactly as they are."""
    source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
    space = source.profile.xcolor_space.strip()
    if space == "Lab":  # `to_8_bit` has converted it
        return None
    if (space, mode) == ("RGB", "L"):
        mode = "RGB"
    if _PROFILE_MODES.get(space) != mode:
        raise ValueError(f"a {space} profile on {mode} pixels")
    transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    if mode == "RGB":
        cube = (np.indices((16, 16, 16)).reshape(3, 64, 64).T * 17).astype(np.uint8)
        moved = np.asarray(transform.apply(Image.fromarray(cube)), dtype=int) - cube
        if np.abs(moved).max() <= 1:
            return None
    return transform
