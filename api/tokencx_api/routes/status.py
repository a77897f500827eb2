"""What is served, and whether it can answer."""

import asyncio
from contextlib import suppress
from typing import Annotated

from fastapi import APIRouter, Query, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest
from pydantic import BaseModel, ConfigDict, Field

from tokencx_api.guards.keys import IsAdmin
from tokencx_api.guards.private_paths import without_paths
from tokencx_api.routes import TheService
from tokencx_api.service import Service
from tokencx_core.answers import class_name
from tokencx_core.errors import NotReady, TokencxError
from tokencx_core.jobs.store import Jobs
from tokencx_core.methods import METHODS, TOKEN_CX
from tokencx_core.schemas.answer import ClassMatch, ClassMatches, Grid
from tokencx_core.schemas.listings import (
    Health,
    MethodInfo,
    MethodList,
    ModelDetail,
    ModelInfo,
    ModelList,
)
from tokencx_core.selection import choose_model
from tokencx_core.tasks import ModelStatus

router = APIRouter(tags=["status"])
probes = APIRouter(tags=["status"])  # these need no key


@router.get("/models")
async def list_models(is_admin: IsAdmin, service: TheService) -> ModelList:
    """The served models in order of preference, and why one is not ready."""
    statuses = await service.models()
    return ModelList(
        models=[await asyncio.to_thread(_describe, service, s, is_admin) for s in statuses]
    )


@router.get("/models/{model}")
async def get_model(model: str, is_admin: IsAdmin, service: TheService) -> ModelDetail:
    """One served model, with its own labels."""
    status = await _served(service, model)
    labels = (await asyncio.to_thread(service.specs.of, status)).class_labels
    info = await asyncio.to_thread(_describe, service, status, is_admin)
    return ModelDetail(**dict(info), labels=None if labels is None else list(labels))


class ClassSearch(BaseModel):
    model_config = ConfigDict(extra="forbid")

    q: str = Field("", max_length=200, description="An index, or part of a synset or label.")
    limit: int = Field(50, ge=1, le=1000)


@router.get("/models/{model}/classes")
async def search_classes(
    model: str, query: Annotated[ClassSearch, Query()], service: TheService
) -> ClassMatches:
    """Search the classes that the option `target` accepts. The best match comes first."""
    status = await _served(service, model)

    def search() -> ClassMatches:
        spec = service.specs.of(status)
        found = spec.classes.search(query.q)
        names = [
            ClassMatch(**class_name(spec, info.class_id), aliases=list(info.aliases))
            for info in found[: query.limit]
        ]
        return ClassMatches(total=len(found), classes=names)

    return await asyncio.to_thread(search)


@router.get("/methods")
async def list_methods(service: TheService) -> MethodList:
    """The values of the option `method`: which served models each fits, and what it costs."""
    specs = []
    with suppress(NotReady):  # the methods are known even when no worker is
        for status in await service.models():
            with suppress(TokencxError):
                specs.append(await asyncio.to_thread(service.specs.of, status))
    return MethodList(
        methods=[
            MethodInfo(
                name=name,
                title=method.title or name,
                description=method.description,
                models=[spec.name for spec in specs if method.fits(spec)],
                concepts=name == TOKEN_CX,
                per_class=method.per_class,
                passes=method.passes,
                samples=method.samples,
            )
            for name, method in METHODS.items()
        ]
    )


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(service: TheService) -> Response:
    """This API process's metrics, for Prometheus."""
    metrics, queue = service.metrics, service.queue
    try:
        waiting, statuses = await queue.waiting(), await service.models()
    except NotReady:  # metrics matter most in an outage
        waiting, statuses = 0, []
    unfinished = await asyncio.to_thread(Jobs(service.settings.home).unfinished)
    photos = sum((its.total or 0) - its.done for _, its in unfinished if its.kind == "explain")
    metrics.queue_depth.labels("single").set(waiting)
    metrics.queue_depth.labels("bulk").set(photos)
    metrics.ready_models.set(sum(status.state == "ready" for status in statuses))
    metrics.unfinished_jobs.set(len(unfinished))
    await asyncio.to_thread(metrics.predictions.read_jobs)
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@probes.get("/healthz")
async def health() -> Health:
    """200 while the process is alive."""
    return Health(status="alive")


@probes.get("/readyz")
async def readiness(service: TheService) -> Health:
    """200 if a model can answer now; otherwise 503, with the reason."""
    statuses = await service.models()
    if not any(status.state == "ready" for status in statuses):
        choose_model(statuses, None)  # raises, and says why
    return Health(status="ready")


async def _served(service: Service, name: str) -> ModelStatus:
    statuses = {status.name: status for status in await service.models()}
    if name not in statuses:
        choose_model([*statuses.values()], name)  # raises, and says why
    return statuses[name]


def _describe(service: Service, status: ModelStatus, is_admin: bool) -> ModelInfo:
    spec = active = None
    with suppress(TokencxError):  # a model that cannot be described has failed, and says why
        spec = service.specs.of(status)
        active = service.store.active(status.name)
    return ModelInfo(
        name=status.name,
        state=status.state,
        device=status.device,
        reason=status.reason if is_admin else without_paths(status.reason, service.settings),
        input_size=spec and spec.input_size,
        grid=spec and Grid(rows=spec.grid[0], columns=spec.grid[1]),
        active_bank=active,
        input_width=spec and spec.size[1],
        crops=spec and spec.crop is not None,
        has_head=spec and spec.has_head,
        classes=spec and len(spec.classes),
        digest=spec and spec.digest,
        activation=spec.activation if spec and spec.has_head else None,
        multi_label=spec and spec.multi_label,
    )
