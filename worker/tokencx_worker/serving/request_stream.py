"""A worker's side of the Redis streams that carry single requests.

All workers form one consumer group. An entry that a worker has read stays pending until the worker
answers it. Once it has been idle for a lease, another worker claims it.
"""

import socket
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

from redis import Redis, RedisError, ResponseError

from tokencx_core.broker import layout, wire
from tokencx_core.broker.layout import GROUP, LANES, Lane, stream_key
from tokencx_core.errors import NotReady, TokencxError, WorkerDied
from tokencx_core.settings import Settings
from tokencx_core.tasks import Outcome, Task

_MAX_DELIVERIES = 3
_DAY_MS = 24 * 3600 * 1000
_SEARCH_SECONDS = 0.25  # between two searches for the requests of dead workers


@dataclass(frozen=True, eq=False)
class Request:
    stream: bytes
    entry: bytes  # its id in the stream
    task_id: str
    reply_to: str
    task: Task | TokencxError  # an error is the answer already
    is_retry: bool


class RequestStream:
    """Its methods raise what the Redis client raises, unless they say otherwise."""

    def __init__(self, settings: Settings) -> None:
        self._redis: Any = layout.connect(Redis, settings)
        self._lease_ms = int(settings.worker_lease * 1000)
        self._consumer = f"{socket.gethostname()}-{uuid.uuid4().hex[:8]}"
        self._seen: dict[str, bytes] = {}  # by stream: the newest entry that `wait` has seen
        self._searched_at = 0.0

    def claim(self, models: Sequence[str], batch: int, lanes: Sequence[Lane]) -> list[Request]:
        """Take up to `batch` quick requests and one slow one for each model, without waiting.

        A request of a dead worker comes first and alone. If it was the one that killed that
        worker, it then takes no others with it again.
        """
        streams = [stream_key(model, lane) for lane in lanes for model in models]
        with self._creating_groups(streams):
            if abandoned := self._claim_abandoned(streams):
                return abandoned
            pipe = self._redis.pipeline()
            for lane in lanes:
                unread = {stream_key(model, lane): ">" for model in models}
                pipe.xreadgroup(GROUP, self._consumer, unread, batch if lane == "quick" else 1)
            found = [each for of_lane in pipe.execute() for each in of_lane]
            return self._load([(key, *entry) for key, entries in found for entry in entries], 1)
        return []

    def wait(self, models: Sequence[str], seconds: float) -> None:
        """Return once a request arrives. It stays unclaimed, for the first worker that is free."""
        streams = [stream_key(model, lane) for lane in LANES for model in models]
        after = {stream: self._seen.get(stream, b"0") for stream in streams}
        for stream, entries in self._redis.xread(after, block=int(seconds * 1000)):
            self._seen[stream.decode()] = entries[-1][0]

    def answer(self, results: Sequence[tuple[Request, Outcome | TokencxError]]) -> None:
        """Reply and acknowledge in one transaction, so that a request is answered or pending."""
        pipe, replies = self._redis.pipeline(), defaultdict(list)
        for stream, entries in _by_stream([request for request, _ in results]).items():
            pipe.xack(stream, GROUP, *entries).xdel(stream, *entries)
        pipe.delete(*(layout.task_key(request.task_id) for request, _ in results))
        for request, result in results:
            replies[request.reply_to].append(f"{request.task_id} ".encode() + wire.pack(result))
        for api, messages in replies.items():
            key = layout.replies_key(api)
            pipe.rpush(key, *messages).expire(key, layout.TTL_SECONDS)
        pipe.execute()

    def renew(self, requests: Sequence[Request]) -> None:
        """Keep other workers from claiming these requests for another lease."""
        self._set_idle_time(requests, 0)

    def hand_back(self, requests: Sequence[Request]) -> None:
        """Let other workers claim these requests at once, as if this one had died."""
        self._set_idle_time(requests, _DAY_MS)

    def is_awaited(self, request: Request) -> bool:
        """Return False once the API has given the request up. This never raises."""
        with suppress(RedisError, OSError):
            return bool(self._redis.exists(layout.task_key(request.task_id)))
        return True

    def forget_dead_consumers(self, models: Sequence[str]) -> None:
        """Remove consumers that have been gone for a day. This never raises."""
        for stream in (stream_key(model, lane) for lane in LANES for model in models):
            with suppress(RedisError, OSError):
                for consumer in self._redis.xinfo_consumers(stream, GROUP):
                    if consumer["idle"] > _DAY_MS and not consumer["pending"]:
                        self._redis.xgroup_delconsumer(stream, GROUP, consumer["name"])

    def _claim_abandoned(self, streams: Sequence[str]) -> list[Request]:
        if time.monotonic() - self._searched_at < _SEARCH_SECONDS:
            return []
        for stream in streams:
            idle = self._redis.xpending_range(stream, GROUP, "-", "+", 1, idle=self._lease_ms)
            for pending in idle:
                ids, deliveries = [pending["message_id"]], pending["times_delivered"] + 1
                claimed = self._redis.xclaim(stream, GROUP, self._consumer, self._lease_ms, ids)
                entries = [(stream.encode(), id, fields) for id, fields in claimed]
                return self._load(entries, deliveries)
        self._searched_at = time.monotonic()
        return []

    def _load(
        self, entries: Sequence[tuple[bytes, bytes, dict[bytes, bytes]]], deliveries: int
    ) -> list[Request]:
        ids = [fields[b"task"].decode() for _, _, fields in entries]
        messages = self._redis.mget(map(layout.task_key, ids)) if ids else []
        return [
            Request(
                stream,
                entry,
                task_id,
                fields[b"reply_to"].decode(),
                _task(message, deliveries),
                is_retry=deliveries > 1,
            )
            for (stream, entry, fields), task_id, message in zip(
                entries, ids, messages, strict=True
            )
        ]

    def _set_idle_time(self, requests: Sequence[Request], milliseconds: int) -> None:
        for stream, entries in _by_stream(requests).items():  # JUSTID counts no delivery
            self._redis.xclaim(
                stream, GROUP, self._consumer, 0, entries, idle=milliseconds, justid=True
            )

    @contextmanager
    def _creating_groups(self, streams: Sequence[str]) -> Iterator[None]:
        """A stream has no group before its first use, or after Redis has lost its data."""
        try:
            yield
        except ResponseError as error:
            if "NOGROUP" not in str(error):
                raise
            for stream in streams:
                with suppress(ResponseError):  # it has the group already
                    self._redis.xgroup_create(stream, GROUP, "0", mkstream=True)
            self._searched_at = 0.0
            self._seen.clear()


def _task(message: bytes | None, deliveries: int) -> Task | TokencxError:
    if deliveries > _MAX_DELIVERIES:
        return WorkerDied(
            "A worker died each of three times that it took this request, twice with no other "
            "request in its batch; see the workers' logs, and ask for less or leave this photo out."
        )
    try:
        return wire.unpack(message) if message else NotReady("Redis lost the request.")
    except TokencxError as error:
        return error


def _by_stream(requests: Sequence[Request]) -> dict[bytes, list[bytes]]:
    entries = defaultdict(list)
    for request in requests:
        entries[request.stream].append(request.entry)
    return entries
