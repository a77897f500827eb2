"""The enabled decoders, chosen by a file's first bytes and never by its name.

Each is called directly. `Image.open` would apply Pillow's own pixel limit, and would need the HEIF
plug-in registered; both belong to the whole process, which may be a user's program.
"""

import io
import re
import struct

import numpy as np
from PIL import Image, ImageFile
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tokencx_core.errors import NotAnImage, TooLarge
from tokencx_core.images.colour import Depth, scale_to_8_bit
from tokencx_core.images.tiff import Bands, open_tiff

_SIGNATURES = {
    "JPEG": rb"\xff\xd8\xff",
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "WebP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM.{13}\0\0\0",
    "TIFF": rb"II[*+]\0|MM\0[*+]",
    "AVIF": rb"....ftyp(....){0,10}avi[fs]",
    "HEIC": rb"....ftyp(....){0,10}(he[iv][cxms]|m[is]f1)",
}
# What people hand over in place of photos, and what to do about it.
_OTHERS = {
    rb".{128}DICM": "DICOM, which tokencx does not read; convert it to PNG, "
    "as DCMTK does with `dcmj2pnm --write-png --min-max-window scan.dcm scan.png`",
    rb"PK\x03\x04|\x1f\x8b|7z\xbc\xaf|Rar!|BZh[1-9]1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "an "
    "archive; unpack it (unzip or tar) and name the folder",
}
HEAD_BYTES = 512  # enough for every signature
_FREE_READS = 200_000  # three for each chunk of the tallest PNG with one for each row


class _File(io.BytesIO):
    """Counts its reads. Pillow walks chunks and segments in Python, however empty they are."""

    def __init__(self, data: bytes) -> None:
        super().__init__(data)
        self._reads_left = _FREE_READS + len(data) // 100  # GIF has two for every 256 bytes

    def read(self, size: int | None = -1, /) -> bytes:
        self._reads_left -= 1
        if self._reads_left < 0:
            raise TooLarge("The file is cut into too many small parts; export it again.")
        return super().read(size)


class _WholeFile(_File):
    """Fails at its end, so that a cut-off JPEG does, even under `LOAD_TRUNCATED_IMAGES`."""

    def read(self, size: int | None = -1, /) -> bytes:
        data = super().read(size)
        if size and not data:
            raise OSError("the file ends early")
        return data


def _open_heic(file: io.BytesIO) -> ImageFile.ImageFile:
    from pillow_heif import HeifImageFile  # a large library that most processes never need

    decoder: type[ImageFile.ImageFile] = HeifImageFile
    return decoder(file)


def identify(data: bytes) -> str:
    for name, signature in _SIGNATURES.items():
        if re.match(signature, data[:64], re.DOTALL):
            return name
    if other := other_kind(data):
        raise NotAnImage(f"The file is {other}.")
    cause = "is not an image that tokencx reads" if data else "is empty"
    raise NotAnImage(f"The file {cause}; use one of {', '.join(_SIGNATURES)}.")


def other_kind(data: bytes) -> str | None:
    """What a file is that holds photos in a form that is not read, with the cure."""
    head = data[:HEAD_BYTES]
    return next((what for start, what in _OTHERS.items() if re.match(start, head, re.DOTALL)), None)


def open_header(data: bytes, format: str) -> Image.Image:
    """Parse the header and leave the pixels undecoded."""
    if format == "JPEG":
        return jpeg_factory(_WholeFile(data))
    if format == "HEIC":
        return _open_heic(io.BytesIO(data))
    if format == "TIFF":
        return open_tiff(data)
    decoders: dict[str, type[ImageFile.ImageFile]] = {
        "PNG": PngImageFile,
        "WebP": WebPImageFile,
        "GIF": GifImageFile,
        "BMP": BmpImageFile,
        "AVIF": AvifImageFile,
    }
    return decoders[format](io.BytesIO(data) if format == "BMP" else _File(data))  # BMP: by runs


def pending_orientation(image: Image.Image, data: bytes, format: str) -> int:
    """The EXIF orientation that the decoder leaves for us to apply; 1 where there is none."""
    if isinstance(image, Bands):
        return int(image.orientation) if image.orientation in range(1, 9) else 1
    if format in ("TIFF", "HEIC"):  # these decoders turn the pixels and report the upright size
        return 1
    try:
        if format == "PNG" and "exif" not in image.info and (exif := _late_png_exif(data)):
            image.info["exif"] = exif
        value = Image.Image.getexif(image).get(Tag.Orientation)  # PNG's override would decode
    except (SyntaxError, ValueError, TypeError, OSError, struct.error):
        return 1  # viewers show a photo with broken metadata as it is stored
    return value if isinstance(value, int) and 1 <= value <= 8 else 1


def _late_png_exif(data: bytes) -> bytes | None:
    """An `eXIf` chunk may follow the pixels, where the header parser does not look."""
    file = _File(data)
    file.seek(8)
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"eXIf":
            return file.read(length)
        if kind == b"IEND":
            break
        file.seek(length + 4, io.SEEK_CUR)
    return None


def stated_depth(image: Image.Image, data: bytes, format: str) -> int | None:
    """Return how many bits of a 16-bit sample the file says are in use, if it does."""
    if isinstance(image, Bands) and image.stated_depth:
        return image.stated_depth
    if format == "PNG" and data[24] == 16:
        header = data[: max(data.find(b"IDAT"), 0)]
        if significant := re.search(rb"\0\0\0[\x01-\x04]sBIT([\x01-\x10])", header):
            return ord(significant[1])
    return 16 if image.info.get("icc_profile") else None  # a profile describes the full range


def with_low_bytes(
    image: Image.Image, data: bytes, warnings: list[str], depth: Depth
) -> Image.Image:
    """Pillow keeps the high bytes of a 16-bit colour PNG, which are dark if it fills fewer bits."""
    if data[24:26] not in (b"\x10\x02", b"\x10\x06"):  # the depth, then RGB or RGBA
        return image
    if (high := np.asarray(image))[..., :3].max() >= 64 and not any(depth):
        return image
    low = PngImageFile(io.BytesIO(data))
    low.tile = [tile._replace(args=f"{low.mode};16L") for tile in low.tile]
    samples = high.astype(np.uint16) << 8 | np.asarray(low)
    parts = [scale_to_8_bit(samples[..., :3], warnings, depth)]
    parts += [scale_to_8_bit(samples[..., 3], [], Depth())] if low.mode == "RGBA" else []
    return Image.fromarray(np.dstack(parts))


def has_more_frames(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except (IndexError, OSError, ValueError, struct.error):  # GIF parses its second frame to tell
        return True
