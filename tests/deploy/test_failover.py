"""A failover between two real Redis servers, behind an address that moves."""

import asyncio

import pytest
from pydantic import SecretStr
from redis import Redis, RedisError
from redis.asyncio import Redis as AsyncRedis

from tests.deploy.cluster import RedisServer
from tokencx_core.broker.layout import connect
from tokencx_core.settings import Settings

WRITES = {
    "command": lambda client: client.set("a", 1),
    "transaction": lambda client: client.pipeline().get("a").set("a", 1).execute(),
    "pipeline": lambda client: client.pipeline(transaction=False).set("a", 1).get("a").execute(),
    "script": lambda client: client.eval("return redis.call('SET', KEYS[1], 1)", 1, "a"),
}


@pytest.fixture
def failover(redis_server, tmp_path):
    """Settings whose socket leads to the primary, and a function that makes that the other one."""
    with (
        RedisServer(tmp_path / "old", "--unixsocket", "s") as old,
        RedisServer(tmp_path / "new", "--unixsocket", "s") as new,
    ):
        (link := tmp_path / "s").symlink_to("old/s")

        def fail_over():
            link.unlink()
            link.symlink_to("new/s")
            old.client.replicaof("127.0.0.1", new.port)
            return new

        yield Settings(redis_url=SecretStr(f"unix://{link}")), fail_over


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_one_refused_write_brings_every_connection_to_the_new_primary(failover, write):
    settings, fail_over = failover

    async def scenario():
        blocking, awaited = connect(Redis, settings), connect(AsyncRedis, settings)
        blocking.ping()
        await asyncio.gather(*(awaited.ping() for _ in range(4)))
        new = fail_over()
        with pytest.raises(RedisError):
            write(blocking)
        with pytest.raises(RedisError):
            await write(awaited)
        write(blocking)
        await asyncio.gather(*(write(awaited) for _ in range(4)))
        assert new.client.get("a") == b"1"
        await awaited.aclose()

    asyncio.run(scenario())
