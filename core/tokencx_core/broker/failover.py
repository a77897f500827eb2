"""Connections that end when their Redis has become a replica.

After a failover the old primary keeps its connections open and refuses every write, while the same
address leads new connections to the new primary.
"""

from typing import Any

from redis import ConnectionError, ReadOnlyError, ResponseError
from redis.asyncio import ConnectionPool as AsyncPool


def follow_failovers(pool: Any) -> None:
    """The pool's idle connections end too, or each would fail one more request."""
    plain: Any = pool.connection_class

    class Blocking(plain):  # type: ignore[misc]
        def read_response(self, *arguments: Any, **options: Any) -> Any:
            try:
                return super().read_response(*arguments, **options)
            except ResponseError as error:
                if not _is_from_replica(error):
                    raise
                self.disconnect()
                pool.disconnect(inuse_connections=False)
                raise ConnectionError(f"Redis has become a replica: {error}") from None

    class Awaited(plain):  # type: ignore[misc]
        async def read_response(self, *arguments: Any, **options: Any) -> Any:
            try:
                return await super().read_response(*arguments, **options)
            except ResponseError as error:
                if not _is_from_replica(error):
                    raise
                await self.disconnect()
                await pool.disconnect(inuse_connections=False)
                raise ConnectionError(f"Redis has become a replica: {error}") from None

    pool.connection_class = Awaited if isinstance(pool, AsyncPool) else Blocking


def _is_from_replica(error: ResponseError) -> bool:
    """Redis 6 wraps the error of a script in another."""
    return isinstance(error, ReadOnlyError) or "READONLY" in str(error)
