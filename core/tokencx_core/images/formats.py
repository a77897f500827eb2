"""The enabled decoders, chosen by a file's first bytes and never by its name.

Each is called directly. `Image.open` would apply Pillow's own pixel limit, and would need the HEIF
plug-in registered; both belong to the whole process, which may be a user's program.
"""

import io
import re
import struct

from PIL import Image, ImageFile
from PIL.AvifImagePlugin import AvifImageFile
from PIL.BmpImagePlugin import BmpImageFile
from PIL.ExifTags import Base as Tag
from PIL.GifImagePlugin import GifImageFile
from PIL.JpegImagePlugin import jpeg_factory
from PIL.PngImagePlugin import PngImageFile
from PIL.TiffImagePlugin import TiffImageFile
from PIL.WebPImagePlugin import WebPImageFile

from tokencx_core.errors import NotAnImage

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


class _Tiff(TiffImageFile):
    def load_prepare(self) -> None:
        # Pillow applies its pixel limit here, unless the pixels are allocated already.
        if self._im is None:
            self.im = Image.new(self.mode, self._tile_size).im
        super().load_prepare()


class _WholeFile(io.BytesIO):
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
    cause = "is not an image that tokencx reads" if data else "is empty"
    raise NotAnImage(f"The file {cause}; use one of {', '.join(_SIGNATURES)}.")


def open_header(data: bytes, format: str) -> ImageFile.ImageFile:
    """Parse the header and leave the pixels undecoded."""
    if format == "JPEG":
        return jpeg_factory(_WholeFile(data))
    if format == "HEIC":
        return _open_heic(io.BytesIO(data))
    decoders: dict[str, type[ImageFile.ImageFile]] = {
        "PNG": PngImageFile,
        "WebP": WebPImageFile,
        "GIF": GifImageFile,
        "BMP": BmpImageFile,
        "TIFF": _Tiff,
        "AVIF": AvifImageFile,
    }
    return decoders[format](io.BytesIO(data))


def pending_orientation(image: Image.Image, data: bytes, format: str) -> int:
    """The EXIF orientation that the decoder leaves for us to apply; 1 where there is none."""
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
    position = 8
    while position + 8 <= len(data):
        length, kind = struct.unpack_from(">I4s", data, position)
        if kind == b"eXIf":
            return data[position + 8 : position + 8 + length]
        if kind == b"IEND":
            break
        position += length + 12
    return None


def has_more_frames(image: Image.Image) -> bool:
    try:
        return bool(getattr(image, "is_animated", False))
    except (IndexError, OSError, ValueError, struct.error):  # GIF parses its second frame to tell
        return True
