"""Check a file's header, decode no more pixels than are needed, and turn them upright."""

import textwrap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from PIL import Image

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DamagedImage, TokencxError, TooLarge
from tokencx_core.images import cicp, colour, formats
from tokencx_core.images.tiff import Bands
from tokencx_core.tasks import Pixels

MAX_SIDE = 65_535  # as in JPEG. Resizing takes memory for each row and column, however short
# A reduced photo keeps at least this many pixels, each way, for each one that was asked for.
_MARGIN = 2

_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}

# Bytes a pixel that a decoder holds beside Pillow's image.
_DECODER_BYTES = {"WebP": 13, "AVIF": 14, "HEIC": 12, "TIFF": 8}
_MOST_BYTES_A_PIXEL = 8  # of the limit on pixels, since a TIFF may have any number of bands


@dataclass(frozen=True)
class Header:
    format: str
    width: int  # upright
    height: int
    decode_bytes: int  # an upper estimate of the peak memory of `decode`


@dataclass(frozen=True)
class Photo:
    image: Image.Image  # upright, sRGB, mode "RGB"; may be smaller than `width` by `height`
    width: int  # of the upright photo at full size
    height: int
    warnings: tuple[str, ...] = ()


def probe(data: bytes, *, max_pixels: int, at_least: int | None = None) -> Header:
    """Read the header alone. Pass the `at_least` that `decode` will get for a tighter estimate."""
    format = formats.identify(data)
    with _decoder_errors(format):
        image, orientation, (width, height) = _open(data, format, max_pixels)
        needed = _peak_bytes(image, format, orientation, at_least) + 2 * len(data)
        if format == "PNG" and data[24] == 16:
            needed += 32 * width * height  # see `formats.with_low_bytes`
        elif cicp.code_points(image, data, format):
            needed += 12 * width * height
    return Header(format, width, height, needed)


def decode(
    data: bytes, *, max_pixels: int, at_least: int | None = None, bit_depth: int | None = None
) -> Photo:
    """Decode the first frame of an image file to upright, 8-bit sRGB.

    Args:
        data: The file's bytes.
        max_pixels: A larger image is refused before it is decoded.
        at_least: A much larger photo comes back reduced, to a size that still resizes faithfully
            to so many pixels a side.
        bit_depth: How many bits of a 16-bit sample are in use, if the model declares that.
    """
    format = formats.identify(data)
    warnings: list[str] = []
    with _decoder_errors(format):
        image, orientation, (width, height) = _open(data, format, max_pixels)
        if formats.has_more_frames(image):
            warnings.append("The file holds several frames or pages; the first was used.")
        extent = _draft(image, format, at_least)
        depth = colour.Depth(bit_depth, formats.stated_depth(image, data, format))
        if isinstance(image, Bands):
            image.depth = depth
        image.load()
        profile = image.info.get("icc_profile") or cicp.code_points(image, data, format)
        if isinstance(image, Bands):
            warnings += image.warnings
        elif format == "PNG":
            image = formats.with_low_bytes(image, data, warnings, depth)
        image = colour.to_8_bit(image, warnings, depth)
        image = _reduce(image, extent, at_least)
        image = colour.to_srgb(image, profile, warnings)
        if orientation in _TURNS:
            image = image.transpose(_TURNS[orientation])
    # A plain image over the same pixels: the file, its decoder and its metadata are let go, so
    # that nothing downstream can apply the orientation or the profile again.
    image = image._new(image.im)
    image.info = {}
    return Photo(image, width, height, tuple(warnings))


def model_input(photo: Photo, spec: ModelSpec) -> Pixels:
    """Return the model's view of the photo, by its own preprocessing: [height, width, 3]."""
    image = photo.image
    x0, y0, x1, y1 = spec.view(photo.width, photo.height)
    box = (
        x0 * image.width / photo.width,
        y0 * image.height / photo.height,
        x1 * image.width / photo.width,
        y1 * image.height / photo.height,
    )
    return np.array(image.resize(spec.size[::-1], Image.Resampling[spec.resample.upper()], box))


