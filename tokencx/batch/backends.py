"""The two places where a photo is explained: in this process, or on a server."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import TypeVar

import httpx
from pydantic import BaseModel, ValidationError

from tokencx.cli.terminal import say
from tokencx_api.budget import MemoryBudget
from tokencx_api.explainer import Explainer, Result, choose_model
from tokencx_api.pictures import PREVIEW_SIDE, preview
from tokencx_core import images
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption, QueueFull, ServerUnreachable, TokencxError
from tokencx_core.schemas import ExplainAnswer, ExplainOptions, ModelList, Problem
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus

Explain = Callable[[bytes], Awaitable[Result]]
Answer = TypeVar("Answer", bound=BaseModel)


@asynccontextmanager
async def here(
    options: ExplainOptions, settings: Settings, with_preview: bool
) -> AsyncIterator[Explain]:
    for name in settings.models:  # a mistyped name shows before torch is imported
        find_model(settings.home, name)
    from tokencx_worker.embedded import EmbeddedQueue

    explainer = Explainer(settings, EmbeddedQueue(settings))

    async def explain(data: bytes) -> Result:
        return await explainer.explain(
            await explainer.prepare(data, options, with_preview=with_preview, started=time.time())
        )

    await explainer.queue.start()
    try:
        options = await _with_ready_model(options, explainer.queue.models)
        yield explain
    finally:
        await explainer.queue.close()


@asynccontextmanager
async def on_server(
    url: str, options: ExplainOptions, settings: Settings, with_preview: bool
) -> AsyncIterator[Explain]:
    budget = MemoryBudget(settings.decode_memory_bytes)

    async def models() -> list[ModelStatus]:
        listed = (await _ask(client, client.build_request("GET", "/models"), ModelList)).models
        return [ModelStatus(info.name, info.state, info.device, info.reason) for info in listed]

    async def explain(data: bytes) -> Result:
        query = options.model_dump(exclude_defaults=True)
        request = client.build_request("POST", "/explain", params=query, content=data)
        answer = await _ask(client, request, ExplainAnswer)
        if not with_preview:
            return Result(answer, None)
        # The sheet is drawn here, so that the server computes each photo once.
        limit = settings.max_pixels
        return await budget.run(
            images.probe(data, max_pixels=limit, at_least=PREVIEW_SIDE).decode_bytes,
            lambda: Result(
                answer, preview(images.decode(data, max_pixels=limit, at_least=PREVIEW_SIDE))
            ),
        )

    try:
        client = httpx.AsyncClient(
            base_url=url if "://" in url else f"http://{url}",
            timeout=httpx.Timeout(settings.request_timeout + 10, connect=10),
        )
    except httpx.InvalidURL as error:
        raise InvalidOption(f"--url is not valid: {error}") from None
    async with client:
        options = await _with_ready_model(options, models)
        yield explain


async def _with_ready_model(
    options: ExplainOptions, models: Callable[[], Awaitable[list[ModelStatus]]]
) -> ExplainOptions:
    """Wait for the preferred model and name it, so that one model answers the whole run."""
    awaited = None
    while True:
        statuses = await models()
        alive = [s for s in statuses if s.state != "failed" and options.model in (None, s.name)]
        if not alive or alive[0].state == "ready":
            return options.model_copy(update={"model": choose_model(statuses, options.model)})
        if alive[0].name != awaited:
            awaited = alive[0].name
            say(f"Waiting for {awaited} to load")
        await asyncio.sleep(0.1)


async def _ask(client: httpx.AsyncClient, request: httpx.Request, kind: type[Answer]) -> Answer:
    """The server's answer, or its error under the same type. A full queue is tried again."""
    place = request.url.copy_with(userinfo=b"", query=None)
    give_up = time.monotonic() + (client.timeout.read or 0)
    try:
        response = await client.send(request)
        while response.status_code == QueueFull.status and time.monotonic() < give_up:
            await asyncio.sleep(QueueFull.retry_after)
            response = await client.send(request)
        if response.is_success:
            return kind.model_validate_json(response.content)
        problem = Problem.model_validate_json(response.content)
    except httpx.HTTPError as error:
        cause = str(error).rstrip(".") or type(error).__name__
        raise ServerUnreachable(
            f"No answer from {place} ({cause}); check --url, and that the server runs."
        ) from None
    except ValidationError:
        raise ServerUnreachable(
            f"{place} gave status {response.status_code} and no tokencx answer; check --url."
        ) from None
    by_code = {error.code: error for error in TokencxError.__subclasses__()}
    raise by_code.get(problem.code, TokencxError)(problem.detail)
