"""What images and tokens look like: from the photos, from a decoder, or both."""

from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from PIL import Image
from torch import Tensor

from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption, TokencxError, option
from tokencx_core.images import model_input
from tokencx_core.images.files import is_file
from tokencx_core.storage.buckets import as_path
from tokencx_worker.features.tokens.context import RunContext
from tokencx_worker.features.tokens.inputs.file import TokenFile
from tokencx_worker.features.tokens.inputs.vq import Vq, middle_square

_SIDE = 256  # about, of a generator's own pictures
_TILE = 4  # cells each way, of the grid that shows one token

Place = tuple[int, int, int]  # image, row, column


@dataclass(eq=False)
class Pictures:
    context: RunContext
    file: TokenFile
    folder: Path | None = None  # in place of the file's own
    vq: str | None = None  # likewise
    decoder: Vq | None = field(default=None, init=False)
    _shown: dict[int, Image.Image] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        if self.folder and not self.file.photos:
            raise InvalidOption(
                f"{option('photos')} needs the images' names, as 'photos' in the token file."
            )
        is_given = self.folder is not None
        self.folder = as_path(self.folder) if self.folder else self.file.folder
        if self.folder and not any(is_file(self.folder / n) for n in self.file.photos[:100]):
            lost = f"{self.folder} lacks the photos, such as {self.file.photos[0]}"
            if is_given:
                raise InvalidOption(
                    f"{lost}; give {option('photos')} the folder where those names start."
                )
            self.context.say(f"{lost}; if they have moved, give {option('photos')}.")
            self.folder = None
        source = self.file.source
        if self.vq:
            self.decoder = self._load(self.vq)
        elif source and source.kind == "vq":
            try:
                self.decoder = self._load(source.model)
            except TokencxError as error:
                self.context.say(f"Nothing is decoded without {option('vq')}. {error.message}")

    @property
    def available(self) -> bool:
        return bool(self.folder or self.decoder)

    def _load(self, name: str) -> Vq:
        source = self.file.source
        found = Vq(name, self.context.device, pixel_range=source.pixel_range if source else None)
        if not self.file.has_codebook(found.codebook):
            raise InvalidOption(
                f"{name} has another codebook than the token file; check {option('vq')}."
            )
        return found

    def require(self) -> None:
        if not self.available:
            raise InvalidOption(
                "This needs the images. Name them as 'photos' in the token file and give "
                f"{option('photos')}, or give {option('vq')} the VQModel that decodes the grids."
            )

    def photo(self, path: Path) -> Image.Image:
        """Return the part of a photo that the grid covers."""
        source = self.file.source
        if source and source.kind == "vit":
            spec = find_model(self.context.settings.home, source.model)
            return Image.fromarray(
                model_input(self.context.photo(path, spec.photo_side, spec.bit_depth), spec)
            )
        photo = self.context.photo(path, source.size if source else _SIDE)
        if source:
            return Image.fromarray(middle_square(photo, source.size))
        rows, columns = self.file.grid
        cell = max(_SIDE // max(rows, columns), 1)
        return photo.image.resize((columns * cell, rows * cell), Image.Resampling.BICUBIC)

    def image(self, image: int) -> Image.Image:
        """Return an image's photo, or else its decoded grid."""
        if image not in self._shown:
            if len(self._shown) >= 256:
                self._shown.clear()
            self.require()
            if self.folder:
                self._shown[image] = self.photo(self.folder / self.file.photos[image])
            elif self.decoder:
                self._shown[image] = self.decoder.decode(self.file.tokens[image])
        return self._shown[image]

    def decoded(self, token: int) -> Image.Image | None:
        """Decode a small grid that is filled with this token, if there is a decoder."""
        return self.decoder.decode(torch.full((_TILE, _TILE), token)) if self.decoder else None

    def nearest(self, token: int, count: int) -> list[Place]:
        """Return each image's patch nearest to an entry, or to its neighbour if it is unused."""
        tokens, distances = self.file.tokens, self.file.distances
        if token not in self._used:
            apart = (self.file.codebook[self._used] - self.file.codebook[token]).norm(dim=1)
            token = int(self._used[apart.argmin()])
        places = (tokens == token).nonzero()
        if distances is not None:
            places = places[distances[tokens == token].argsort(stable=True)]
        firsts: dict[int, Place] = {}
        for place in places:
            image, row, column = place.tolist()
            firsts.setdefault(image, (image, row, column))
            if len(firsts) == count:
                break
        return list(firsts.values())

    def edited(self, image: int, grid: Tensor) -> Image.Image:
        """Decode `grid`, or with no decoder paste a real patch over each of its changed cells."""
        if self.decoder:
            return self.decoder.decode(grid)
        picture = self.image(image).copy()
        for row, column in (grid != self.file.tokens[image]).nonzero().tolist():
            ((other, *cell),) = self.nearest(int(grid[row, column]), 1)
            patch = self.image(other).crop(self.box(picture, *cell))
            picture.paste(patch, self.box(picture, row, column)[:2])
        return picture

    def box(self, picture: Image.Image, row: int, column: int) -> tuple[int, int, int, int]:
        wide, tall = picture.width // self.file.grid[1], picture.height // self.file.grid[0]
        return column * wide, row * tall, (column + 1) * wide, (row + 1) * tall

    @cached_property
    def _used(self) -> Tensor:
        return torch.bincount(self.file.tokens.flatten()).nonzero()[:, 0]


def masked(picture: Image.Image, cells: Tensor) -> Image.Image:
    """Return the picture with the cells of a bool [rows, columns] mask painted black."""
    mask = Image.fromarray(cells.numpy()).resize(picture.size, Image.Resampling.NEAREST)
    return Image.composite(Image.new("RGB", picture.size), picture, mask)
