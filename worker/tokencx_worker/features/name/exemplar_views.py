"""Loads the photos in which a class's exemplars lie, as the model saw them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from tokencx_bank_store import BankStore, Exemplar
from tokencx_bank_store.crops import Source
from tokencx_bank_store.exemplar_photos import PhotoFinder, check_proportions
from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_core import images
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import BucketUnreachable, InvalidOption, TokencxError
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import as_path
from tokencx_worker.passes.progress import OnProgress, Skipped

FindPhoto = Callable[[str], Path | None]  # from an exemplar's `rel_path` to its file


class ExemplarView(NamedTuple):
    image: Image.Image  # the model's input, before normalisation
    exemplars: list[Exemplar]  # those that lie in this photo


def photos_under(settings: Settings, folders: Sequence[Path] = ()) -> FindPhoto:
    """Return a function that looks for a photo in the folders, and then under the image roots."""
    for folder in (folders := list(map(as_path, folders))):
        if not folder.is_dir():
            raise InvalidOption(f"{folder} is no folder; name one that the bank was built from.")
    return PhotoFinder([*(folder.resolve() for folder in folders), *settings.image_roots]).find


def no_pictures(bank: ConceptBank) -> InvalidOption:
    return InvalidOption(
        f"The bank {bank.name!r} has no pictures to name its concepts by; name the folder that "
        "it was built from, or first run `tokencx banks index` on your own photos."
    )


@dataclass(frozen=True)
class ExemplarViews:
    settings: Settings
    spec: ModelSpec
    bank: ConceptBank
    find: FindPhoto
    on_progress: OnProgress

    def of(self, class_id: int, per_concept: int) -> list[ExemplarView]:
        """Return each photo that holds one of a concept's `per_concept` strongest exemplars.

        The photos that the bank was built from come first. If none of them is available, those of
        `banks index` take their place.
        """
        own = list(self._read(class_id, per_concept, "bank"))
        return own or list(self._read(class_id, per_concept, "index"))

    def _read(self, class_id: int, per_concept: int, source: Source) -> Iterator[ExemplarView]:
        settings, bank = self.settings, self.bank
        crops = (
            bank.crops
            if isinstance(bank, MemoryBank)
            else BankStore(settings.home).crops(bank, source)
        )
        listed = self.bank.exemplars(class_id) if source == "bank" else crops.exemplars(class_id)
        by_photo: dict[object, list[Exemplar]] = {}
        for e in listed:
            if e.rank <= per_concept:
                by_photo.setdefault((e.rel_path, e.image_id, e.width, e.height), []).append(e)
        for exemplars in by_photo.values():
            first = exemplars[0]
            if stored := crops.picture(class_id, first.concept, first.rank, "photo"):
                photo = images.decode(stored, max_pixels=settings.max_pixels)
            elif source == "bank" and (path := self.find(first.rel_path)):
                try:
                    photo = images.read_photo(
                        path,
                        at_least=self.spec.photo_side,
                        max_pixels=settings.max_pixels,
                        max_bytes=settings.max_image_bytes,
                        bit_depth=self.spec.bit_depth,
                    )
                    check_proportions(photo.width, photo.height, first)
                except BucketUnreachable:
                    raise
                except TokencxError as error:
                    self.on_progress(Skipped(path, error.detail, error.code))
                    continue
            else:
                continue
            yield ExemplarView(Image.fromarray(images.model_input(photo, self.spec)), exemplars)
