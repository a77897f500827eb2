"""The queue's side in an API process, when the workers are elsewhere."""

import asyncio
import logging
import time
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

from redis import Redis, RedisError
from redis.asyncio import Redis as AsyncRedis
from rq import Queue, Retry
from rq.utils import now, utcformat

from tokencx_core.broker import layout, wire
from tokencx_core.broker.chunks import RedisChunks
from tokencx_core.errors import NotReady, QueueFull, TokencxError
from tokencx_core.jobs.chunks import offer
from tokencx_core.jobs.store import Jobs
from tokencx_core.selection import preferred_order
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome, Task

log = logging.getLogger(__name__)

_RETRIES = Retry(max=2, enqueue_at_front=True)
_RENEW_SECONDS = 2.0
_STATUS_SECONDS = 0.5

# Counts and pushes in one step, so that the bound holds across API processes.
# KEYS: queue, bell, job, task, RQ's set of queues. ARGV: job id, the bound or 0, TTL, task, fields.
_ADMIT = """
if ARGV[2] ~= '0' and redis.call('LLEN', KEYS[1]) >= tonumber(ARGV[2]) then return 0 end
redis.call('SET', KEYS[4], ARGV[4], 'EX', ARGV[3])
redis.call('HSET', KEYS[3], unpack(ARGV, 5))
redis.call('EXPIRE', KEYS[3], ARGV[3])
redis.call('SADD', KEYS[5], KEYS[1])
redis.call('RPUSH', KEYS[1], ARGV[1])
redis.call('LPUSH', KEYS[2], 1)
redis.call('LTRIM', KEYS[2], 0, 0)
return 1
"""


@dataclass
class _Waiter:
    result: asyncio.Future[Outcome | TokencxError]
    missed: int = 0  # renewals that did not find its job


