"""The two places where a photo is explained: in this process, or on a server."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from itertools import count
from typing import TYPE_CHECKING

from tokencx.cli.terminal import say
from tokencx.client import AsyncClient
from tokencx_core.catalog import find_model
from tokencx_core.classes import ClassList, imagenet_classes, named_classes
from tokencx_core.exports.sheet_crops import CropSource
from tokencx_core.schemas.answer import BankUsed, ExplainAnswer, Naming
from tokencx_core.schemas.listings import ExemplarInfo
from tokencx_core.schemas.options import ExplainOptions, ModelOptions
from tokencx_core.selection import NO_BANK, Pinned, has_bank, model_for_run
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus

if TYPE_CHECKING:
    from tokencx_api.service import Service


@dataclass(frozen=True)
class Backend:
    explain: Callable[[bytes], Awaitable[ExplainAnswer]]
    names: Callable[[BankUsed, int], Awaitable[Mapping[int, Naming]]]  # of a class's concepts
    pinned: Pinned
    crops: CropSource
    classes: ClassList


@dataclass(frozen=True)
class _ServerCrops:
    client: AsyncClient
    model: str

    async def exemplars(self, bank: str, class_id: int) -> list[ExemplarInfo]:
        return await self.client.exemplars(self.model, class_id, bank=bank)

    async def crop(self, bank: str, class_id: int, exemplar: ExemplarInfo) -> bytes:
        return await self.client.crop(self.model, class_id, exemplar, bank)


@asynccontextmanager
async def in_process(options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    from tokencx_api.exemplars import LocalCrops

    service, model = await _start(options, settings)

    async def explain(data: bytes) -> ExplainAnswer:
        prepared = await service.prepare(data, asked, with_preview=False, started=time.time())
        # As in a job: no deadline, and no bank that has become active since the start.
        task = replace(prepared.task, deadline=None, bank=asked.bank or NO_BANK)
        return (await service.explain(replace(prepared, task=task))).answer

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, Naming]:
        return service.names.with_suggestions(model, bank, class_id)

    try:
        spec = await service.check(options.model_copy(update={"model": model}))
        settled = service.settle(spec, options)
        asked = ExplainOptions(**dict(settled.options))
        yield Backend(explain, names, settled, LocalCrops(service, model), spec.classes)
    finally:
        await service.queue.close()


async def _start(options: ModelOptions, settings: Settings) -> tuple["Service", str]:
    """Loads only the model that will answer. If that one fails, the next one is tried."""
    for name in settings.models:  # a mistyped name shows before torch is imported
        find_model(settings.home, name)
    from tokencx_api.service import Service
    from tokencx_bank_store import BankStore
    from tokencx_worker.serving.embedded import EmbeddedQueue

    store = BankStore(settings.home)
    statuses = {name: ModelStatus(name, "loading") for name in store.preferred_models(settings)}
    while True:
        model = model_for_run([*statuses.values()], options, store.has)
        own = settings.model_copy(update={"models": (model,)})
        service = Service(own, EmbeddedQueue(own, takes_jobs=False))
        await service.queue.start()
        async with AsyncExitStack() as unless_ready:
            unless_ready.push_async_callback(service.queue.close)
            (statuses[model],) = await _wait_for(model, service.queue.models)
            if statuses[model].state == "ready":
                unless_ready.pop_all()
                return service, model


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
        statuses, model = await models(), ""
        # If the model fails while it is awaited, the choice falls on the next.
        while model != (model := model_for_run(statuses, options, has_bank(await client.banks()))):
            statuses = await _wait_for(model, models)
        settled = await _settle_on_server(client, model, options)
        labels = (await client.model(model)).labels
        classes = imagenet_classes() if labels is None else named_classes(tuple(labels))
        yield Backend(explain, names, settled, _ServerCrops(client, model), classes)


async def _settle_on_server(client: AsyncClient, model: str, options: ModelOptions) -> Pinned:
    """What `Service.settle` reads from the disk, asked over HTTP."""
    served = await client.model(model)
    bank = options.bank or served.active_bank
    banks = {info.name: info.sha256 for info in await client.banks() if info.model == model}
    asked = {name.casefold() for name in options.concepts}
    listed = await client.saved_concepts(model) if asked else []
    saved = {info.name: info.sha256 for info in listed if info.name.casefold() in asked}
    pinned = options.model_copy(update={"model": model, "bank": bank})
    return Pinned(pinned, served.digest, banks.get(bank or ""), saved)


async def _wait_for(
    name: str, models: Callable[[], Awaitable[list[ModelStatus]]]
) -> list[ModelStatus]:
    """The statuses once that model is ready or has failed."""
    for turn in count():
        statuses = await models()
        if not any((status.name, status.state) == (name, "loading") for status in statuses):
            break
        if turn == 0:
            say(f"Waiting for {name} to load")
        await asyncio.sleep(0.1)
    return statuses
