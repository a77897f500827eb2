"""An API process's side of Redis: streams for single requests, and RQ for stored jobs."""

import asyncio
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any

from redis import Redis, RedisError
from redis.asyncio import Redis as AsyncRedis

from tokencx_core.broker import layout, wire
from tokencx_core.broker.job_queue import TASKS, JobQueue, chunk_queue_name
from tokencx_core.broker.presence import Process, living
from tokencx_core.errors import NotReady, QueueFull, TokencxError
from tokencx_core.jobs.chunks import Chunk
from tokencx_core.jobs.store import Jobs
from tokencx_core.selection import preferred_order
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome, Task

_RENEW_SECONDS = 2.0
_STATUS_SECONDS = 0.5

# Answered entries are deleted, so those that are not pending are the ones that wait.
_COUNT_WAITING = f"""
local function waiting(streams)
    local count = 0
    for _, stream in ipairs(streams) do
        local pending = redis.pcall('XPENDING', stream, '{layout.GROUP}')
        count = count + redis.call('XLEN', stream) - (pending[1] or 0)
    end
    return count
end
"""
_WAITING = _COUNT_WAITING + "return waiting(KEYS)"

# Counts and adds in one step, so that the bound holds across API processes. KEYS: the task's
# stream, the model's other stream, the task, `STREAMS`. ARGV: bound, TTL, message, id, reply_to.
_ADMIT = f"""{_COUNT_WAITING}
if waiting({{KEYS[1], KEYS[2]}}) >= tonumber(ARGV[1]) then return false end
redis.call('SET', KEYS[3], ARGV[3], 'EX', ARGV[2])
redis.call('SADD', KEYS[4], KEYS[1])
return redis.call('XADD', KEYS[1], '*', 'task', ARGV[4], 'reply_to', ARGV[5])
"""


@dataclass
class _Waiter:
    result: asyncio.Future[Outcome | TokencxError]
    missed: int = 0  # renewals that did not find its task


