"""Stored pictures of exemplars: one ZIP file for each class, beside the bank as its names are.

A bank's own folder never holds pixels, so it can be passed on without the photos.
"""

import io
import math
from collections.abc import Iterable
from pathlib import Path
from typing import Literal
from zipfile import BadZipFile, ZipFile

from PIL import Image
from pydantic import BaseModel

from tokencx_bank_store.paths import BankIdentity, companion_folder
from tokencx_bank_store.tables import Exemplar
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidBank
from tokencx_core.writes import write_atomically, writing

Source = Literal["bank", "index"]  # the photos that it was built on, or those of `banks index`
Picture = Literal["crop", "photo"]
Shot = tuple[Image.Image, list[Exemplar]]  # an upright photo, and the exemplars that lie in it

CROP_SIDE = 160
PHOTO_SIDE = 448
_QUALITY = 85
_LISTING = "exemplars.json"


class _Entry(BaseModel):
    exemplar: Exemplar
    crop: str  # members of the ZIP file
    photo: str


class _Listing(BaseModel):
    format_version: Literal[1]
    entries: list[_Entry]


class Crops:
    """One bank's pictures from one source. Read anew each time, so that every process agrees."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, model_folder: Path, bank: BankIdentity, source: Source) -> "Crops":
        return cls(companion_folder(model_folder, "_crops", bank) / source)

    def exemplars(self, class_id: int) -> list[Exemplar]:
        """Those that have pictures, by concept and then by rank."""
        entries, _ = self._read(class_id)
        return sorted((entry.exemplar for entry in entries), key=lambda e: (e.concept, e.rank))

    def picture(self, class_id: int, concept: int, rank: int, kind: Picture) -> bytes | None:
        return self._read(class_id, (concept, rank, kind))[1]

    def write(self, class_id: int, shots: Iterable[Shot], spec: ModelSpec) -> None:
        """Replace a class's pictures, whole or not at all."""
        buffer, entries = io.BytesIO(), []
        with ZipFile(buffer, "w") as archive:
            for number, (image, exemplars) in enumerate(shots):
                photo = f"photos/{number}.jpg"
                archive.writestr(photo, small_jpeg(image.copy(), PHOTO_SIDE, _QUALITY))
                for exemplar in exemplars:
                    crop = f"crops/{exemplar.concept}-{exemplar.rank}.jpg"
                    box = patch_box(exemplar.patch_id, spec, *image.size)
                    archive.writestr(crop, small_jpeg(image.crop(box), CROP_SIDE, _QUALITY))
                    entries.append(_Entry(exemplar=exemplar, crop=crop, photo=photo))
            listing = _Listing(format_version=1, entries=entries)
            archive.writestr(_LISTING, listing.model_dump_json())
        self.write_archive(class_id, buffer.getvalue())

    def write_archive(self, class_id: int, data: bytes) -> None:
        """Store the bytes of a class's ZIP file."""
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / f"{class_id}.zip", data)

    def _archive(self, class_id: int) -> Path | io.BytesIO:
        return self.folder / f"{class_id}.zip"

    def _read(
        self, class_id: int, wanted: tuple[int, int, Picture] | None = None
    ) -> tuple[list[_Entry], bytes | None]:
        try:
            with ZipFile(self._archive(class_id)) as archive:
                entries = _Listing.model_validate_json(archive.read(_LISTING)).entries
                for entry in entries:
                    if wanted and wanted[:2] == (entry.exemplar.concept, entry.exemplar.rank):
                        return entries, archive.read(getattr(entry, wanted[2]))
                return entries, None
        except (FileNotFoundError, NotADirectoryError):
            return [], None
        except (OSError, ValueError, KeyError, BadZipFile):
            path = self.folder / f"{class_id}.zip"
            raise InvalidBank(
                f"The crops in {Path(*path.parts[-6:])} are unreadable or need a newer tokencx; "
                "delete that file, and run `tokencx banks index` for new ones."
            ) from None


def patch_box(patch_id: int, spec: ModelSpec, width: int, height: int) -> tuple[int, int, int, int]:
    """The 3 x 3 patches around a patch, within the model's view of the photo: x0, y0, x1, y1."""
    (rows, columns), (x0, y0, x1, y1) = spec.grid, spec.view(width, height)
    row, column = divmod(patch_id, columns)
    return (
        math.floor(x0 + max(column - 1, 0) * (x1 - x0) / columns),
        math.floor(y0 + max(row - 1, 0) * (y1 - y0) / rows),
        min(math.ceil(x0 + min(column + 2, columns) * (x1 - x0) / columns), width),
        min(math.ceil(y0 + min(row + 2, rows) * (y1 - y0) / rows), height),
    )


def small_jpeg(image: Image.Image, side: int, quality: int = 90) -> bytes:
    """Shrinks `image` in place, to at most `side` pixels each way."""
    buffer = io.BytesIO()
    image.thumbnail((side, side))
    image.save(buffer, "JPEG", quality=quality)
    return buffer.getvalue()
