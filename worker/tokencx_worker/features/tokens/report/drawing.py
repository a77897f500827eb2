"""The pictures of the reports. Each is the value of a `src`, or None where it cannot be had."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageDraw

from tokencx_core.errors import TokencxError
from tokencx_core.exports.pictures import colour, fit, minmax, overlay
from tokencx_worker.features.tokens.pictures import Pictures, Place, masked
from tokencx_worker.reports.frame import inline

_SIDE, _PATCH_SIDE = 256, 96
_OUTLINE = "#00e5ff"


@dataclass(frozen=True)
class Drawing:
    pictures: Pictures

    @property
    def available(self) -> bool:
        return self.pictures.available

    def explained(self, found: dict[str, Any]) -> dict[str, str]:
        """An image with its top positions outlined, and its scores."""
        tiles, scores = {}, minmax(np.array(found["scores"], np.float32))
        try:
            if found["image"] is None:
                photo = self.pictures.photo(Path(found["name"]))
            else:
                photo = self.pictures.image(found["image"])
        except TokencxError:
            size = fit(scores.shape[1], scores.shape[0], _SIDE)
            return {"scores": inline(colour(scores).resize(size, Image.Resampling.NEAREST))}
        photo = _fitted(photo, _SIDE)
        outlined = photo.copy()
        for place in found["top"]:
            self._outline(outlined, place["row"], place["column"])
        tiles["top positions"] = inline(outlined)
        cells = Image.fromarray(scores).resize(photo.size, Image.Resampling.NEAREST)
        return tiles | {"scores": inline(overlay(photo, np.asarray(cells)))}

    def token(self, token: int, count: int) -> list[tuple[str, str]]:
        """Captions and pictures: the token decoded, then real patches among their neighbours."""
        if not self.available:
            return []
        tiles = []
        if decoded := self.pictures.decoded(token):
            tiles.append(("decoded", inline(_fitted(decoded, _PATCH_SIDE))))
        # With no photos, each patch would cost the decoding of a whole image.
        for place in self.pictures.nearest(token, count if self.pictures.folder else 1):
            if picture := _tried(self._patch, place):
                tiles.append((self.pictures.file.name(place[0]), picture))
        return tiles

    def masked(self, image: int, places: Sequence[int]) -> str | None:
        cells = torch.zeros(self.pictures.file.grid, dtype=torch.bool)
        cells.view(-1)[list(places)] = True
        return _tried(lambda: _fitted(masked(self.pictures.image(image), cells), _SIDE))

    def edited(self, image: int, region: Sequence[int], tokens: Sequence[int]) -> str | None:
        top, left, rows, columns = region
        grid = self.pictures.file.tokens[image].clone()
        grid[top : top + rows, left : left + columns] = torch.tensor(tokens).view(rows, columns)

        def draw() -> Image.Image:
            picture = _fitted(self.pictures.edited(image, grid), _SIDE)
            self._outline(picture, top, left, rows, columns)
            return picture

        return _tried(draw)

    def _patch(self, place: Place) -> Image.Image:
        """Five cells each way, moved inwards at the image's edge."""
        image, row, column = place
        grid, picture = self.pictures.file.grid, self.pictures.image(image)
        rows, columns = (min(5, side) for side in grid)
        top, left = min(max(row - 2, 0), grid[0] - rows), min(max(column - 2, 0), grid[1] - columns)
        start = self.pictures.box(picture, top, left)[:2]
        end = self.pictures.box(picture, top + rows - 1, left + columns - 1)[2:]
        patch = _fitted(picture.crop((*start, *end)), _PATCH_SIDE)
        _rectangle(patch, (rows, columns), row - top, column - left, 1, 1)
        return patch

    def _outline(
        self, picture: Image.Image, row: int, column: int, rows: int = 1, columns: int = 1
    ) -> None:
        _rectangle(picture, self.pictures.file.grid, row, column, rows, columns)


def _rectangle(
    picture: Image.Image, grid: tuple[int, int], row: int, column: int, rows: int, columns: int
) -> None:
    wide, tall = picture.width / grid[1], picture.height / grid[0]
    box = column * wide, row * tall, (column + columns) * wide, (row + rows) * tall
    ImageDraw.Draw(picture).rectangle(box, outline=_OUTLINE, width=2)


def _fitted(picture: Image.Image, side: int) -> Image.Image:
    return picture.resize(fit(*picture.size, side), Image.Resampling.BICUBIC)


def _tried(draw: Callable[..., Image.Image], *arguments: object) -> str | None:
    """A photo that has gone leaves a gap in a report, and no error."""
    try:
        return inline(draw(*arguments))
    except TokencxError:
        return None
