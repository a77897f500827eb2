"""The two places where a photo is explained: in this process, or on a server."""

import asyncio
import threading
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from itertools import count
from typing import TYPE_CHECKING

from tokencx.batch.grouping import Explain, in_groups
from tokencx.cli.terminal import say
from tokencx.client import AsyncClient
from tokencx.client.inputs import PHOTO_ERRORS
from tokencx_core.catalog import find_model
from tokencx_core.classes import ClassList, imagenet_classes, named_classes
from tokencx_core.errors import InvalidOption, TokencxError, TooLarge
from tokencx_core.exports.sheet_crops import CropSource
from tokencx_core.preparing import PreparedPhoto
from tokencx_core.schemas.answer import BankUsed, ExplainAnswer, Naming
from tokencx_core.schemas.listings import ExemplarInfo
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import (
    Pinned,
    has_bank,
    model_for_run,
    named_checksums,
    requests_at_once,
)
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome

if TYPE_CHECKING:
    from tokencx_worker.serving.embedded import EmbeddedQueue

Results = AsyncGenerator[ExplainAnswer | TokencxError, None]


@dataclass(frozen=True)
class Backend:
    explain: Explain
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
    """Load the model here, and explain the photos with the runner that a job's chunks have."""
    queue, model = await _start(options, settings)

    from tokencx_api.exemplars import LocalCrops
    from tokencx_api.service import Service
    from tokencx_bank_store.job_inputs import pin
    from tokencx_worker.serving.photos.runner import photos_per_pass, run_photos, run_task_maker

    service, is_running = Service(settings, queue), threading.Event()

    async def decode(data: bytes) -> PreparedPhoto | TokencxError:
        try:
            return await service.decode(data, spec, make_task, with_preview=False)
        except TokencxError as error:
            return error

    async def explain_group(files: Sequence[bytes]) -> Results:
        photos = await asyncio.gather(*map(decode, files))
        tasks = deque(photo.task for photo in photos if isinstance(photo, PreparedPhoto))
        outcomes: deque[Outcome | TokencxError] = deque()
        for photo in photos:
            if isinstance(photo, TokencxError):
                yield photo
                continue
            if not outcomes:  # one pass at a time, so that a stopped run keeps what it has
                count = min(photos_per_pass(queue.explainer, photo.task), len(tasks))
                batch = [tasks.popleft() for _ in range(count)]
                outcomes += await asyncio.to_thread(
                    run_photos, queue.explainer, batch, is_running.is_set
                )
            if isinstance(outcome := outcomes.popleft(), TokencxError):
                yield outcome
            else:
                yield photo.answer(outcome, 0, service.names.with_suggestions)

    async def names(bank: BankUsed, class_id: int) -> Mapping[int, Naming]:
        return service.names.with_suggestions(model, bank, class_id)

    is_running.set()
    try:
        spec = await service.check(options.model_copy(update={"model": model}))
        pinned = pin(service.store, spec, options)
        make_task = run_task_maker(spec, pinned.options)
        async with in_groups(explain_group) as explain:
            yield Backend(explain, names, pinned, LocalCrops(service, model), spec.classes)
    finally:
        is_running.clear()
        await queue.close()


async def _start(options: ModelOptions, settings: Settings) -> tuple["EmbeddedQueue", str]:
    """Loads only the model that will answer. If that one fails, the next one is tried."""
    for name in settings.models:  # a mistyped name shows before torch is imported
        find_model(settings.home, name)
    from tokencx_bank_store import BankStore
    from tokencx_worker.serving.embedded import EmbeddedQueue

    store = BankStore(settings.home)
    statuses = {name: ModelStatus(name, "loading") for name in store.preferred_models(settings)}
    while True:
        model = model_for_run([*statuses.values()], options, store.has)
        own = settings.model_copy(update={"models": (model,)})
        queue = EmbeddedQueue(own, takes_jobs=False)
        await queue.start()
        async with AsyncExitStack() as unless_ready:
            unless_ready.push_async_callback(queue.close)
            (statuses[model],) = await _wait_for(model, queue.models)
            if statuses[model].state == "ready":
                unless_ready.pop_all()
                return queue, model


@asynccontextmanager
async def on_server(url: str, options: ModelOptions, settings: Settings) -> AsyncIterator[Backend]:
    """Upload the photos as jobs, and delete each job from the server once it has been read."""

    async def models() -> list[ModelStatus]:
        return [ModelStatus(m.name, m.state, m.device, m.reason) for m in await client.models()]

    async def explain_group(files: Sequence[bytes]) -> Results:
        if len(files) == 1 and requests_at_once(options) > 1:  # a lone, quick photo needs no job
            yield await client.explain(files[0], **dict(pinned.options))
            return
        try:
            job = await client.submit_photos(files, **dict(pinned.options))
        except TooLarge:
            if len(files) == 1:
                raise
            for half in files[: len(files) // 2], files[len(files) // 2 :]:
                async for result in each_or_error(half):
                    yield result
            return
        try:
            if job.bank != pinned.options.bank:
                raise InvalidOption(f"The bank {job.bank!r} became active; run the command again.")
            async for found in client.results(job):
                yield found.answer or found.error or TokencxError("The job gave no result.")
        finally:
            with suppress(TokencxError):
                await client.cancel(job, purge=True)

    async def each_or_error(files: Sequence[bytes]) -> Results:
        try:
            async for result in explain_group(files):
                yield result
        except PHOTO_ERRORS as error:
            if len(files) > 1:
                raise
            yield error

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
        pinned = await _pin_on_server(client, model, options)
        labels = (await client.model(model)).labels
        classes = imagenet_classes() if labels is None else named_classes(tuple(labels))
        async with in_groups(explain_group) as explain:
            yield Backend(explain, names, pinned, _ServerCrops(client, model), classes)


async def _pin_on_server(client: AsyncClient, model: str, options: ModelOptions) -> Pinned:
    """Ask a server for what `job_inputs.pin` reads from the home."""
    served = await client.model(model)
    bank = options.bank or served.active_bank
    banks = {
        b.name: b.sha256 or "" for b in await client.banks() if (b.model, b.name) == (model, bank)
    }
    asked = {name.casefold() for name in options.concepts}
    listed = await client.saved_concepts(model) if asked else []
    saved = {info.name: info.sha256 for info in listed if info.name.casefold() in asked}
    pinned = options.model_copy(update={"model": model, "bank": bank})
    return Pinned(pinned, named_checksums({model: served.digest or ""}, banks, saved))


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
