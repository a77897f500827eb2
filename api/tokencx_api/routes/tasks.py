"""The routes that accept long tasks as jobs. Each is made from an entry of the table of kinds."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Body, Query, Response
from pydantic import Field, create_model
from pydantic.json_schema import SkipJsonSchema

from tokencx_api.guards.keys import NEEDS_ADMIN, IsAdmin
from tokencx_api.jobs.tasks import accept_task
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, accepted
from tokencx_core.errors import InvalidOption, option
from tokencx_core.jobs.kinds import KINDS, TaskKind
from tokencx_core.schemas.jobs import JobInfo
from tokencx_core.schemas.task import TaskOptions

router = APIRouter()

_Omitted = SkipJsonSchema[None]  # the type of an option that only the command line takes


def request_model(kind: TaskKind) -> type[TaskOptions]:
    """Return the model of a route's body, which holds the task's options and its photos."""
    fields: dict[str, Any] = dict.fromkeys(kind.options.local_fields(), (_Omitted, None))
    if kind.photos_help:
        fields[kind.photos_field] = str, Field(min_length=1, description=kind.photos_help)
    return create_model(
        f"{kind.name.title().replace('_', '')}Request",
        __base__=kind.options,
        __doc__="Every path lies on the server, under TOKENCX_IMAGE_ROOTS.",
        **fields,
    )


def _add_route(kind: TaskKind, path: str) -> None:
    request = request_model(kind)
    is_optional = not any(field.is_required() for field in request.model_fields.values())
    takes_query = is_optional and "bank" in request.model_fields
    bank_query = Query(
        description="This replaces `bank` in the body.", include_in_schema=takes_query
    )

    async def submit(
        model: str,
        response: Response,
        is_admin: IsAdmin,
        service: TheService,
        keeper: TheKeeper,
        body: request = Body(None if is_optional else ...),  # type: ignore[valid-type]  # noqa: B008
        bank: Annotated[str | None, bank_query] = None,
    ) -> JobInfo:
        given: dict[str, Any] = dict(body or request())
        if bank and not takes_query:
            raise InvalidOption(f"Give {option('bank')} in the body, and not in the query.")
        folder = given.pop(kind.photos_field, None)
        if bank:
            given["bank"] = bank
        options = kind.options.model_construct(**given)
        await service.queue.models()  # fails if Redis is away
        job = await asyncio.to_thread(
            accept_task, kind, model, folder, options, service, keeper.jobs, by_admin=is_admin
        )
        return accepted(job, response, service, keeper, is_admin)

    ending = ", which ends in /jobs/{id}/report" if kind.files else ""
    key = " It needs an admin key." if kind.needs_admin else ""
    router.add_api_route(
        path,
        submit,
        methods=["POST"],
        status_code=202,
        name=f"submit_{kind.name}",
        description=f"{kind.summary}\n\nIt is a job{ending}.{key}",
        tags=["jobs"],
        dependencies=[NEEDS_ADMIN] if kind.needs_admin else [],
    )


for _kind in KINDS.values():
    if _kind.route:
        _add_route(_kind, _kind.route)