class RedisQueue:
    def __init__(self, settings: Settings, check_home: Callable[[], None] = lambda: None) -> None:
        self._settings = settings
        self._check_home = check_home
        self._redis: Any = layout.connect(AsyncRedis, settings)
        self._blocking = layout.connect(Redis, settings)  # RQ's own calls need this kind
        self._chunks = RedisChunks(self._blocking, settings.worker_lease)
        self._connections = asyncio.Semaphore(16)
        self._name = uuid.uuid4().hex
        self._waiters: dict[str, _Waiter] = {}
        self._dropped: dict[str, str] = {}  # job id: its queue
        self._dropping = asyncio.Event()
        self._job_fields = cache(self._fields_of)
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
        workers = await self._workers()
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
        lane: layout.Lane = "bulk" if task.bulk else "single"
        job_id, queue_key = uuid.uuid4().hex, layout.queue_key(task.model, lane)
        waiter = self._waiters[job_id] = _Waiter(asyncio.get_running_loop().create_future())
        sending = asyncio.create_task(self._send(task, job_id, lane))
        try:
            await asyncio.shield(sending)
            result = await waiter.result
        except (asyncio.CancelledError, NotReady):
            sending.add_done_callback(lambda _: self._give_up(job_id, queue_key, sending))
            raise
        finally:
            del self._waiters[job_id]
        if isinstance(result, TokencxError):
            raise result
        return result

    async def waiting(self) -> dict[str, int]:
        async with self._pipeline() as pipe:
            keys = [key.decode() for key in await self._redis.smembers(Queue.redis_queues_keys)]
            for key in keys:
                pipe.llen(key)
            lengths = dict(zip(keys, await pipe.execute(), strict=True))

        def count(lane: layout.Lane) -> int:
            prefix = layout.queue_key("", lane)
            return sum(length for key, length in lengths.items() if key.startswith(prefix))

        return {"single": count("single") + count("retry"), "bulk": count("bulk")}

    async def submit_job(self, job_id: str) -> None:
        def enqueue() -> None:
            job = Jobs(self._settings.home).get(job_id)
            if (record := job.read()).is_task:
                queue = layout.rq_queue(layout.BUILDS, self._blocking)
                queue.enqueue(layout.BUILD, job_id=job_id, ttl=10)
            else:
                offer(self._chunks, job, record.model, self._chunks.known(record.model))

        async with self._pipeline():
            await asyncio.to_thread(enqueue)

    def _fields_of(self, queue_name: str) -> list[Any]:
        """Of an RQ job in that queue. Only their times differ, and RQ is slow to make one."""
        queue = layout.rq_queue(queue_name, self._blocking)
        job = queue.create_job(layout.EXPLAIN, (self._name,), description="explain", retry=_RETRIES)
        fields = job.to_dict() | {"created_at": ""}
        return [word for name, value in fields.items() if value != "" for word in (name, value)]

    async def _send(self, task: Task, job_id: str, lane: layout.Lane) -> None:
        bound = 0 if task.bulk else self._settings.max_queue
        keys = layout.queue_key(task.model, lane), layout.bell_key(task.model)
        words = [*keys, *layout.task_keys(job_id), Queue.redis_queues_keys]
        words += [job_id, str(bound), str(layout.TTL_SECONDS)]
        fields = (
            "created_at",
            utcformat(now()),
            *self._job_fields(layout.queue_name(task.model, lane)),
        )
        async with self._connection():
            if not await self._redis.eval(_ADMIT, 5, *words, wire.pack(task), *fields):
                raise QueueFull(f"{bound} requests are waiting; try again shortly.")
        if waiter := self._waiters.get(job_id):
            waiter.missed = 0

    def _give_up(self, job_id: str, queue_key: str, sending: asyncio.Task[None]) -> None:
        if sending.cancelled() or sending.exception() is None:
            self._dropped[job_id] = queue_key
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
            for job_id, queue_key in dropped.items():
                pipe.lrem(queue_key, 1, job_id).delete(*layout.task_keys(job_id))
            await pipe.execute()
        for job_id in dropped:
            self._dropped.pop(job_id, None)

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
                if is_up:
                    log.warning("Redis does not answer: %s", error.__cause__ or error)
                is_up, self._statuses = False, (0, [])
                self._fail_all(_unreachable(error))
                await asyncio.sleep(0.25)
            else:
                if not is_up:
                    log.info("Redis answers again.")
                    self._dropping.set()
                is_up = True

    def _deliver(self, message: bytes) -> None:
        job_id, _, packed = message.partition(b" ")
        waiter = self._waiters.get(job_id.decode(errors="replace"))
        if waiter and not waiter.result.done():  # after a retry, a task may be answered twice
            try:
                waiter.result.set_result(wire.unpack(packed))
            except TokencxError as error:
                waiter.result.set_result(error)

    async def _renew(self) -> None:
        """Keep awaited tasks from expiring, and notice those that Redis has lost."""
        waiters = dict(self._waiters)
        async with self._pipeline() as pipe:
            for job_id in waiters:
                for key in layout.task_keys(job_id):
                    pipe.expire(key, layout.TTL_SECONDS)
            found = (await pipe.execute())[::2]
        for waiter, exists in zip(waiters.values(), found, strict=True):
            waiter.missed = 0 if exists else waiter.missed + 1  # its result may be on its way
            if waiter.missed > 2 and not waiter.result.done():
                waiter.result.set_exception(NotReady("Redis lost the request; send it again."))

    def _fail_all(self, error: NotReady) -> None:
        for waiter in self._waiters.values():
            if not waiter.result.done():
                waiter.result.set_exception(NotReady(error.detail))
                waiter.result.exception()  # marks it as seen, in case its sending fails first

    async def _workers(self) -> list[list[ModelStatus]]:
        async with self._pipeline():
            keys = sorted(await self._redis.smembers(layout.WORKERS))
            reports = await self._redis.mget(keys) if keys else []
            if gone := [key for key, report in zip(keys, reports, strict=True) if not report]:
                await self._redis.srem(layout.WORKERS, *gone)
        return [wire.unpack(report) for report in reports if report]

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
