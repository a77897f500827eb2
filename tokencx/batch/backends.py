"""The two places where a photo is explained: in this process, or on a server."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from dataclasses import dataclass

from tokencx.cli.terminal import say
from tokencx.client import AsyncClient
from tokencx_api.explainer import Explainer, choose_model
from tokencx_bank_store import BankStore
from tokencx_bank_store.saved import SavedInfo
from tokencx_core.catalog import find_model
from tokencx_core.schemas import (
    BankUsed,
    ExplainAnswer,
    ExplainOptions,
    ListedConcept,
    ModelOptions,
)
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus


@dataclass(frozen=True)
class Backend:
    explain: Callable[[bytes], Awaitable[ExplainAnswer]]
    names: Callable[[BankUsed, int], Awaitable[Mapping[int, str | None]]]  # of a class's concepts
    options: ModelOptions  # names the model and the bank, so that they answer the whole run
    state: tuple[str | None, ...]  # stands for the model, the bank and the saved concepts


@asynccontextmanager
async def here(options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    for name in settings.models:  # a mistyped name shows before torch is imported
        find_model(settings.home, name)
    from tokencx_worker.embedded import EmbeddedQueue

    explainer, store = Explainer(settings, EmbeddedQueue(settings)), BankStore(settings.home)

    async def explain(data: bytes) -> ExplainAnswer:
        prepared = await explainer.prepare(data, asked, with_preview=False, started=time.time())
        return (await explainer.explain(prepared)).answer

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, str | None]:
        return explainer.names.of(model, bank, class_id)

    await explainer.queue.start()
    try:
        model = await _ready_model(options.model, explainer.queue.models)
        bank = options.bank or store.active(model)
        options = options.model_copy(update={"model": model, "bank": bank})
        spec = await explainer.check(options)
        sha256 = store.open(spec, bank).sha256 if bank else None
        state = spec.digest, sha256, *_checksums(options, explainer.saved.of(model))
        asked = ExplainOptions(**dict(options))
        yield Backend(explain, names, options, state)
    finally:
        await explainer.queue.close()


@asynccontextmanager
async def on_server(url: str, options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    async def models() -> list[ModelStatus]:
        return [ModelStatus(m.name, m.state, m.device, m.reason) for m in await client.models()]

    async def explain(data: bytes) -> ExplainAnswer:
        return await client.explain(data, **dict(options))

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, str | None]:
        detail = await client.class_detail(model, class_id, bank.name)
        return {concept.id: concept.name for concept in detail.concepts}

    patience = settings.request_timeout
    async with AsyncClient(url, timeout=patience + 10, retry_for=patience) as client:
        model = await _ready_model(options.model, models)
        banks = [info for info in await client.banks() if info.model == model]
        bank = options.bank or next((info.name for info in banks if info.active), None)
        sha256 = next((info.sha256 for info in banks if info.name == bank), None)
        options = options.model_copy(update={"model": model, "bank": bank})
        digest = next(info.digest for info in await client.models() if info.name == model)
        saved = await client.saved_concepts(model) if options.concepts else []
        yield Backend(explain, names, options, (digest, sha256, *_checksums(options, saved)))


def _checksums(options: ModelOptions, saved: Sequence[SavedInfo | ListedConcept]) -> list[str]:
    asked = {name.casefold() for name in options.concepts}
    return [info.sha256 for info in saved if info.name.casefold() in asked]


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