@contextmanager
def _decoder_errors(format: str) -> Iterator[None]:
    try:
        yield
    except TokencxError:
        raise
    except (MemoryError, Image.DecompressionBombError):
        raise TooLarge(f"The {format} image is too large to decode; scale it down.") from None
    except Exception as error:  # decoders report bad bytes with nearly every built-in type
        cause = textwrap.shorten(str(error), 120, placeholder="...") or type(error).__name__
        raise DamagedImage(
            f"The {format} file is damaged, cut off or of an unsupported kind ({cause}); "
            "copy or export it again."
        ) from error


def _open(data: bytes, format: str, max_pixels: int) -> tuple[Image.Image, int, tuple[int, int]]:
    """Return the undecoded image, the orientation to apply to it, and its upright size."""
    image = formats.open_header(data, format)
    orientation = formats.pending_orientation(image, data, format)
    width, height = image.size[::-1] if orientation >= 5 else image.size
    if width * height > max_pixels:
        raise TooLarge(
            f"The image has {width} x {height} pixels, over the limit of {max_pixels:,}; "
            "scale it down or raise TOKENCX_MAX_PIXELS."
        )
    if max(width, height) > MAX_SIDE:
        raise TooLarge(
            f"The image has {width} x {height} pixels, and a side may have {MAX_SIDE:,}; "
            "scale it down, or cut it."
        )
    if isinstance(image, Bands) and image.stored_bytes > _MOST_BYTES_A_PIXEL * max_pixels:
        raise TooLarge(
            f"The image's bands unpack to {image.stored_bytes:,} bytes, over the limit of "
            f"{_MOST_BYTES_A_PIXEL * max_pixels:,}; export fewer, or raise TOKENCX_MAX_PIXELS."
        )
    return image, orientation, (width, height)


def _draft(image: Image.Image, format: str, at_least: int | None) -> tuple[float, float]:
    """Have a JPEG decoded at 1/2, 1/4 or 1/8 scale. Returns the photo's extent in new pixels."""
    if format == "JPEG" and at_least and (draft := image.draft(None, (_MARGIN * at_least,) * 2)):
        return draft[1][2:]
    return image.size


def _reduction(extent: tuple[float, float], at_least: int | None) -> int:
    return max(1, int(min(extent) // (_MARGIN * at_least))) if at_least else 1


def _reduce(image: Image.Image, extent: tuple[float, float], at_least: int | None) -> Image.Image:
    factor = _reduction(extent, at_least)
    if factor > 1:
        image = image.reduce(factor)
    width, height = extent[0] / factor, extent[1] / factor
    if (width, height) == image.size:
        return image
    # The last row and column cover less of the photo than the others, which would shift it.
    return image.resize(image.size, Image.Resampling.LANCZOS, box=(0, 0, width, height))


def _peak_bytes(image: Image.Image, format: str, orientation: int, at_least: int | None) -> int:
    """Pillow spends 4 bytes on a colour pixel, and each conversion holds its input and output."""
    if isinstance(image, Bands):  # as unpacked, as arranged and as chosen; then floats and levels
        return 3 * image.stored_bytes + 32 * image.width * image.height + 4 * 2**20
    coefficients = 0
    if format == "JPEG" and image.info.get("progressive"):  # held in full, whatever the scale
        coefficients = 2 * len(image.getbands()) * image.width * image.height
    extent = _draft(image, format, at_least)
    copies = 1
    if image.has_transparency_data or colour.is_deep(image) or image.info.get("icc_profile"):
        copies = 4
    elif image.mode != "RGB" or orientation != 1 or _reduction(extent, at_least) > 1:
        copies = 2
    elif extent != image.size:
        copies = 3
    per_pixel = 4 * copies + _DECODER_BYTES.get(format, 0)
    return coefficients + per_pixel * image.width * image.height + 4 * 2**20
