"""Gathers photos that are asked for one by one into groups, each of which runs as a job does."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Sequence
from contextlib import aclosing, asynccontextmanager

from tokencx_core.errors import TokencxError
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.settings import MIB

GROUP_PHOTOS, GROUP_BYTES = 64, 32 * MIB
GROUPS_AT_ONCE = 2  # one is decoded or uploaded while the other has the model
_GATHER_SECONDS = 0.02

Explain = Callable[[bytes], Awaitable[ExplainAnswer]]
# Yields each photo's answer or its own error, in order.
ExplainGroup = Callable[[Sequence[bytes]], AsyncGenerator[ExplainAnswer | TokencxError, None]]


@asynccontextmanager
async def in_groups(explain_group: ExplainGroup) -> AsyncIterator[Explain]:
    """Give a function that explains one photo, together with the others that wait."""
    waiting: deque[tuple[bytes, asyncio.Future[ExplainAnswer]]] = deque()
    arrived = asyncio.Event()

    async def explain(data: bytes) -> ExplainAnswer:
        future = asyncio.Future[ExplainAnswer]()
        waiting.append((data, future))
        arrived.set()
        return await future

    async def run_next_group() -> None:
        group, size = list[tuple[bytes, asyncio.Future[ExplainAnswer]]](), 0
        while waiting and len(group) < GROUP_PHOTOS and size < GROUP_BYTES:
            group.append(waiting.popleft())
            size += len(group[-1][0])
        if not waiting:
            arrived.clear()
        if not group:
            return
        futures = deque(future for _, future in group)
        try:
            async with aclosing(explain_group([data for data, _ in group])) as results:
                async for result in results:
                    _resolve(futures.popleft(), result)
        except Exception as error:
            for future in futures:
                _resolve(future, error)

    async def work() -> None:
        while True:
            await arrived.wait()
            await asyncio.sleep(_GATHER_SECONDS)
            await run_next_group()

    workers = [asyncio.create_task(work()) for _ in range(GROUPS_AT_ONCE)]
    try:
        yield explain
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def _resolve(future: asyncio.Future[ExplainAnswer], result: ExplainAnswer | Exception) -> None:
    if future.cancelled():
        return
    if isinstance(result, Exception):
        future.set_exception(result)
    else:
        future.set_result(result)
