"""`tokencx worker`: takes batches of RQ jobs from Redis, with its models kept loaded.

RQ's own loop takes one job at a time, and a kill between its pop and its claim hides a job for a
minute. So a script claims a whole batch in one step, into RQ's registry of started jobs. This
leans on RQ's key layout: RQ is pinned, and a test kills a worker.
"""

import logging
import os
import threading
import time
import uuid
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from redis import Redis, RedisError
from rq import Queue
from rq.exceptions import DeserializationError, NoSuchJobError
from rq.job import Job
from rq.serializers import JSONSerializer

from tokencx_core.broker import layout, wire
from tokencx_core.broker.chunks import RedisChunks
from tokencx_core.broker.homes import HomeCheck
from tokencx_core.errors import NotReady, TokencxError, WorkerDied
from tokencx_core.logs import traffic
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer, TaskResult
from tokencx_worker.serving.photos.worker import ChunkWorker

log = logging.getLogger(__name__)

# KEYS: for each model its registry, then its queues by lane. ARGV: batch, lease, worker, prefix.
# A job whose lease ran out goes to the retry lane, where it runs alone: if it was the one that
# killed its worker, it takes no others with it again. Time is Redis's, so hosts need not agree.
_CLAIM = """
local now = tonumber(redis.call('TIME')[1])
for m = 1, #KEYS, 4 do
    for _, entry in ipairs(redis.call('ZRANGEBYSCORE', KEYS[m], 0, now - 1)) do
        local id = string.match(entry, '^[^:]+')
        redis.call('ZREM', KEYS[m], entry)
        if redis.call('EXISTS', ARGV[4] .. id) == 1 then
            redis.call('HINCRBY', ARGV[4] .. id, 'retries_left', -1)
            redis.call('RPUSH', KEYS[m + 1], id)
        end
    end
end
local taken = {}
for lane = 1, 3 do
    local room = lane == 1 and 1 or tonumber(ARGV[1])
    local found = true
    while found and #taken < room do
        found = false
        for m = 1, #KEYS, 4 do
            local id = #taken < room and redis.call('LPOP', KEYS[m + lane])
            found = found or id
            if id and redis.call('EXISTS', ARGV[4] .. id) == 1 then
                redis.call('ZADD', KEYS[m], now + ARGV[2], id .. ':' .. ARGV[3])
                redis.call('HSET', ARGV[4] .. id, 'status', 'started', 'worker_name', ARGV[3])
                taken[#taken + 1] = {id, KEYS[m], redis.call('HGETALL', ARGV[4] .. id)}
            end
        end
    end
    if #taken > 0 then break end
end
return taken
"""


@dataclass(frozen=True)
class _Claim:
    job_id: str
    registry: bytes
    asker: str | None  # None: not a job of ours, which is thrown away
    task: Task | TokencxError


