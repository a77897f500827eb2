"""Runs memory-hungry work in threads, without letting its sum pass a budget."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


class MemoryBudget:
    def __init__(self, total_bytes: int) -> None:
        self._total = self._free = total_bytes
        self._turn = asyncio.Lock()  # first come, first served: small work cannot starve large
        self._released = asyncio.Event()

    async def run(self, cost_bytes: int, work: Callable[[], T]) -> T:
        """Wait for room, then run `work` in a thread. Work above the whole budget runs alone."""
        cost = min(cost_bytes, self._total)
        async with self._turn:
            while self._free < cost:
                self._released.clear()
                await self._released.wait()
            self._free -= cost

        def release(done: asyncio.Future[T]) -> None:
            self._free += cost
            self._released.set()
            if not done.cancelled():
                done.exception()  # marks it as seen, in case the caller has left

        # A thread cannot be cancelled, so its memory counts until it ends, caller or no caller.
        running = asyncio.get_running_loop().run_in_executor(None, work)
        running.add_done_callback(release)
        return await asyncio.shield(running)
