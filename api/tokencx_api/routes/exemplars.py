"""A class's exemplars and their pictures."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import Field

from tokencx_api.exemplars import ClassExemplars
from tokencx_api.guards.keys import IsAdmin
from tokencx_api.routes import TheService
from tokencx_api.routes.banks import BankQuery, ClassName, bank_with_class
from tokencx_api.service import Service
from tokencx_bank_store.crops import Picture, Source
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.listings import SOURCES, ExemplarList

router = APIRouter(prefix="/banks/{model}/classes/{id}/exemplars", tags=["banks"])

_JPEG: dict[str, Any] = {
    "response_class": Response,
    "responses": {200: {"content": {"image/jpeg": {}}}},
}


class ExemplarQuery(BankQuery):
    concept: int | None = Field(
        None, ge=0, description="A concept's id. The default is every concept."
    )
    limit: int | None = Field(
        None, ge=1, le=1000, description="Return at most this many exemplars for each concept."
    )
    source: Source | None = Field(
        None, description=f"{SOURCES} The default is `bank`, unless only `index` has pictures."
    )


class PictureQuery(BankQuery):
    source: Source = Field("bank", description=SOURCES)


@router.get("")
def list_exemplars(
    model: str,
    id: ClassName,
    query: Annotated[ExemplarQuery, Query()],
    service: TheService,
    is_admin: IsAdmin,
) -> ExemplarList:
    """The photos, and the places in them, that activate each concept most."""
    own = _open(service, model, query.bank, id, is_admin)
    if query.concept is not None and query.concept >= own.bank.rank:
        raise InvalidOption(
            f"The option 'concept' must be from 0 to {own.bank.rank - 1} in this bank."
        )
    return own.listed(query.concept, query.limit, query.source)


@router.get("/{concept}/{rank}/crop", **_JPEG)
async def get_crop(
    model: str,
    id: ClassName,
    concept: int,
    rank: int,
    query: Annotated[PictureQuery, Query()],
    service: TheService,
    is_admin: IsAdmin,
) -> Response:
    """An exemplar's `box`: the stored crop, or else cut from its photo at the photo's own size."""
    return await _picture("crop", model, id, (concept, rank), query, service, is_admin)


@router.get("/{concept}/{rank}/photo", **_JPEG)
async def get_exemplar_photo(
    model: str,
    id: ClassName,
    concept: int,
    rank: int,
    query: Annotated[PictureQuery, Query()],
    service: TheService,
    is_admin: IsAdmin,
) -> Response:
    """An exemplar's whole photo, upright and reduced."""
    return await _picture("photo", model, id, (concept, rank), query, service, is_admin)


async def _picture(
    kind: Picture,
    model: str,
    class_name: str,
    place: tuple[int, int],
    query: PictureQuery,
    service: Service,
    is_admin: bool,
) -> Response:
    own = await asyncio.to_thread(_open, service, model, query.bank, class_name, is_admin)
    return Response(await own.picture(kind, *place, query.source), media_type="image/jpeg")


def _open(
    service: Service, model: str, bank: str | None, class_name: str, is_admin: bool
) -> ClassExemplars:
    spec = find_model(service.settings.home, model)
    return ClassExemplars(
        service, spec, *bank_with_class(service.store, spec, bank, class_name), is_admin
    )
