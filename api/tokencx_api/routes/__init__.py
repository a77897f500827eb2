"""The routes, by subject, and what they are handed."""

from typing import Annotated, cast

from fastapi import Depends, Request

from tokencx_api.service import Service


async def _service(request: Request) -> Service:
    return cast(Service, request.app.state.service)


TheService = Annotated[Service, Depends(_service)]
