"""`POST /explain`."""

import asyncio
import time
from dataclasses import replace
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response

from tokencx_api.exemplars import LocalCrops
from tokencx_api.formats import choose_format
from tokencx_api.guards.keys import IsAdmin
from tokencx_api.routes import TheService, while_connected
from tokencx_api.uploads import read_upload
from tokencx_core.exports.formats import FORMATS
from tokencx_core.exports.sheet_crops import CropFinder
from tokencx_core.methods import METHODS
from tokencx_core.preparing import named_by_option
from tokencx_core.regions import BYTES_PER_PIXEL, with_known_classes
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import ExplainOptions

router = APIRouter(tags=["explain"])


def _describe_request() -> dict[str, Any]:
    """The route reads its own body, so FastAPI cannot infer this."""
    options = ExplainOptions.model_json_schema()["properties"]
    for option in options.values():
        option.update(option.pop("anyOf", [{}])[0])  # a query has no null
        if option["default"] in (None, []):
            del option["default"]
    options["format"]["enum"] = list(FORMATS)
    options["method"]["enum"] = list(METHODS)
    file = {"type": "string", "format": "binary"}
    encoded = {"type": "string", "contentEncoding": "base64"}
    return {
        "parameters": [
            {"name": name, "in": "query", "description": option["description"], "schema": option}
            for name, option in options.items()
        ],
        "requestBody": {
            "required": True,
            "description": "The photo, whose name and declared type do not matter. `image_base64` "
            "may be a `data:` URL. Each query option may be a field of the form or JSON too.",
            "content": {
                "multipart/form-data": {"schema": _object("image", file)},
                "application/octet-stream": {"schema": file},
                "application/json": {"schema": _object("image_base64", encoded)},
            },
        },
    }


def _object(field: str, schema: dict[str, str]) -> dict[str, Any]:
    return {"type": "object", "required": [field], "properties": {field: schema}}


@router.post(
    "/explain",
    response_model=ExplainAnswer,
    responses={200: {"content": {option.media_type: {} for option in FORMATS.values()}}},
    openapi_extra=_describe_request(),
)
async def explain(request: Request, service: TheService, is_admin: IsAdmin) -> Response:
    """Which concepts the model saw in a photo, where, and how strongly."""
    started = time.time()
    data, options = await read_upload(request, service.settings)
    chosen = choose_format(options.format, request.headers.get("accept", ""))
    asked = options.for_regions() if chosen.export else options
    async with while_connected(request):
        prepared = await service.prepare(
            data, asked, with_preview=chosen.needs_preview, started=started
        )
        del data  # a full queue must not hold every upload
        with named_by_option():
            options = with_known_classes(options, prepared.spec.classes)
        result = await service.explain(prepared)
    if chosen.needs_preview:
        source = LocalCrops(service, result.answer.model, is_admin)
        crops = await CropFinder(source).for_sheet(result.answer, options.max_concepts)
        result = replace(result, crops=crops)
    render = partial(chosen.render, result, options)
    if chosen.export:
        pixels = result.answer.image.width * result.answer.image.height
        body = await service.budget.run(BYTES_PER_PIXEL * pixels, render)
    elif chosen.needs_preview:
        body = await asyncio.to_thread(render)
    else:
        body = render()  # pydantic holds the GIL, so a thread would only add to the cost
    return Response(body, media_type=chosen.media_type, headers={"Vary": "Accept"})
