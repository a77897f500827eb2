"""What is served, and whether it can answer."""

import asyncio
from contextlib import suppress
from pathlib import Path

from fastapi import APIRouter, Response
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, generate_latest

from tokencx_api.explainer import choose_model
from tokencx_api.routes import TheExplainer, TheStore
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.errors import NotReady, TokencxError
from tokencx_core.jobs import Jobs
from tokencx_core.methods import METHODS, TOKEN_CX
from tokencx_core.schemas import Grid, Health, MethodInfo, MethodList, ModelInfo, ModelList
from tokencx_core.tasks import ModelStatus

router = APIRouter(tags=["status"])
probes = APIRouter(tags=["status"])  # these need no key


@router.get("/models")
async def list_models(explainer: TheExplainer, store: TheStore) -> ModelList:
    """The served models in order of preference, and why one is not ready."""
    home, statuses = explainer.settings.home, await explainer.queue.models()
    return ModelList(models=[await asyncio.to_thread(_describe, home, store, s) for s in statuses])


@router.get("/methods")
async def list_methods(explainer: TheExplainer) -> MethodList:
    """The values of the option `method`: which served models each fits, and what it costs."""
    specs = []
    with suppress(NotReady):  # the methods are known even when no worker is
        for status in await explainer.queue.models():
            with suppress(TokencxError):
                specs.append(
                    await asyncio.to_thread(find_model, explainer.settings.home, status.name)
                )
    return MethodList(
        methods=[
            MethodInfo(
                name=name,
                description=method.description,
                models=[spec.name for spec in specs if method.fits(spec)],
                concepts=name == TOKEN_CX,
                passes=method.passes,
                samples=method.samples,
            )
            for name, method in METHODS.items()
        ]
    )


@router.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
async def get_metrics(explainer: TheExplainer) -> Response:
    """This API process's metrics, for Prometheus."""
    metrics, queue = explainer.metrics, explainer.queue
    try:
        waiting, statuses = await queue.waiting(), await queue.models()
    except NotReady:  # metrics matter most in an outage
        waiting, statuses = {}, []
    metrics.queue_depth.clear()
    for lane, count in waiting.items():
        metrics.queue_depth.labels(lane).set(count)
    metrics.ready_models.set(sum(status.state == "ready" for status in statuses))
    unfinished = await asyncio.to_thread(Jobs(explainer.settings.home).unfinished)
    metrics.unfinished_jobs.set(len(unfinished))
    return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_PLAIN_0_0_4)


@probes.get("/healthz")
async def health() -> Health:
    """200 while the process is alive."""
    return Health(status="alive")


@probes.get("/readyz")
async def readiness(explainer: TheExplainer) -> Health:
    """200 if a model can answer now; otherwise 503, with the reason."""
    choose_model(await explainer.queue.models(), None)
    return Health(status="ready")


def _describe(home: Path, store: BankStore, status: ModelStatus) -> ModelInfo:
    spec = active = None
    with suppress(TokencxError):  # a model that cannot be described has failed, and says why
        spec = find_model(home, status.name)
        active = store.active(status.name)
    return ModelInfo(
        name=status.name,
        state=status.state,
        device=status.device,
        reason=status.reason,
        input_size=spec and spec.input_size,
        grid=spec and Grid(rows=spec.grid[0], columns=spec.grid[1]),
        active_bank=active,
    )
