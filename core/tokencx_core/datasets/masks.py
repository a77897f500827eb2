"""Pixel masks: a table that pairs photos with pictures of their object."""

import io
from collections.abc import Collection
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps, UnidentifiedImageError

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets.boxes import require_same_shape
from tokencx_core.datasets.tables import PHOTO, read_rows
from tokencx_core.errors import InvalidOption, NotFound, option
from tokencx_core.images.files import opened
from tokencx_core.images.prefetch import files_among
from tokencx_core.roots import Roots
from tokencx_core.storage.buckets import joined

_HEADINGS = {**PHOTO, "mask": ("mask", "maskfile", "maskpath", "trimap", "segmentation")}
_FORMATS = ("PNG", "JPEG", "BMP", "TIFF", "GIF", "WEBP")


@dataclass(frozen=True)
class Mask:
    file: str
    label: str
    path: Path


def read_masks(table: Path, folder: Path, roots: Roots = None) -> list[Mask]:
    """A mask's path starts at the table's folder, or else at the photos'."""
    masks = []
    wanted = "the columns file and mask"
    rows = read_rows(table, _HEADINGS, lambda names: {"file", "mask"} <= {*names}, wanted, roots)
    named = [(row, name) for row in rows if (name := row.cells["mask"].replace("\\", "/"))]
    places = {name: [joined(table.parent, name), joined(folder, name)] for _, name in named}
    files = files_among(chain.from_iterable(places.values()), roots)
    for row, name in named:
        if not (found := [files[path] for path in places[name] if path in files]):
            raise InvalidOption(f"{row.place}: there is no mask {name!r} in {table.parent}.")
        masks.append(Mask(row.text("file"), row.cells.get("class", ""), found[0]))
    if not masks:
        raise InvalidOption(f"{table} lists no mask.")
    return masks


def draw_mask(
    path: Path,
    values: Collection[int],
    photo: tuple[int, int],
    spec: ModelSpec,
    *,
    may_be_empty: bool = False,
) -> NDArray[np.bool_]:
    """Mark the input's pixels that are mostly object. `photo` is the width and the height."""
    try:
        with (
            opened(path) as stored,
            Image.open(io.BytesIO(stored.read()), formats=_FORMATS) as file,
        ):
            image = ImageOps.exif_transpose(file)
            levels = _levels(image)
            is_object = np.isin(levels, list(values)) if values else _object(levels, image.mode)
    except NotFound as error:
        raise InvalidOption(error.detail) from None
    except UnidentifiedImageError:
        raise InvalidOption(f"The mask {path.name} cannot be read: it is no image.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InvalidOption(f"The mask {path.name} cannot be read: {error}.") from None
    require_same_shape("The mask has", image.size, photo)
    (x0, y0, x1, y1), (width, height) = spec.view(*photo), image.size
    seen = (
        x0 * width / photo[0],
        y0 * height / photo[1],
        x1 * width / photo[0],
        y1 * height / photo[1],
    )
    whole = Image.fromarray(is_object.astype(np.float32))
    shares = whole.resize(spec.size[::-1], Image.Resampling.BOX, seen)
    if not (small := np.array(shares) >= 0.5).any() and not may_be_empty:
        raise InvalidOption(
            f"The mask {path.name} marks nothing that the model sees; see {option('mask_value')}."
        )
    return small


def _levels(image: Image.Image) -> NDArray[np.int64]:
    levels = np.array(image).astype(np.int64)
    if image.mode in ("LA", "RGBA"):
        levels = levels[..., -1] if np.ptp(levels[..., -1]) else levels[..., :-1]
    brightest: NDArray[np.int64] = levels.max(axis=2) if levels.ndim == 3 else levels
    return brightest


def _object(levels: NDArray[np.int64], mode: str) -> NDArray[np.bool_]:
    present = set(np.unique(levels).tolist())
    if present <= {1, 2, 3}:  # a trimap: object, background, edge
        return np.isin(levels, (1, 3))
    if mode == "P" and 2 < len(present) < 64:  # Pascal VOC's classes, with 255 for "void"
        return np.isin(levels, list(present - {0, 255}))
    soft = len(present) > 8 and max(present) > 127  # blurred edges, or JPEG's noise
    return levels > (max(present) / 2 if soft else 0)
