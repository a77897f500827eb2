"""A class's exemplars and their pictures: stored ones, or cut from photos under the image roots."""

import asyncio
from functools import partial
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from tokencx_api.crops import cut_crop, shrinking
from tokencx_api.routes import TheService
from tokencx_api.routes.banks import BankQuery, ClassName, bank_with_class
from tokencx_api.service import Service
from tokencx_bank_store import Exemplar
from tokencx_bank_store.crops import Picture, Source, patch_box
from tokencx_bank_store.exemplar_photos import PhotoFinder, check_proportions
from tokencx_core import images
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption, NotFound
from tokencx_core.schemas import SOURCES, ExemplarInfo, ExemplarList

router = APIRouter(prefix="/banks/{model}/classes/{id}/exemplars", tags=["banks"])

_PHOTO_SIDE = 1024
_JPEG: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/jpeg": {}}}},
}


class ExemplarQuery(BankQuery):
    concept: int | None = Field(None, ge=0, description="Default: every concept.")
    limit: int | None = Field(None, ge=1, le=1000, description="For each concept.")
    source: Source | None = Field(
        None, description=f"{SOURCES} Default: `bank`, unless only `index` has pictures."
    )


class PictureQuery(BankQuery):
    source: Source = Field("bank", description=SOURCES)


@router.get("")
def list_exemplars(
    model: str,
    id: ClassName,
    query: Annotated[ExemplarQuery, Query()],
    service: TheService,
) -> ExemplarList:
    """The photos, and the places in them, that activate each concept most."""
    spec = find_model(service.settings.home, model)
    bank, class_id = bank_with_class(service.store, spec, query.bank, id)
    if query.concept is not None and query.concept >= bank.rank:
        raise InvalidOption(f"The option 'concept' must be from 0 to {bank.rank - 1} in this bank.")
    finder = PhotoFinder(service.settings.image_roots)
    kept = {(e.concept, e.rank) for e in service.store.crops(bank, "bank").exemplars(class_id)}
    indexed = service.store.crops(bank, "index").exemplars(class_id)

    def is_pictured(own: Exemplar) -> bool:
        return (own.concept, own.rank) in kept or finder.find(own.rel_path) is not None

    sources: list[Source] = ["bank"] if any(map(is_pictured, bank.exemplars(class_id))) else []
    sources += ["index"] if indexed else []
    source = query.source or next(iter(sources), "bank")

    def describe(exemplar: Exemplar) -> ExemplarInfo:
        size = _photo_size(exemplar)
        path = f"/banks/{model}/classes/{class_id}/exemplars/{exemplar.concept}/{exemplar.rank}"
        options = f"bank={bank.name}" + ("&source=index" if source == "index" else "")
        has_picture = source == "index" or is_pictured(exemplar)
        return ExemplarInfo(
            **vars(exemplar),
            source=source,
            box=patch_box(exemplar.patch_id, spec, *size) if size else None,
            crop_url=f"{path}/crop?{options}" if has_picture else None,
            photo_url=f"{path}/photo?{options}" if has_picture else None,
        )

    if source == "bank":
        chosen = bank.exemplars(class_id, query.concept, query.limit)
    else:
        limit = query.limit or len(indexed)
        chosen = [e for e in indexed if query.concept in (None, e.concept) and e.rank <= limit]
    return ExemplarList(exemplars=[describe(exemplar) for exemplar in chosen], sources=sources)


@router.get("/{concept}/{rank}/crop", **_JPEG)
async def get_crop(
    model: str,
    id: ClassName,
    concept: int,
    rank: int,
    query: Annotated[PictureQuery, Query()],
    service: TheService,
) -> Response:
    """An exemplar's `box`: the stored crop, or else cut from its photo at the photo's own size."""
    return await _picture("crop", model, id, (concept, rank), query, service)


@router.get("/{concept}/{rank}/photo", **_JPEG)
async def get_exemplar_photo(
    model: str,
    id: ClassName,
    concept: int,
    rank: int,
    query: Annotated[PictureQuery, Query()],
    service: TheService,
) -> Response:
    """An exemplar's whole photo, upright and reduced."""
    return await _picture("photo", model, id, (concept, rank), query, service)


async def _picture(
    kind: Picture,
    model: str,
    class_name: str,
    place: tuple[int, int],
    query: PictureQuery,
    service: Service,
) -> Response:
    settings, store = service.settings, service.store

    def locate() -> bytes | tuple[int, partial[bytes]]:
        spec = find_model(settings.home, model)
        bank, class_id = bank_with_class(store, spec, query.bank, class_name)
        if stored := store.crops(bank, query.source).picture(class_id, *place, kind):
            return stored
        exemplar = {(e.concept, e.rank): e for e in bank.exemplars(class_id)}.get(place)
        if exemplar is None or query.source == "index":
            raise NotFound("The class has no such exemplar; its exemplars route lists them.")
        data = PhotoFinder(settings.image_roots).read(exemplar.rel_path, settings.max_image_bytes)
        header = images.probe(data, max_pixels=settings.max_pixels)
        check_proportions(header.width, header.height, exemplar)
        if kind == "photo":
            return shrinking(data, _PHOTO_SIDE, settings.max_pixels)
        cut = partial(cut_crop, data, exemplar.patch_id, spec, settings.max_pixels)
        return header.decode_bytes, cut

    found = await asyncio.to_thread(locate)
    picture = found if isinstance(found, bytes) else await service.budget.run(*found)
    return Response(picture, media_type="image/jpeg")


def _photo_size(exemplar: Exemplar) -> tuple[int, int] | None:
    return (exemplar.width, exemplar.height) if exemplar.width and exemplar.height else None
