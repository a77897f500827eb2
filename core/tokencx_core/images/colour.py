"""From any pixel mode and colour profile to 8-bit sRGB on white."""

import io
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms

_PROFILE_MODES = {"RGB": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def is_deep(image: Image.Image) -> bool:
    """Whether the image is grey with over 8 bits, which Pillow's `convert` would clip to white."""
    return image.mode == "F" or image.mode.startswith("I")


def to_8_bit(image: Image.Image, warnings: list[str]) -> Image.Image:
    """The same picture in a mode that can be resampled: L, LA, RGB, RGBA or CMYK."""
    if is_deep(image):
        values = np.asarray(image)
        grey = scale_to_8_bit(values, warnings)
        if isinstance(key := image.info.get("transparency"), int):
            grey[values == key] = 255
        return Image.fromarray(grey)
    mode = "L" if image.mode in ("1", "L", "LA") else "RGB"
    if image.mode == "CMYK":
        mode = "CMYK"
    elif image.mode != "LAB" and image.has_transparency_data:  # Lab's "A" is a colour axis
        mode += "A"
    return image if image.mode == mode else image.convert(mode)


def scale_to_8_bit(samples: NDArray[Any], warnings: list[str], bits: int = 16) -> NDArray[np.uint8]:
    """All bands by one scale. `bits` is the depth that the file states."""
    if samples.dtype == np.uint8 and bits == 8:
        return samples
    with np.errstate(over="ignore"):
        values = samples.astype(np.float32)
    np.copyto(values, 0, where=~np.isfinite(values))
    is_float, highest = samples.dtype.kind == "f", float(values.max())
    black, white = _value_range(float(values.min()), highest, is_float)
    if bits < 16 and samples.dtype.kind in "bu":
        white = 2**bits - 1
    elif (black, white) != (0, 1 if is_float else 65535):
        warnings.append(f"Pixel values from {black:g} to {white:g} were scaled to black to white.")
    elif 0 < highest < white / 4:
        warnings.append(f"Pixel values reach only {highest:g} of {white:g}, so the photo is dark.")
    values *= 255 / (white - black)
    values -= black * 255 / (white - black)
    return np.rint(values, out=values).clip(0, 255, out=values).astype(np.uint8)


def _value_range(lowest: float, highest: float, is_float: bool) -> tuple[float, float]:
    """The values of black and of white.

    Sensors often fill only 8, 10 or 12 of 16 bits, and such a picture is black on the full scale.
    """
    if lowest >= 0 and is_float and (highest <= 1 or 16 <= highest <= 255):
        return 0, 1 if highest <= 1 else 255
    if lowest >= 0 and not is_float and highest <= 65535:
        return 0, next(white for white in (255, 1023, 4095, 65535) if highest <= white)
    return min(lowest, 0), max(highest, 0)


def to_srgb(image: Image.Image, profile: object, warnings: list[str]) -> Image.Image:
    """Apply the ICC profile to a result of `to_8_bit`, and lay its transparency on white."""
    alpha = image.getchannel("A") if image.mode in ("LA", "RGBA") else None
    if alpha is not None:
        image = image.convert(image.mode[:-1])
    if isinstance(profile, bytes) and profile:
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
