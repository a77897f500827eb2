"""The application: routes, error handlers and the life of the queue."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import FastAPI
from fastapi_offline import FastAPIOffline
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware

from tokencx_api import label_studio, problems, web
from tokencx_api.guards.gate import Gate
from tokencx_api.guards.keys import NEEDS_KEY, Keys
from tokencx_api.guards.policy import BrowserPolicy
from tokencx_api.guards.prefix import PathPrefix
from tokencx_api.guards.request_log import RequestLog
from tokencx_api.jobs.keeper import JobKeeper
from tokencx_api.routes import (
    audits,
    banks,
    concepts,
    exemplars,
    explain,
    jobs,
    status,
    tasks,
)
from tokencx_api.service import Service
from tokencx_core import VERSION
from tokencx_core.settings import Settings
from tokencx_core.tasks import Queue

_LARGE_ANSWER_BYTES = 4096
_INTRODUCTION = (
    "Where the server has keys, send one as a Bearer token, or as the password of Basic "
    "authentication with any user. Every answer carries an `X-Request-ID`, which is yours if you "
    "sent one of up to 64 letters, digits, dots, dashes and underscores."
)


def create_app(
    settings: Settings, queue: Queue, check_home: Callable[[], None] = lambda: None
) -> FastAPI:
    """`check_home` raises while this process does not share its home with the others."""
    service = Service(settings, queue)
    keeper = JobKeeper(service)

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        await queue.start()
        expiring = asyncio.create_task(keeper.keep_expiring())
        try:
            yield
        finally:
            keeper.stop()
            await expiring
            await queue.close()

    app = FastAPIOffline(
        title="tokencx",
        version=VERSION,
        summary="Shows why a vision model gave an image its class.",
        description=f"{_INTRODUCTION}\n\n{problems.reference()}",
        docs_url=None,  # its page has an inline script; ours uses the same offline files
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
        lifespan=lifespan,
    )
    app.state.service = service
    app.state.keeper = keeper
    app.state.keys = Keys(settings.api_keys)
    for routes in (
        explain,
        status,
        banks,
        exemplars,
        jobs,
        audits,
        tasks,
        concepts,
        label_studio,
    ):
        app.include_router(routes.router, responses=problems.RESPONSES, dependencies=[NEEDS_KEY])
    app.include_router(status.probes, responses=problems.RESPONSES)
    web.install(app)
    problems.install(app)
    _describe_exports(app)
    _guard(app, service, check_home)
    return app


def _guard(app: FastAPI, service: Service, check_home: Callable[[], None]) -> None:
    """A request passes these from the last to the first."""
    settings = service.settings
    app.add_middleware(
        Gate, settings=settings, keys=app.state.keys, routes=app.routes, check_home=check_home
    )
    app.add_middleware(BrowserPolicy)
    app.add_middleware(PathPrefix, kept=settings.path_prefix)
    if settings.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=settings.cors_origins,
            allow_methods=["*"],
            allow_headers=["*"],
            allow_private_network=True,
            expose_headers=["*"],
        )
    # Maps are digits, on which higher levels take several times as long and gain little.
    app.add_middleware(GZipMiddleware, minimum_size=_LARGE_ANSWER_BYTES, compresslevel=1)
    app.add_middleware(RequestLog, metrics=service.metrics)


def _describe_exports(app: FastAPI) -> None:
    """Three labeling formats are JSON too, and FastAPI lists only the route's own model."""
    describe = app.openapi
    answers = [
        {"$ref": "#/components/schemas/ExplainAnswer"},
        {"title": "format=coco", "type": "object", "required": ["images", "annotations"]},
        {"title": "format=labelme", "type": "object", "required": ["shapes"]},
        {"title": "format=label_studio", "type": "array", "items": {"type": "object"}},
    ]

    def described() -> dict[str, Any]:
        document = describe()
        content = document["paths"]["/explain"]["post"]["responses"]["200"]["content"]
        content["application/json"]["schema"] = {"anyOf": answers}
        return document

    app.openapi = described  # type: ignore[method-assign]
