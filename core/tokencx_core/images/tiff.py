"""TIFF. Pillow reads the plain kinds; tifffile those that it garbles: depths, bands and planes."""

import io
import json
import math
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from PIL.TiffImagePlugin import TiffImageFile
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, TiffFile, TiffPage

from tokencx_core.errors import DamagedImage
from tokencx_core.images.colour import Depth, scale_to_8_bit

_COLOURS = {"MINISWHITE": 1, "MINISBLACK": 1, "PALETTE": 1, "RGB": 3, "SEPARATED": 4}
_ONLY_PLAIN = {"YCBCR": 3, "CIELAB": 3}
# Only those that cannot unpack to more than the header states.
_COMPRESSIONS = ("NONE", "ADOBE_DEFLATE", "DEFLATE", "PACKBITS", "LZMA", "LZW", "ZSTD")
_JPEGS, _FAXES = ("JPEG", "OJPEG"), ("CCITTRLE", "CCITTFAX3", "CCITTFAX4")
_ALPHAS = (EXTRASAMPLE.ASSOCALPHA, EXTRASAMPLE.UNASSALPHA)
_MOST_BANDS_AS_COLUMNS = 16


def open_tiff(data: bytes) -> Image.Image:
    """Parse the header and leave the pixels undecoded."""
    # The three dialects that tifffile would otherwise search every page of.
    file = TiffFile(io.BytesIO(data), is_lsm=False, is_ndpi=False, is_scanimage=False)
    if not file.pages:
        raise OSError("it holds no picture")
    page = file.pages.first
    kind, compression = _name(PHOTOMETRIC, page.photometric), _name(COMPRESSION, page.compression)
    if page.photometric == 0 and "PhotometricInterpretation" not in page.tags:
        kind = "MINISBLACK"
    # Pillow misses the order of bytes in a BigTIFF.
    if _is_plain(page, kind, compression) and data[:4] != b"MM\0+":
        return _Plain(io.BytesIO(data))
    what = f"{page.samplesperpixel} bands of {page.bitspersample} bits"
    if compression not in _COMPRESSIONS:
        raise _refusal(f"{what} with {compression} compression", "with Deflate, LZW or none")
    if kind not in _COLOURS:
        raise _refusal(f"{what} in the colour model {kind}", "as RGB or grey")
    if page.dtype is None or page.dtype.kind not in "buif":
        raise _refusal(f"{what} that are not real numbers", "with integers or floats")
    if max(map(sum, zip(page.dataoffsets, page.databytecounts, strict=True))) > len(data):
        raise OSError("the file ends early")
    return Bands(file, kind)


def _is_plain(page: TiffPage, kind: str, compression: str) -> bool:
    """Up to 8 bits of grey or colour, and perhaps its transparency."""
    bands, is_jpeg = page.samplesperpixel, compression in _JPEGS
    has_alpha = kind == "RGB" and page.extrasamples in [(one,) for one in _ALPHAS]
    has_alpha |= is_jpeg and len(page.extrasamples) == 1
    reads_planes = is_jpeg or (kind == "YCBCR" and compression != "NONE")
    return (
        bands - has_alpha == (_COLOURS | _ONLY_PLAIN).get(kind)
        and (page.bitspersample == 8 or (page.bitspersample in (1, 2, 4) and bands == 1))
        and (page.planarconfig == 1 or bands == 1 or reads_planes)
        and (page.sampleformat, page.imagedepth, _rows_as_pages(page)) == (1, 1, 0)
        and compression in (*_COMPRESSIONS, *_JPEGS, *_FAXES)
    )


class _Plain(TiffImageFile):
    def load_prepare(self) -> None:
        # Pillow applies its pixel limit here, unless the pixels are allocated already.
        if self._im is None:
            self.im = Image.new(self.mode, self._tile_size).im
        super().load_prepare()


