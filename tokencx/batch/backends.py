"""The two places where a photo is explained: in this process, or on a server."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokencx.cli.terminal import say
from tokencx.client import AsyncClient
from tokencx_core.catalog import find_model
from tokencx_core.schemas import (
    BankUsed,
    ExplainAnswer,
    ExplainOptions,
    ModelOptions,
    Naming,
)
from tokencx_core.settings import Settings
from tokencx_core.settling import Settled, choose_model
from tokencx_core.tasks import ModelStatus


@dataclass(frozen=True)
class Backend:
    explain: Callable[[bytes], Awaitable[ExplainAnswer]]
    names: Callable[[BankUsed, int], Awaitable[Mapping[int, Naming]]]  # of a class's concepts
    settled: Settled


@asynccontextmanager
async def in_process(options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    for name in settings.models:  # a mistyped name shows before torch is imported
        find_model(settings.home, name)
    from tokencx_api.service import Service
    from tokencx_worker.queues.embedded import EmbeddedQueue

    service = Service(settings, EmbeddedQueue(settings))

    async def explain(data: bytes) -> ExplainAnswer:
        prepared = await service.prepare(data, asked, with_preview=False, started=time.time())
        return (await service.explain(prepared)).answer

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, Naming]:
        return service.names.with_suggestions(model, bank, class_id)

    await service.queue.start()
    try:
        model = await _ready_model(options.model, service.queue.models)
        spec = await service.check(options.model_copy(update={"model": model}))
        settled = service.settle(spec, options)
        asked = ExplainOptions(**dict(settled.options))
        yield Backend(explain, names, settled)
    finally:
        await service.queue.close()


@asynccontextmanager
async def on_server(url: str, options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    async def models() -> list[ModelStatus]:
        return [ModelStatus(m.name, m.state, m.device, m.reason) for m in await client.models()]

    async def explain(data: bytes) -> ExplainAnswer:
        return await client.explain(data, **dict(settled.options))

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, Naming]:
        detail = await client.class_detail(model, class_id, bank.name)
        return {
            c.id: Naming(c.name, c.suggested_name, c.suggestion_confidence) for c in detail.concepts
        }

    patience = settings.request_timeout
    async with AsyncClient(url, timeout=patience + 10, retry_for=patience) as client:
        model = await _ready_model(options.model, models)
        settled = await _settle_on_server(client, model, options)
        yield Backend(explain, names, settled)


async def _settle_on_server(client: AsyncClient, model: str, options: ModelOptions) -> Settled:
    """What `Service.settle` reads from the disk, asked over HTTP."""
    served = await client.model(model)
    bank = options.bank or served.active_bank
    banks = {info.name: info.sha256 for info in await client.banks() if info.model == model}
    asked = {name.casefold() for name in options.concepts}
    listed = await client.saved_concepts(model) if asked else []
    saved = {info.name: info.sha256 for info in listed if info.name.casefold() in asked}
    pinned = options.model_copy(update={"model": model, "bank": bank})
    return Settled(pinned, served.digest, banks.get(bank or ""), saved)


async def _ready_model(name: str | None, models: Callable[[], Awaitable[list[ModelStatus]]]) -> str:
    """Wait for the preferred model."""
    awaited = None
    while True:
        statuses = await models()
        alive = [s for s in statuses if s.state != "failed" and name in (None, s.name)]
        if not alive or alive[0].state == "ready":
            return choose_model(statuses, name)
        if alive[0].name != awaited:
            awaited = alive[0].name
            say(f"Waiting for {awaited} to load")
        await asyncio.sleep(0.1)
