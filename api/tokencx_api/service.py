"""The way from a photo's bytes to its answer, for the route and for the command line alike."""

import asyncio
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from functools import partial

from tokencx_api.metrics import Metrics
from tokencx_api.specs import LoadedSpecs
from tokencx_bank_store import BankStore, ConceptNames
from tokencx_bank_store.saved import SavedConcepts
from tokencx_core import images
from tokencx_core.budget import MemoryBudget
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import (
    DeadlinePassed,
)
from tokencx_core.exports.formats import AnsweredPhoto
from tokencx_core.methods import find_method
from tokencx_core.preparing import PreparedPhoto as PreparedPhoto
from tokencx_core.preparing import named_by_option as named_by_option
from tokencx_core.preparing import prepare_photo, task_maker
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import choose_model, model_with_bank
from tokencx_core.settings import MIB, Settings
from tokencx_core.tasks import ModelStatus, Queue, Task

_SMALL_DECODE_BYTES = 16 * MIB


class Service:
    def __init__(self, settings: Settings, queue: Queue) -> None:
        self.settings = settings
        self.queue = queue
        self.budget = MemoryBudget(settings.decode_memory_bytes)
        self.metrics = Metrics()
        self.store = BankStore(settings.home)
        self.names = ConceptNames(settings.home)
        self.saved = SavedConcepts(settings.home)
        self.specs = LoadedSpecs(settings.home)

    async def models(self) -> list[ModelStatus]:
        """What can be served, in the order of preference."""
        return [self.specs.checked(status) for status in await self.queue.models()]

    def spec(
        self, statuses: Sequence[ModelStatus], name: str | None, bank: str | None = None
    ) -> ModelSpec:
        """Of the named model, else of the first that has the bank, else of the preferred one."""
        chosen = choose_model(statuses, name or model_with_bank(statuses, bank, self.store.has))
        return self.specs.of(next(status for status in statuses if status.name == chosen))

    async def check(self, options: ModelOptions) -> ModelSpec:
        """The model that will answer, if the options make sense for it."""
        method = find_method(options.method)
        with named_by_option():
            spec = self.spec(await self.models(), options.model, options.bank)
        method.check(
            spec,
            interventions=options.interventions,
            contributions=bool(options.contributions),
            versus=options.versus is not None,
        )
        task_maker(spec, options)  # resolves the classes
        if options.bank:  # even for a method that reads none, so that a job and a request agree
            with named_by_option():
                await asyncio.to_thread(self.store.open, spec, options.bank)
        for name in options.concepts:
            await asyncio.to_thread(self.saved.get, spec.name, name)
        return spec

    async def prepare(
        self, data: bytes, options: ModelOptions, *, with_preview: bool, started: float
    ) -> PreparedPhoto:
        """Check the options and decode the photo. The timeout counts from `started` (epoch)."""
        deadline = started + self.settings.request_timeout
        async with self._until(deadline):
            spec = await self.check(options)
            make_task = partial(task_maker(spec, options), deadline=deadline)
            return await self.decode(data, spec, make_task, with_preview)

    async def explain(self, prepared: PreparedPhoto) -> AnsweredPhoto:
        task = prepared.task
        start = time.perf_counter()
        async with self._until(task.deadline):
            with named_by_option():
                outcome = await self.queue.explain(task)
        waited_ms, start = _ms_since(start), time.perf_counter()
        answer = prepared.answer(outcome, waited_ms, self.names.with_suggestions)
        self.metrics.explained(answer, _ms_since(start), outcome.batch_size)
        return AnsweredPhoto(answer, prepared.preview)

    async def decode(
        self, data: bytes, spec: ModelSpec, make_task: partial[Task], with_preview: bool
    ) -> PreparedPhoto:
        """A small photo is probed and decoded in one visit to a thread, since each costs time."""
        most = self.settings.max_pixels
        decode = partial(prepare_photo, data, spec, make_task, most, with_preview=with_preview)

        def decode_if_small() -> PreparedPhoto | int:
            needed = images.probe(data, max_pixels=most, at_least=spec.photo_side).decode_bytes
            return decode() if needed <= _SMALL_DECODE_BYTES else needed

        found = await self.budget.run(_SMALL_DECODE_BYTES, decode_if_small)
        return await self.budget.run(found, decode) if isinstance(found, int) else found

    @asynccontextmanager
    async def _until(self, deadline: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(None if deadline is None else deadline - time.time()):
                yield
        except TimeoutError:
            raise DeadlinePassed(
                f"There was no answer within {self.settings.request_timeout:g} s; try again, "
                "or raise TOKENCX_REQUEST_TIMEOUT."
            ) from None


def _ms_since(start: float) -> float:
    return (time.perf_counter() - start) * 1000
