"""Bounds each request's body in size and in time, and the memory that the bodies hold together."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.types import Message, Receive

from tokencx_api.uploads import OPTIONS_BYTES, image_too_large, is_form
from tokencx_core.errors import QueueFull, TokencxError, TooLarge, UploadStalled
from tokencx_core.settings import MIB, Settings

# Of a call from Label Studio. Parsed, `{},` takes 24 times its three bytes.
TASKS_BYTES, TASKS_VALUES = 64 * MIB, 2_000_000
ANSWER_BYTES, ANSWER_VALUES = 16 * MIB, 100_000  # of an answer that the page sends back


class BodyRefused(HTTPException):
    """Carries our error through FastAPI's reading of a body, which lets only this type pass."""

    def __init__(self, error: TokencxError) -> None:
        super().__init__(error.status, error.detail)
        self.error = error


@dataclass(frozen=True)
class BodyLimit:
    size: int
    too_large: TooLarge
    values: int | None = None  # the most objects, lists and strings of its JSON
    goes_to_disk: bool = False  # it holds no memory, and may take hours while parts keep coming


class Bodies:
    """A body counts from its first byte until its answer. A lone one always has room."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._held = 0

    def limit(self, path: str, headers: Headers) -> BodyLimit:
        """The route's. A body that is declared to pass it is an error."""
        limit, declared = self._limit(path, headers), headers.get("content-length", "")
        if declared.isdecimal() and int(declared) > limit.size:
            raise limit.too_large
        return limit

    @contextmanager
    def reading(self, receive: Receive, limit: BodyLimit) -> Iterator[Receive]:
        now, seconds = asyncio.get_running_loop().time, self._settings.request_timeout
        started, size, values, own, has_ended = now(), 0, 0.0, 0, False

        async def bounded() -> Message:
            nonlocal size, values, own, has_ended
            if has_ended:  # the route now listens for the caller's leaving
                return await receive()
            try:
                async with asyncio.timeout_at((now() if limit.goes_to_disk else started) + seconds):
                    message = await receive()
            except TimeoutError:
                detail = f"The upload stalled, and {seconds:g} s have passed; send it again."
                raise BodyRefused(UploadStalled(detail)) from None
            part, has_ended = message.get("body", b""), not message.get("more_body")
            size += len(part)
            if limit.values:
                values += part.count(b"{") + part.count(b"[") + part.count(b'"') / 2
            if size > limit.size or values > (limit.values or 0):
                raise BodyRefused(limit.too_large)
            if part and not limit.goes_to_disk:
                if self._held > max(own, self._settings.upload_memory_bytes - len(part)):
                    self._held, own = self._held - own, 0  # at once, so that the others can finish
                    raise BodyRefused(QueueFull("Too many uploads are waiting; try again shortly."))
                own += len(part)
                self._held += len(part)
            return message

        try:
            yield bounded
        finally:
            self._held -= own

    def _limit(self, path: str, headers: Headers) -> BodyLimit:
        if path in ("/explain", "/web/preview"):
            image = self._settings.max_image_bytes  # base64 adds a third, and its line breaks
            return BodyLimit(image * 3 // 2 + OPTIONS_BYTES, image_too_large(image))
        if path.startswith("/label-studio/"):
            cause = f"The tasks pass {TASKS_BYTES:,} bytes or {TASKS_VALUES:,} values"
            return BodyLimit(TASKS_BYTES, TooLarge(f"{cause}; select fewer."), TASKS_VALUES)
        if path in ("/web/regions", "/web/layer"):
            too_large = TooLarge("The answer is too large to preview; explain fewer classes.")
            return BodyLimit(ANSWER_BYTES, too_large, ANSWER_VALUES)
        if path == "/jobs":
            size = self._settings.max_job_bytes if is_form(headers) else OPTIONS_BYTES
            too_large = TooLarge(
                f"The body is over {size:,} bytes. Photos go in a multipart form, of up to "
                "TOKENCX_MAX_JOB_BYTES; split the job, or name a folder."
            )
            return BodyLimit(size, too_large, goes_to_disk=is_form(headers))
        too_large = TooLarge(f"This route takes up to {OPTIONS_BYTES:,} bytes.")
        return BodyLimit(OPTIONS_BYTES, too_large)
