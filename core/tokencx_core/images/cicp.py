"""Converts HDR and wide-gamut images to sRGB, where code points (ITU-T H.273) name their colours.

AVIF, HEIC and PNG files may state their primaries and transfer function so, with no ICC profile.
"""

import re
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

_PQ, _HLG = 16, 18
_BT709, _BT2020, _DISPLAY_P3 = 1, 9, 12
# The x and y of red, green and blue. All three have the white point D65.
_PRIMARIES = {
    _BT709: ((0.64, 0.33), (0.30, 0.60), (0.15, 0.06)),
    _BT2020: ((0.708, 0.292), (0.170, 0.797), (0.131, 0.046)),
    _DISPLAY_P3: ((0.680, 0.320), (0.265, 0.690), (0.150, 0.060)),
}
_D65 = 0.3127, 0.3290
_REFERENCE_WHITE_NITS = 203  # of HDR, by ITU-R BT.2408
_KNEE = 0.75  # brighter HDR values are compressed into the range that is left
_ROWS_AT_ONCE = 64


class CodePoints(NamedTuple):
    primaries: int
    transfer: int


def code_points(image: Image.Image, data: bytes, format: str) -> CodePoints | None:
    """Return the file's code points, or None unless they call for a conversion."""
    found = None
    if format == "HEIC" and (nclx := image.info.get("nclx_profile")):
        found = CodePoints(nclx["color_primaries"], nclx["transfer_characteristics"])
    elif format in ("AVIF", "PNG"):  # Pillow does not report them
        box, pixels = (rb"colrnclx\0(.)\0(.)", b"mdat")
        if format == "PNG":
            box, pixels = rb"\0\0\0\x04cICP(.)(.)", b"IDAT"
        if match := re.search(box, data[: max(data.find(pixels), 0)], re.DOTALL):
            found = CodePoints(ord(match[1]), ord(match[2]))
    if found and (found.transfer in (_PQ, _HLG) or found.primaries in (_BT2020, _DISPLAY_P3)):
        return found
    return None


def to_srgb(image: Image.Image, points: CodePoints, warnings: list[str]) -> Image.Image:
    """Convert an RGB image. HDR is tone-mapped, so that its reference white is nearly white."""
    is_hdr = points.transfer in (_PQ, _HLG)
    if is_hdr:
        warnings.append("The file is HDR, and was tone-mapped to sRGB.")
    source = _to_xyz(points.primaries if points.primaries in _PRIMARIES else _BT709)
    matrix = np.linalg.solve(_to_xyz(_BT709), source).T.astype(np.float32)
    light = _linear(np.arange(256) / 255, points.transfer).astype(np.float32)
    pixels = np.array(image)
    for top in range(0, len(pixels), _ROWS_AT_ONCE):
        rgb = (light[pixels[top : top + _ROWS_AT_ONCE]] @ matrix).clip(0, None)
        if is_hdr:
            over = (rgb - _KNEE).clip(0, None)
            rgb += over / (1 + over / (1 - _KNEE)) - over
        coded = np.where(rgb <= 0.0031308, 12.92 * rgb, 1.055 * rgb ** (1 / 2.4) - 0.055)
        pixels[top : top + _ROWS_AT_ONCE] = np.rint(255 * coded.clip(0, 1))
    return Image.fromarray(pixels)


def _linear(signal: NDArray[np.float64], transfer: int) -> NDArray[np.float64]:
    """Return linear light, with 1 for the reference white. Other curves count as sRGB's."""
    if transfer == _PQ:  # SMPTE ST 2084
        power = signal ** (32 / 2523)
        ratio = (power - 107 / 128).clip(0, None) / (2413 / 128 - 2392 / 128 * power)
        return np.asarray(10_000 / _REFERENCE_WHITE_NITS * ratio ** (8192 / 1305))
    if transfer == _HLG:  # ITU-R BT.2100, on a display of 1,000 nits
        high = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        scene = np.where(signal <= 0.5, signal**2 / 3, high)
        return np.asarray(1000 / _REFERENCE_WHITE_NITS * scene**1.2)
    return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)


def _to_xyz(primaries: int) -> NDArray[np.float64]:
    """Return the matrix from linear RGB to CIE XYZ."""
    columns = np.array([(x / y, 1, (1 - x - y) / y) for x, y in (*_PRIMARIES[primaries], _D65)]).T
    return np.asarray(columns[:, :3] * np.linalg.solve(columns[:, :3], columns[:, 3]))
