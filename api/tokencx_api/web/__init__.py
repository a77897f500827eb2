"""The web page and the API reference: static files, and the routes that only the page needs."""

import asyncio
import mimetypes
from pathlib import Path

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.responses import FileResponse
from fastapi.staticfiles import StaticFiles

from tokencx_api.crops import shrinking
from tokencx_api.guards.keys import NEEDS_KEY
from tokencx_api.guards.sites import may_be_admin
from tokencx_api.routes import TheService
from tokencx_api.uploads import read_upload
from tokencx_api.web import folders, layers, regions
from tokencx_core.errors import Unauthorized

STATIC = Path(__file__).parent / "static"
PREVIEW_SIDE = 1024

_router = APIRouter(include_in_schema=False)


def install(app: FastAPI) -> None:
    mimetypes.add_type("text/javascript", ".js")  # Windows may say text/plain, which never runs
    app.include_router(_router)
    app.include_router(regions.router)
    app.include_router(layers.router)
    app.include_router(folders.router)
    app.mount("/static", StaticFiles(directory=STATIC))


@_router.api_route("/", methods=["GET", "HEAD"])
async def front_page() -> Response:
    return FileResponse(STATIC / "index.html")


@_router.api_route("/docs", methods=["GET", "HEAD"])
async def reference() -> Response:
    return FileResponse(STATIC / "docs.html")


@_router.get("/web/access")
async def access(request: Request, service: TheService) -> dict[str, bool]:
    """What the caller may do. Never a 401, on which a browser opens its own password box."""
    settings = service.settings
    try:
        is_admin = request.app.state.keys.is_admin(request.headers.get("authorization", ""))
    except Unauthorized:
        return {"keys": True, "allowed": False}
    return {
        "keys": bool(settings.api_keys),
        "allowed": True,
        "admin": is_admin and may_be_admin(request.headers, settings),
        "folders": bool(settings.image_roots),
    }


@_router.post("/web/preview", dependencies=[NEEDS_KEY])
async def preview(request: Request, service: TheService) -> Response:
    """The photo as the model sees it, since browsers lack some formats and turn others wrongly."""
    data, _ = await read_upload(request, service.settings)
    work = await asyncio.to_thread(shrinking, data, PREVIEW_SIDE, service.settings.max_pixels)
    return Response(await service.budget.run(*work), media_type="image/jpeg")
