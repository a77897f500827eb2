"""A bank's exemplars and their pictures: stored ones, or cut from photos under the image roots."""

import asyncio
from dataclasses import dataclass
from functools import partial

from tokencx_api.crops import cut_crop, shrinking
from tokencx_api.service import Service
from tokencx_bank_store import Bank, Exemplar
from tokencx_bank_store.crops import Picture, Source, patch_box
from tokencx_bank_store.exemplar_photos import PhotoFinder, check_proportions
from tokencx_core import images
from tokencx_core.catalog import ModelSpec, find_model
from tokencx_core.errors import NotFound
from tokencx_core.schemas.listings import ExemplarInfo, ExemplarList
from tokencx_core.urls import own_url

_PHOTO_SIDE = 1024


@dataclass(frozen=True)
class ClassExemplars:
    """The exemplars of one class, as one caller may see them.

    A bank's stored pictures may come from photos outside the image roots. So a plain key gets only
    pictures cut from files under the roots, unless TOKENCX_SHARE_CROPS is set.
    """

    service: Service
    spec: ModelSpec
    bank: Bank
    class_id: int
    is_admin: bool

    @property
    def _sees_stored(self) -> bool:
        return self.is_admin or self.service.settings.share_crops

    def listed(self, concept: int | None, limit: int | None, source: Source | None) -> ExemplarList:
        """It reads the disk."""
        service, spec, bank, class_id = self.service, self.spec, self.bank, self.class_id
        finder = PhotoFinder(service.settings.image_roots, skips_outages=True)
        kept = {(e.concept, e.rank) for e in service.store.crops(bank, "bank").exemplars(class_id)}
        indexed = service.store.crops(bank, "index").exemplars(class_id)

        def is_pictured(own: Exemplar, source: Source = "bank") -> bool:
            is_stored = source == "index" or (own.concept, own.rank) in kept
            return (is_stored and self._sees_stored) or finder.find(own.rel_path) is not None

        sources: list[Source] = ["bank"] if any(map(is_pictured, bank.exemplars(class_id))) else []
        sources += ["index"] if indexed else []
        chosen_source = source or next(iter(sources), "bank")
        folder = own_url(f"/banks/{spec.name}/classes/{class_id}/exemplars")

        def describe(exemplar: Exemplar) -> ExemplarInfo:
            path = f"{folder}/{exemplar.concept}/{exemplar.rank}"
            options = f"bank={bank.name}" + ("&source=index" if chosen_source == "index" else "")
            has_picture = is_pictured(exemplar, chosen_source)
            width, height = exemplar.width, exemplar.height
            return ExemplarInfo(
                **vars(exemplar),
                source=chosen_source,
                box=patch_box(exemplar.patch_id, spec, width, height) if width and height else None,
                crop_url=f"{path}/crop?{options}" if has_picture else None,
                photo_url=f"{path}/photo?{options}" if has_picture else None,
            )

        if chosen_source == "bank":
            chosen = bank.exemplars(class_id, concept, limit)
        else:
            limit = limit or len(indexed)
            chosen = [e for e in indexed if concept in (None, e.concept) and e.rank <= limit]
        return ExemplarList(exemplars=[describe(exemplar) for exemplar in chosen], sources=sources)

    async def picture(self, kind: Picture, concept: int, rank: int, source: Source) -> bytes:
        settings, bank = self.service.settings, self.bank

        def locate() -> bytes | tuple[int, partial[bytes]]:
            crops = self.service.store.crops(bank, source)
            if self._sees_stored and (stored := crops.picture(self.class_id, concept, rank, kind)):
                return stored
            listed = (crops if source == "index" else bank).exemplars(self.class_id)
            exemplar = {e.rank: e for e in listed if e.concept == concept}.get(rank)
            if exemplar is None:
                raise NotFound("The class has no such exemplar; its exemplars route lists them.")
            finder = PhotoFinder(settings.image_roots)
            data = finder.read(exemplar.rel_path, settings.max_image_bytes)
            header = images.probe(data, max_pixels=settings.max_pixels)
            check_proportions(header.width, header.height, exemplar)
            if kind == "photo":
                return shrinking(data, _PHOTO_SIDE, settings.max_pixels)
            cut = partial(cut_crop, data, exemplar.patch_id, self.spec, settings.max_pixels)
            return header.decode_bytes, cut

        found = await asyncio.to_thread(locate)
        return found if isinstance(found, bytes) else await self.service.budget.run(*found)


@dataclass(frozen=True)
class LocalCrops:
    """A `sheet_crops.CropSource` on the server's own disk."""

    service: Service
    model: str
    is_admin: bool = True

    async def exemplars(self, bank: str, class_id: int) -> list[ExemplarInfo]:
        own = await asyncio.to_thread(self._open, bank, class_id)
        return (await asyncio.to_thread(own.listed, None, None, None)).exemplars

    async def crop(self, bank: str, class_id: int, exemplar: ExemplarInfo) -> bytes:
        own = await asyncio.to_thread(self._open, bank, class_id)
        return await own.picture("crop", exemplar.concept, exemplar.rank, exemplar.source)

    def _open(self, bank: str, class_id: int) -> ClassExemplars:
        spec = find_model(self.service.settings.home, self.model)
        opened = self.service.store.open(spec, bank)
        return ClassExemplars(self.service, spec, opened, class_id, self.is_admin)