class RedisQueue:
    def __init__(self, settings: Settings, check_home: Callable[[], None] = lambda: None) -> None:
        self._settings = settings
        self._check_home = check_home
        self._redis: Any = layout.connect(AsyncRedis, settings)
        self._blocking = layout.connect(Redis, settings)  # RQ's own calls need this kind
        self._connections = asyncio.Semaphore(16)
        self._name = uuid.uuid4().hex
        self._waiters: dict[str, _Waiter] = {}
        self._dropped: dict[str, tuple[str, bytes]] = {}  # by task: its stream and its entry
        self._dropping = asyncio.Event()
        self._statuses: tuple[float, list[ModelStatus]] = 0, []
        self._loops: list[asyncio.Task[None]] = []

    async def start(self) -> None:
        self._loops = [asyncio.create_task(self._listen()), asyncio.create_task(self._drop())]

    async def close(self) -> None:
        if self._waiters:
            results = [waiter.result for waiter in self._waiters.values()]
            await asyncio.wait(results, timeout=self._settings.request_timeout)
        loops, self._loops = self._loops, []
        for loop in loops:
            loop.cancel()
        await asyncio.gather(*loops, return_exceptions=True)
        self._fail_all(NotReady("The server is stopping; try again shortly."))
        with suppress(NotReady):
            await self._delete_dropped()
        await self._redis.aclose()
        self._blocking.close()

    async def models(self) -> list[ModelStatus]:
        self._check_home()
        read_at, statuses = self._statuses
        if time.monotonic() - read_at < _STATUS_SECONDS:
            return statuses
        best: dict[str, ModelStatus] = {}
        workers = [process.models for process in await self._processes()]
        reported = [status for worker in workers for status in worker]
        for state in ("ready", "loading", "failed"):
            best = {s.name: s for s in reported if s.state == state} | best
        order = preferred_order(self._settings, workers)
        statuses = [best[name] for name in order if name in best]
        if any(status.state == "ready" for status in statuses):
            self._statuses = time.monotonic(), statuses
        return statuses

    async def explain(self, task: Task) -> Outcome:
        if not self._loops:
            raise NotReady("The server is stopping; try again shortly.")
        task_id = uuid.uuid4().hex
        waiter = self._waiters[task_id] = _Waiter(asyncio.get_running_loop().create_future())
        sending = asyncio.create_task(self._send(task, task_id))
        try:
            await asyncio.shield(sending)
            result = await waiter.result
        except (asyncio.CancelledError, NotReady):
            sending.add_done_callback(lambda _: self._give_up(task_id, sending))
            raise
        finally:
            del self._waiters[task_id]
        if isinstance(result, TokencxError):
            raise result
        return result

    async def waiting(self) -> int:
        async with self._connection():
            streams = await self._redis.smembers(layout.STREAMS)
            return int(await self._redis.eval(_WAITING, len(streams), *streams))

    async def has_build_worker(self) -> bool:
        return any(process.role == "build-worker" for process in await self._processes())

    async def submit_job(self, job_id: str) -> None:
        def enqueue() -> None:
            record = Jobs(self._settings.home).get(job_id).read()
            if record.is_task:
                JobQueue(TASKS, self._blocking).add_task(job_id)
            else:
                whole = Chunk(job_id, record.model, 0, record.total or 0)
                JobQueue(chunk_queue_name(record.model), self._blocking).add_chunk(whole)

        async with self._connection():
            await asyncio.to_thread(enqueue)

    async def withdraw_job(self, job_id: str, model: str) -> None:
        async with self._connection():
            for name in (TASKS, chunk_queue_name(model)):
                await asyncio.to_thread(JobQueue(name, self._blocking).withdraw, job_id)

    async def _send(self, task: Task, task_id: str) -> tuple[str, bytes]:
        """Add the task to its stream, and return that stream and the entry's id."""
        quick, slow = (layout.stream_key(task.model, lane) for lane in layout.LANES)
        own, other = (slow, quick) if task.is_slow else (quick, slow)
        keys, bound = (
            (own, other, layout.task_key(task_id), layout.STREAMS),
            self._settings.max_queue,
        )
        arguments = bound, layout.TTL_SECONDS, wire.pack(task), task_id, self._name
        async with self._connection():
            if not (entry := await self._redis.eval(_ADMIT, len(keys), *keys, *arguments)):
                raise QueueFull(f"{bound} requests are waiting; try again shortly.")
        if waiter := self._waiters.get(task_id):
            waiter.missed = 0
        return own, entry

    def _give_up(self, task_id: str, sending: asyncio.Task[tuple[str, bytes]]) -> None:
        if not sending.cancelled() and sending.exception() is None:
            self._dropped[task_id] = sending.result()
            self._dropping.set()

    async def _drop(self) -> None:
        """Take tasks that nobody waits for out of Redis. If that fails, they expire."""
        while self._loops:
            await self._dropping.wait()
            self._dropping.clear()
            with suppress(NotReady):
                await self._delete_dropped()

    async def _delete_dropped(self) -> None:
        async with self._pipeline() as pipe:
            dropped = dict(self._dropped)
            for task_id, (stream, entry) in dropped.items():
                pipe.xack(stream, layout.GROUP, entry).xdel(stream, entry)
                pipe.delete(layout.task_key(task_id))
            await pipe.execute()
        for task_id in dropped:
            self._dropped.pop(task_id, None)

    async def _listen(self) -> None:
        """Hand each result to its waiter. One connection serves them all."""
        key, renewed, is_up = layout.replies_key(self._name), time.monotonic(), True
        while self._loops:
            try:
                if first := await self._redis.blpop([key], 1):
                    self._deliver(first[1])
                    if len(self._waiters) > 1:
                        for message in await self._redis.lpop(key, 1024) or ():
                            self._deliver(message)
                if time.monotonic() - renewed > _RENEW_SECONDS:
                    renewed = time.monotonic()
                    await self._renew()
            except (RedisError, OSError, NotReady) as error:
                is_up, self._statuses = False, (0, [])
                self._fail_all(_unreachable(error))
                await asyncio.sleep(0.25)
            else:
                if not is_up:
                    self._dropping.set()
                is_up = True

    def _deliver(self, message: bytes) -> None:
        task_id, _, packed = message.partition(b" ")
        waiter = self._waiters.get(task_id.decode(errors="replace"))
        if waiter and not waiter.result.done():  # after a retry, a task may be answered twice
            try:
                waiter.result.set_result(wire.unpack(packed))
            except TokencxError as error:
                waiter.result.set_result(error)

    async def _renew(self) -> None:
        """Keep awaited tasks from expiring, and notice those that Redis has lost."""
        waiters = dict(self._waiters)
        async with self._pipeline() as pipe:
            for task_id in waiters:
                pipe.expire(layout.task_key(task_id), layout.TTL_SECONDS)
            found = await pipe.execute()
        for waiter, exists in zip(waiters.values(), found, strict=True):
            waiter.missed = 0 if exists else waiter.missed + 1  # its result may be on its way
            if waiter.missed > 2 and not waiter.result.done():
                waiter.result.set_exception(NotReady("Redis lost the request; send it again."))

    def _fail_all(self, error: NotReady) -> None:
        for waiter in self._waiters.values():
            if not waiter.result.done():
                waiter.result.set_exception(NotReady(error.detail))
                waiter.result.exception()  # marks it as seen, in case its sending fails first

    async def _processes(self) -> list[Process]:
        async with self._pipeline() as pipe:
            return list(living(*await pipe.hgetall(layout.PROCESSES).time().execute()).values())

    @asynccontextmanager
    async def _pipeline(self) -> AsyncIterator[Any]:
        async with self._connection(), self._redis.pipeline() as pipe:
            yield pipe

    @asynccontextmanager
    async def _connection(self) -> AsyncIterator[None]:
        try:
            async with self._connections:
                yield
        except (RedisError, OSError) as error:
            raise _unreachable(error) from error


def _unreachable(error: Exception) -> NotReady:
    if isinstance(error, NotReady):
        return error
    return NotReady(f"Redis cannot be used now ({type(error).__name__}); try again shortly.")
