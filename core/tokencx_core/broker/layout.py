"""Names in Redis, and the connection to it. Each name holds the version of the message format.

A single request is an entry in a stream, one stream for each model and lane. Its pixels lie under
a key of their own, and its result goes to a list that only the asking API process reads. Stored
jobs go through RQ instead: see `job_queue.py`.
"""

from typing import Any, Literal, TypeVar

from redis import Redis
from redis.asyncio import Redis as AsyncRedis

from tokencx_core.broker.failover import follow_failovers
from tokencx_core.broker.wire import VERSION
from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import Settings

Lane = Literal["quick", "slow"]  # by `Task.is_slow`
LANES: tuple[Lane, ...] = ("quick", "slow")
Client = TypeVar("Client", Redis, AsyncRedis)

PREFIX = f"tokencx-{VERSION}"
PROCESSES = f"{PREFIX}:processes"  # a hash with one entry for each living process
STREAMS = f"{PREFIX}:streams"  # the set of all `stream_key`s
GROUP = "workers"  # the consumer group of every stream
TTL_SECONDS = 30  # of a task or a result, unless the API process that waits for it renews it


def stream_key(model: str, lane: Lane) -> str:
    return f"{PREFIX}:requests:{lane}:{model}"


def task_key(task_id: str) -> str:
    return f"{PREFIX}:task:{task_id}"


def replies_key(api: str) -> str:
    return f"{PREFIX}:replies:{api}"


def connect(kind: type[Client], settings: Settings) -> Client:
    """Return a client that fails at once and repeats no command. Its user decides what to retry."""
    if settings.redis_url is None:
        raise InvalidSetting(
            "This command needs Redis: set TOKENCX_REDIS_URL, or use `tokencx serve`."
        )
    options: dict[str, Any] = {"socket_timeout": 5, "socket_connect_timeout": 2, "retry": None}
    try:
        client: Client = kind.from_url(settings.redis_url.get_secret_value(), **options)
    except ValueError:
        raise InvalidSetting(
            "TOKENCX_REDIS_URL is not valid; use redis://HOST:PORT/DB, rediss:// or unix://."
        ) from None
    follow_failovers(client.connection_pool)
    return client
