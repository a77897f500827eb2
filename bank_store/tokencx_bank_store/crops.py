"""Stored pictures of exemplars: one ZIP file for each class, beside the bank as its names are.

A bank's own folder never holds pixels, so it can be passed on without the photos.
"""

import io
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple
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


class _Pictured(NamedTuple):
    exemplar: Exemplar
    crop: bytes  # JPEG files
    photo: bytes


class Crops:
    """One bank's pictures from one source. Read anew each time, so that every process agrees."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @classmethod
    def of(cls, model_folder: Path, bank: BankIdentity, source: Source) -> "Crops":
        return cls(companion_folder(model_folder, "_crops", bank) / source)

    def exemplars(self, class_id: int) -> list[Exemplar]:
        """Those that have pictures, by concept and then by rank."""
        with self._opened(class_id) as (entries, _):
            return sorted((entry.exemplar for entry in entries), key=lambda e: (e.concept, e.rank))

    def picture(self, class_id: int, concept: int, rank: int, kind: Picture) -> bytes | None:
        with self._opened(class_id) as (entries, read):
            found = (e for e in entries if (e.exemplar.concept, e.exemplar.rank) == (concept, rank))
            return next((read(getattr(entry, kind)) for entry in found), None)

    def write(self, class_id: int, shots: Iterable[Shot], spec: ModelSpec) -> None:
        """Replace a class's pictures, whole or not at all."""
        self._store(class_id, _pictured(shots, spec))

    def add(self, class_id: int, shots: Iterable[Shot], spec: ModelSpec) -> None:
        """Add pictures to a class's earlier ones, and rank them all by their activation.

        A photo that a concept already has is replaced, so adding it twice changes nothing.
        """
        new = _pictured(shots, spec)
        renewed = {(each.exemplar.concept, each.photo) for each in new}
        with self._opened(class_id) as (entries, read):
            earlier = [_Pictured(e.exemplar, read(e.crop), read(e.photo)) for e in entries]
        kept = [each for each in earlier if (each.exemplar.concept, each.photo) not in renewed]
        ranks: Counter[int] = Counter()
        ranked = []
        for each in sorted(new + kept, key=lambda each: -each.exemplar.activation):
            ranks[each.exemplar.concept] += 1
            exemplar = replace(each.exemplar, rank=ranks[each.exemplar.concept])
            ranked.append(each._replace(exemplar=exemplar))
        self._store(class_id, ranked)

    def _store(self, class_id: int, pictured: Iterable[_Pictured]) -> None:
        buffer, entries = io.BytesIO(), []
        photos: dict[bytes, str] = {}
        with ZipFile(buffer, "w") as archive:
            for exemplar, crop_data, photo_data in pictured:
                if photo_data not in photos:
                    photos[photo_data] = f"photos/{len(photos)}.jpg"
                    archive.writestr(photos[photo_data], photo_data)
                crop = f"crops/{exemplar.concept}-{exemplar.rank}.jpg"
                archive.writestr(crop, crop_data)
                entries.append(_Entry(exemplar=exemplar, crop=crop, photo=photos[photo_data]))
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

    @contextmanager
    def _opened(self, class_id: int) -> Iterator[tuple[list[_Entry], Callable[[str], bytes]]]:
        """Yield a class's entries, which may be none, and a reader of their pictures."""
        try:
            try:
                archive = ZipFile(self._archive(class_id))
            except (FileNotFoundError, NotADirectoryError):
                yield [], lambda _: b""
                return
            with archive:
                yield _Listing.model_validate_json(archive.read(_LISTING)).entries, archive.read
        except (OSError, ValueError, KeyError, BadZipFile):
            path = self.folder / f"{class_id}.zip"
            raise InvalidBank(
                f"The crops in {Path(*path.parts[-6:])} are unreadable or need a newer tokencx; "
                "delete that file, and run `tokencx banks index` for new ones."
            ) from None


def _pictured(shots: Iterable[Shot], spec: ModelSpec) -> list[_Pictured]:
    pictured = []
    for image, exemplars in shots:
        photo = small_jpeg(image.copy(), PHOTO_SIDE, _QUALITY)
        for exemplar in exemplars:
            crop = image.crop(patch_box(exemplar.patch_id, spec, *image.size))
            pictured.append(_Pictured(exemplar, small_jpeg(crop, CROP_SIDE, _QUALITY), photo))
    return pictured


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
