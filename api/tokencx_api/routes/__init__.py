"""The routes, by subject, and what they are handed."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, cast

from fastapi import Depends, Request
from starlette.requests import ClientDisconnect

from tokencx_api.service import Service


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


TheService = Annotated[Service, Depends(_service)]


@asynccontextmanager
async def while_connected(request: Request) -> AsyncIterator[None]:
    """Ends the block if the caller leaves. Once the body is read, that is the only message left."""
    limit = asyncio.timeout(None)

    async def watch() -> None:
        await request.receive()
        limit.reschedule(0)

    try:
        async with limit:
            watching = asyncio.create_task(watch())
            try:
                yield
            finally:
                watching.cancel()
    except TimeoutError:
        if limit.expired():
            raise ClientDisconnect from None
        raise
