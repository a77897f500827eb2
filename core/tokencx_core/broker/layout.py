"""Names in Redis. Each holds the format's version, so two versions can share a server.

A task is an RQ job in an RQ queue, one queue for each model and lane, with its pixels under a key
of their own. Its result goes to a list that the asking API process alone reads.
"""

from typing import Any, Literal, TypeVar

from redis import Redis
from redis.asyncio import Redis as AsyncRedis
from rq import Queue
from rq.job import Job
from rq.registry import StartedJobRegistry
from rq.serializers import JSONSerializer

from tokencx_core.broker.failover import follow_failovers
from tokencx_core.broker.wire import VERSION
from tokencx_core.errors import InvalidSetting
from tokencx_core.settings import Settings

Lane = Literal["retry", "single", "bulk"]
LANES: tuple[Lane, ...] = ("retry", "single", "bulk")  # in the order that a worker serves them
Client = TypeVar("Client", Redis, AsyncRedis)

# What an RQ job names as its function. A worker imports nothing by name, and takes only these.
EXPLAIN, CHUNK, BUILD = "tokencx.explain", "tokencx.chunk", "tokencx.build"

PREFIX = f"tokencx-{VERSION}"
WORKERS = f"{PREFIX}:workers"  # a set of `worker_key`s
BUILDS = f"{PREFIX}-builds"
JOB_PREFIX = Job.redis_job_namespace_prefix
TASK_PREFIX = f"{PREFIX}:task:"
TTL_SECONDS = 30  # of a task or a result, unless the API process that waits for it renews it


def queue_name(model: str, lane: Lane) -> str:
    return f"{PREFIX}-{lane}-{model}"


def queue_key(model: str, lane: Lane) -> str:
    return Queue.redis_queue_namespace_prefix + queue_name(model, lane)


def chunk_queue(model: str) -> str:
    return f"{PREFIX}-chunks-{model}"


def registry_key(queue: str) -> str:
    return StartedJobRegistry.key_template.format(queue)


def task_keys(job_id: str) -> tuple[str, str]:
    return JOB_PREFIX + job_id, TASK_PREFIX + job_id


def bell_key(model: str) -> str:
    """A list that idle workers wait on, since a script that takes a batch cannot block."""
    return f"{PREFIX}:bell:{model}"


def replies_key(api: str) -> str:
    return f"{PREFIX}:replies:{api}"


def worker_key(worker: str) -> str:
    return f"{PREFIX}:worker:{worker}"


def rq_queue(name: str, connection: Redis) -> Queue:
    return Queue(name, connection=connection, serializer=JSONSerializer)


def connect(kind: type[Client], settings: Settings) -> Client:
    """A client that fails at once and never repeats a command; its users decide what to retry."""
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