class Bands(Image.Image):
    """Loads as 8 bits. One or two bands are grey; of more, the first three are red, green, blue."""

    def __init__(self, file: TiffFile, kind: str) -> None:
        super().__init__()
        self._file, self._kind, page = file, kind, file.pages.first
        self._rows = _rows_as_pages(page)
        self._mode, self._size = "RGB", (page.imagewidth, page.imagelength)
        if self._rows:
            self._size = page.imagelength, self._rows
        self.is_animated = not self._rows and (file.pages.is_multipage or page.imagedepth > 1)
        self.info = {"icc_profile": page.iccprofile}
        self.orientation = page.tags.valueof("Orientation")
        # A tile may be far larger than its picture, and is unpacked whole.
        self.stored_bytes = max(
            page.nbytes * max(self._rows, 1), math.prod(page.chunks) * 8 * page.is_tiled
        )
        self.warnings: list[str] = []
        self.depth = Depth()  # to be set before the pixels are loaded
        # Many writers fill in the tag's default of 65,535, whatever the sensor.
        most = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
        self.stated_depth = max(most.bit_length(), 8) if 0 < most < 65535 else None

    def load(self) -> Any:
        if self._im is None:
            picture = self._picture(self._samples())
            self.im, self._mode = picture.im, picture.mode
        return super().load()

    def _samples(self) -> NDArray[Any]:
        """[height, width, bands]"""
        page = self._file.pages.first
        try:
            if self._rows:
                stack = self._file.asarray(key=range(self._rows), maxworkers=1)
                return stack.reshape(self.height, self.width, -1)
            planes = page.asarray(squeeze=False, maxworkers=1)[:, 0]
        except (ValueError, NotImplementedError, ImportError) as error:
            if find_spec("imagecodecs"):
                raise
            raise DamagedImage(
                f"This TIFF needs another package ({error}); run `pip install imagecodecs`."
            ) from None
        return np.moveaxis(planes, 0, -1).reshape(self.height, self.width, -1)

    def _picture(self, samples: NDArray[Any]) -> Image.Image:
        page, count = self._file.pages.first, samples.shape[2]
        extras = enumerate(page.extrasamples, count - len(page.extrasamples))
        alpha, opacity = next((pair for pair in extras if pair[1] in _ALPHAS), (None, None))
        bands = [band for band in range(count) if band != alpha]
        shown = bands[
            : 3 if self._kind.startswith("MIN") and len(bands) > 2 else _COLOURS[self._kind]
        ]
        if len(shown) < len(bands):
            used = "the first was" if len(shown) == 1 else f"the first {len(shown)} were"
            self.warnings.append(f"The file holds {len(bands)} bands; {used} used.")
        values, bits, depth = samples[..., shown], page.bitspersample, self.depth
        if self._kind == "PALETTE":
            values, bits = np.asarray(page.colormap).T[values[..., 0].astype(int)], 16
            depth = Depth()
        elif page.nodata and values.itemsize > 1:  # GIS tools mark gaps with -9999 or the like
            values[values == page.nodata] = 0
        levels = scale_to_8_bit(values, self.warnings, depth, bits)
        if self._kind == "MINISWHITE":
            np.invert(levels, out=levels)
        mode = {1: "L", 3: "RGB", 4: "CMYK"}[levels.shape[2]]
        picture = Image.frombytes(mode, self.size, levels.tobytes())
        if alpha is None:
            return picture
        picture = picture.convert("RGB") if mode == "CMYK" else picture
        picture.putalpha(
            Image.fromarray(scale_to_8_bit(samples[..., alpha], [], Depth(), page.bitspersample))
        )
        if opacity == EXTRASAMPLE.ASSOCALPHA:  # the colours were multiplied by it
            multiplied = Image.frombytes(f"{picture.mode[:-1]}a", self.size, picture.tobytes())
            return multiplied.convert(picture.mode)
        return picture


def _rows_as_pages(page: TiffPage) -> int:
    """Told nothing of bands, tifffile writes [height, width, bands] as one page for each row."""
    text = page.shaped_description or ""
    shape = json.loads(text).get("shape", []) if text.startswith("{") else []
    is_such = len(shape) == 3 and shape[1:] == list(page.shape)
    return int(shape[0]) if is_such and shape[2] <= min(_MOST_BANDS_AS_COLUMNS, shape[0] - 1) else 0


def _name(names: type[COMPRESSION] | type[PHOTOMETRIC], code: int) -> str:
    return next((known.name for known in names if known == code), str(code))


def _refusal(what: str, how: str) -> DamagedImage:
    return DamagedImage(f"tokencx does not read a TIFF of {what}; export it {how}.")
