"""Chunks in Redis: RQ jobs in one queue for each model, leased in RQ's registry of started jobs.

An RQ job's id is the stored job's, then the chunk's start and stop. No photo or result passes here.
"""

import json
import re
import uuid
from collections.abc import Mapping, Sequence
from typing import Any

from rq import Queue, Retry

from tokencx_core.broker import layout
from tokencx_core.jobs.chunks import Chunk
from tokencx_core.jobs.store import MAX_STARTS

_ID = re.compile(rb"([0-9a-f]{32})-([0-9]+)-([0-9]+)")
_RETRIES = MAX_STARTS - 1
_TTL_SECONDS = 3600  # of an RQ job. One that has gone is offered again

# KEYS: registry, queue, RQ job. ARGV: the RQ job's id, the stored job's, start, stop, TTL, fields.
_ADD = """
local held, waiting = redis.call('ZRANGE', KEYS[1], 0, -1), redis.call('LRANGE', KEYS[2], 0, -1)
for _, ids in ipairs({held, waiting}) do
    for _, id in ipairs(ids) do
        local job, start, stop = string.match(id, '^(%x+)%-(%d+)%-(%d+)')
        if job == ARGV[2] and start - ARGV[4] < 0 and stop - ARGV[3] > 0 then return end
    end
end
redis.call('HSET', KEYS[3], unpack(ARGV, 6))
redis.call('EXPIRE', KEYS[3], ARGV[5])
redis.call('RPUSH', KEYS[2], ARGV[1])
"""

# KEYS: for each model its registry and its queue. ARGV: sizes, lease, taker, prefix, retries.
_TAKE = """
local now, sizes, prefix = tonumber(redis.call('TIME')[1]), cjson.decode(ARGV[1]), ARGV[4]
for m = 1, #KEYS, 2 do
    local registry, queue = KEYS[m], KEYS[m + 1]
    for _, entry in ipairs(redis.call('ZRANGEBYSCORE', registry, 0, now - 1)) do
        local id = string.match(entry, '^[^:]+')
        redis.call('ZREM', registry, entry)
        if redis.call('EXISTS', prefix .. id) == 1 then
            redis.call('HINCRBY', prefix .. id, 'retries_left', -1)
            redis.call('LPUSH', queue, id)
        end
    end
    for _, id in ipairs(redis.call('LRANGE', queue, 0, -1)) do
        local job, start, stop = string.match(id, '^(%x+)%-(%d+)%-(%d+)$')
        local left = job and tonumber(redis.call('HGET', prefix .. id, 'retries_left'))
        if not left or sizes[job] ~= 0 then redis.call('LREM', queue, 1, id) end
        if left and sizes[job] ~= 0 then
            local deaths = ARGV[5] - left
            local cut, taken = start + (deaths == 0 and sizes[job] or 1), id
            if cut < tonumber(stop) then
                local rest = job .. '-' .. cut .. '-' .. stop
                taken = job .. '-' .. start .. '-' .. cut
                redis.call('COPY', prefix .. id, prefix .. rest, 'REPLACE')
                redis.call('RENAME', prefix .. id, prefix .. taken)
                redis.call('RPUSH', queue, rest)
            end
            redis.call('ZADD', registry, now + ARGV[2], taken .. ':' .. ARGV[3])
            redis.call('HSET', prefix .. taken, 'status', 'started', 'worker_name', ARGV[3])
            return {taken, (m - 1) / 2, deaths}
        end
    end
end
"""


class RedisChunks:
    """A `ChunkQueue`. Its methods raise what the client raises."""

    def __init__(self, redis: Any, lease: float) -> None:
        self._redis, self._lease, self._name = redis, lease, uuid.uuid4().hex
        self._add, self._take = redis.register_script(_ADD), redis.register_script(_TAKE)

    def known(self, model: str) -> list[Chunk]:
        registry, queue = _keys(model)
        pipe = self._redis.pipeline().zrange(registry, 0, -1).lrange(queue, 0, -1)
        found = (_ID.match(id) for ids in pipe.execute() for id in ids)
        return [_chunk(id, model) for id in found if id]

    def add(self, chunk: Chunk) -> None:
        id, queue = _id(chunk), layout.rq_queue(layout.chunk_queue(chunk.model), self._redis)
        job = queue.create_job(layout.CHUNK, (chunk.job,), job_id=id, retry=Retry(max=_RETRIES))
        fields = [word for pair in job.to_dict().items() for word in pair]
        self._redis.sadd(Queue.redis_queues_keys, queue.key)
        self._add(
            [*_keys(chunk.model), job.key],
            [id, chunk.job, chunk.start, chunk.stop, _TTL_SECONDS, *fields],
        )

    def take(self, models: Sequence[str], sizes: Mapping[str, int]) -> Chunk | None:
        keys = [key for model in models for key in _keys(model)]
        words = [json.dumps(sizes), self._lease, self._name, layout.JOB_PREFIX, _RETRIES]
        taken = self._take(keys, words)
        id = taken and _ID.fullmatch(taken[0])
        return _chunk(id, models[taken[1]], taken[2]) if id else None

    def renew(self, chunks: Sequence[Chunk]) -> None:
        if chunks:
            until, pipe = self._redis.time()[0] + self._lease, self._redis.pipeline()
            for chunk in chunks:
                pipe.zadd(_keys(chunk.model)[0], {self._entry(chunk): until}, xx=True)
            pipe.execute()

    def release(self, chunk: Chunk, *, died: bool = False) -> None:
        registry, entry = _keys(chunk.model)[0], self._entry(chunk)
        if died:
            self._redis.zadd(registry, {entry: 0}, xx=True)
        elif self._redis.zrem(registry, entry):  # else it is another's by now
            self._redis.delete(layout.JOB_PREFIX + _id(chunk))

    def withdraw(self, job: str, model: str) -> None:
        queue = _keys(model)[1]
        for id in self._redis.lrange(queue, 0, -1):
            if id.startswith(job.encode()) and self._redis.lrem(queue, 1, id):
                self._redis.delete(layout.JOB_PREFIX.encode() + id)

    def close(self) -> None:
        """What waits stays for the other workers."""

    def _entry(self, chunk: Chunk) -> str:
        return f"{_id(chunk)}:{self._name}"


def _keys(model: str) -> tuple[str, str]:
    name = layout.chunk_queue(model)
    return layout.registry_key(name), Queue.redis_queue_namespace_prefix + name


def _id(chunk: Chunk) -> str:
    return f"{chunk.job}-{chunk.start}-{chunk.stop}"


def _chunk(id: re.Match[bytes], model: str, deaths: int = 0) -> Chunk:
    return Chunk(id[1].decode(), model, int(id[2]), int(id[3]), deaths)