class RedisWorker:
    def __init__(self, settings: Settings, stopping: threading.Event) -> None:
        self._settings = settings
        self._stopping = stopping
        self._redis: Any = layout.connect(Redis, settings)
        self._claim_script = self._redis.register_script(_CLAIM)
        self._explainer = BatchExplainer(settings, self._is_awaited)
        chunks = RedisChunks(self._redis, settings.worker_lease)
        self._chunks = ChunkWorker(settings, self._explainer, chunks)
        self._home = HomeCheck(settings, "worker")
        self._explainer.models.held_back = lambda: self._home.problem
        self._name = uuid.uuid4().hex
        self._in_hand: tuple[float, list[_Claim]] = 0, []  # since when, and what
        self._stopped = threading.Event()

    def run(self) -> None:
        """Work until `stopping` is set. The batch in hand is finished first."""
        with self._home:
            self._work()

    def _work(self) -> None:
        load = self._explainer.models.load
        threading.Thread(target=load, name="tokencx-loader", daemon=True).start()
        heart = threading.Thread(target=self._keep_beating, name="tokencx-heart", daemon=True)
        heart.start()
        try:
            with self._chunks.running(eager=True):
                while not self._stopping.is_set():
                    try:
                        self._serve_or_wait()
                    except (RedisError, OSError):  # the heartbeat logs it
                        self._stopping.wait(0.25)
        finally:
            self._stopped.set()
            heart.join()

    def _serve_or_wait(self) -> None:
        if lost := self._explainer.models.lost:
            raise NotReady(lost)
        statuses = self._explainer.models.status()
        models = [status.name for status in statuses if status.state == "ready"]
        if not models:
            if all(status.state == "failed" for status in statuses):
                raise NotReady("No model could be loaded; the log has the reasons.")
            self._stopping.wait(0.05)
            return
        # The device first: while a job's pass runs here, another worker may take the requests.
        with self._explainer.models.device_lock:
            if claims := self._claim(models):
                try:
                    self._serve(claims)
                    return
                finally:
                    self._in_hand = 0, []
        if rung := self._redis.blpop([layout.bell_key(model) for model in models], 1):
            queues = [layout.queue_key(model, "single") for model in models]
            if self._explainer.models.device_lock.locked() and self._redis.exists(*queues):
                self._redis.pipeline().lpush(rung[0], 1).ltrim(rung[0], 0, 0).execute()

    def _serve(self, claims: list[_Claim]) -> None:
        self._in_hand = time.monotonic(), claims
        tasks = [claim.task for claim in claims if isinstance(claim.task, Task)]
        # Some tasks take minutes a photo, so no answer waits for a later one of theirs.
        slow = [c for c in claims if isinstance(c.task, Task) and c.task.runs_alone]
        quick = [claim for claim in claims if claim not in slow]
        for part in filter(None, [quick, *([claim] for claim in slow)]):
            self._run(part)
        fields = {
            "size": len(tasks),
            "ms": round((time.monotonic() - self._in_hand[0]) * 1e3, 1),
            "request_ids": list(dict.fromkeys(task.request_id for task in tasks)),
        }
        traffic.info("batch", extra={"fields": fields})

    def _run(self, claims: list[_Claim]) -> None:
        computed = iter(self._explainer.run([c.task for c in claims if isinstance(c.task, Task)]))
        results = [(c, next(computed) if isinstance(c.task, Task) else c.task) for c in claims]
        if self._explainer.models.lost:
            self._hand_back([claim for claim, result in results if isinstance(result, NotReady)])
            results = [pair for pair in results if not isinstance(pair[1], NotReady)]
        if results:
            self._answer(results)

    def _is_awaited(self, task: Task) -> bool:
        """An API deletes the keys of a task that it gives up."""
        job_id = next(claim.job_id for claim in self._in_hand[1] if claim.task is task)
        try:
            return bool(self._redis.exists(layout.task_keys(job_id)[1]))
        except (RedisError, OSError):
            return True

    def _hand_back(self, claims: list[_Claim]) -> None:
        """Their leases end now. The next worker runs each alone, since one may be the cause."""
        held = [claim for claim in self._in_hand[1] if claim not in claims]
        self._in_hand = self._in_hand[0], held
        for registry, entries in self._entries(claims).items():
            self._redis.zadd(registry, dict.fromkeys(entries, 0), xx=True)

    def _claim(self, models: list[str]) -> list[_Claim]:
        keys = []
        for model in models:
            keys.append(layout.registry_key(layout.queue_name(model, "retry")))
            keys += [layout.queue_key(model, lane) for lane in layout.LANES]
        batch, lease = self._explainer.models.batch, self._settings.worker_lease
        taken = self._claim_script(keys, [batch, lease, self._name, layout.JOB_PREFIX])
        if not taken:
            return []
        packed = self._redis.mget([layout.task_keys(row[0].decode())[1] for row in taken])
        return [
            _Claim(job_id.decode(), registry, *self._read(job_id.decode(), fields, task))
            for (job_id, registry, fields), task in zip(taken, packed, strict=True)
        ]

    def _read(
        self, job_id: str, fields: list[bytes], packed: bytes | None
    ) -> tuple[str | None, Task | TokencxError]:
        job = Job(job_id, self._redis, serializer=JSONSerializer)
        try:
            job.restore(dict(zip(fields[::2], fields[1::2], strict=True)))
            (asker,) = job.args if job.func_name == layout.EXPLAIN else ()
        except (NoSuchJobError, DeserializationError, ValueError):
            log.warning("Threw away the job %s, which tokencx did not enqueue.", job_id)
            return None, TokencxError("Not a task.")
        if (job.retries_left or 0) < 0:
            return asker, WorkerDied(
                "A worker died each of three times that it took this request, twice with nothing "
                "else in hand; see the workers' logs, and ask for less or leave this photo out."
            )
        try:
            return asker, wire.unpack(packed) if packed else NotReady("Redis lost the request.")
        except TokencxError as error:
            return asker, error

    def _answer(self, results: list[tuple[_Claim, TaskResult]]) -> None:
        """In one transaction, so that a job is either answered or still held."""
        replies = defaultdict(list)
        pipe = self._redis.pipeline()
        pipe.delete(*(key for claim, _ in results for key in layout.task_keys(claim.job_id)))
        for registry, entries in self._entries([claim for claim, _ in results]).items():
            pipe.zrem(registry, *entries)
        for claim, result in results:
            if claim.asker:
                replies[claim.asker].append(f"{claim.job_id} ".encode() + wire.pack(result))
        for asker, messages in replies.items():
            key = layout.replies_key(asker)
            pipe.rpush(key, *messages).expire(key, layout.TTL_SECONDS)
        pipe.execute()

    def _entries(self, claims: list[_Claim]) -> dict[bytes, list[str]]:
        entries = defaultdict(list)
        for claim in claims:
            entries[claim.registry].append(f"{claim.job_id}:{self._name}")
        return entries

    def _keep_beating(self) -> None:
        is_up, ready = True, set[str]()
        while True:
            is_last = self._stopped.is_set()
            self._exit_if_stuck()
            try:
                now_ready = self._beat(leaving=is_last or self._stopping.is_set())
            except (RedisError, OSError) as error:
                if is_up:
                    log.warning("The heartbeat failed: %s", error)
                is_up = False
            else:
                if not is_up:
                    log.info("Redis answers again.")
                for name in now_ready - ready:
                    log.info("Ready: %s on %s.", name, self._explainer.models.device)
                is_up, ready = True, now_ready
            if is_last:
                return
            self._stopped.wait(min(1, self._settings.worker_lease / 4) if ready else 0.1)

    def _beat(self, *, leaving: bool) -> set[str]:
        """Extend the leases, and say what is served. Returns the models that are ready."""
        lease, key = self._settings.worker_lease, layout.worker_key(self._name)
        statuses = self._explainer.models.status()
        ready = {status.name for status in statuses if status.state == "ready"}
        pipe = self._redis.pipeline()
        for registry, entries in self._entries(self._in_hand[1]).items():
            pipe.zadd(registry, dict.fromkeys(entries, self._redis.time()[0] + lease), xx=True)
        for model in ready:
            pipe.sadd(Queue.redis_queues_keys, layout.queue_key(model, "retry"))
        if leaving:
            pipe.delete(key).srem(layout.WORKERS, key)
        else:
            pipe.set(key, wire.pack(statuses), px=int(lease * 1e3)).sadd(layout.WORKERS, key)
        pipe.execute()
        if ready and self._settings.heartbeat_file:
            self._settings.heartbeat_file.touch()
        return ready

    def _exit_if_stuck(self) -> None:
        """A native call cannot be interrupted, so the process ends, for a restart."""
        since, claims = self._in_hand
        since = max(since, self._explainer.last_progress)
        of_job = self._explainer.models.device_lock.job_silence()
        if (time.monotonic() - since if claims else of_job) > self._settings.batch_timeout:
            log.error("A batch has outlasted TOKENCX_BATCH_TIMEOUT; exiting.")
            os._exit(1)
