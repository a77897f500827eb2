"""Maps at pixel size, and laid over a photo."""

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image

from tokencx_core.images import Photo
from tokencx_core.regions import pixels_within
from tokencx_core.schemas.answer import Box, ExplainAnswer
from tokencx_core.tasks import Floats

PREVIEW_SIDE = 320

# Nine stops of the Inferno scale (van der Walt and Smith). Its lightness rises throughout, so it
# reads the same with any colour vision, and in grey.
_STOPS = np.array(
    [
        (0, 0, 4),
        (33, 12, 74),
        (87, 16, 110),
        (138, 34, 106),
        (188, 55, 84),
        (228, 90, 49),
        (249, 142, 9),
        (249, 203, 53),
        (252, 255, 164),
    ]
)
_PALETTE = np.stack(
    [np.interp(np.linspace(0, 1, 256), np.linspace(0, 1, 9), stops) for stops in _STOPS.T], axis=1
).astype(np.uint8)


def fit(width: int, height: int, side: int) -> tuple[int, int]:
    """The size with the same proportions whose longer edge is `side`."""
    scale = side / max(width, height)
    return max(round(width * scale), 1), max(round(height * scale), 1)


def preview(photo: Photo) -> Image.Image:
    size = fit(photo.width, photo.height, PREVIEW_SIDE)
    return photo.image.resize(size, Image.Resampling.LANCZOS, reducing_gap=3)


def upsample(values: ArrayLike, size: tuple[int, int]) -> Floats:
    """[rows, columns] -> [height, width], bilinear, as torch does with `align_corners=False`."""
    grid = Image.fromarray(np.asarray(values, np.float32))
    return np.asarray(grid.resize(size, Image.Resampling.BILINEAR))


def view_at(answer: ExplainAnswer, size: tuple[int, int]) -> Box:
    """The answer's view in a copy of the photo that has this width and height."""
    across, down = size[0] / answer.image.width, size[1] / answer.image.height
    x0, y0, x1, y1 = answer.view
    return x0 * across, y0 * down, x1 * across, y1 * down


def on_photo(values: ArrayLike, answer: ExplainAnswer, size: tuple[int, int]) -> Floats:
    """A map as `upsample` gives it, on a copy of the whole photo: zero outside the view."""
    grid, view = np.asarray(values, np.float32), view_at(answer, size)
    left, top, right, bottom = pixels_within(view)
    whole = np.zeros(size[::-1], np.float32)
    down = _weights(np.arange(top, bottom), view[1], view[3], grid.shape[0])
    across = _weights(np.arange(left, right), view[0], view[2], grid.shape[1])
    whole[top:bottom, left:right] = down @ grid @ across.T
    return whole.clip(0, 1, out=whole)


def _weights(pixels: NDArray[np.int64], start: float, end: float, cells: int) -> Floats:
    """Of linear interpolation between the cells' centres: [pixels, cells]."""
    at = ((pixels + 0.5 - start) * cells / (end - start) - 0.5).clip(0, cells - 1)
    return np.asarray((1 - np.abs(at[:, None] - np.arange(cells))).clip(0), np.float32)


def minmax(values: Floats) -> Floats:
    low, high = float(values.min()), float(values.max())
    return (values - low) / (high - low + 1e-8)


def colour(values: Floats) -> Image.Image:
    """values: [height, width], from 0 to 1."""
    return Image.fromarray(_PALETTE[(values * 255).round().astype(np.uint8)])


def overlay(photo: Image.Image, values: Floats) -> Image.Image:
    """The photo turns grey, so that every hue in the picture comes from the map."""
    return Image.blend(photo.convert("L").convert("RGB"), colour(values), 0.62)
