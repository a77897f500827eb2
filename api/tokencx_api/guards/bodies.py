"""Bounds the memory that request bodies hold, all together."""

from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokencx_core.errors import QueueFull, TokencxError, TooLarge

_SMALL_BYTES = 64 * 1024


class Refused(HTTPException):
    """Carries our error through FastAPI's reading of a body, which lets only this type pass."""

    def __init__(self, error: TokencxError) -> None:
        super().__init__(error.status, error.detail)
        self.error = error


class BodyLimits:
    """A body counts from its first byte until its answer. A lone one always has room."""

    def __init__(self, app: ASGIApp, total_bytes: int) -> None:
        self._app = app
        self._total = total_bytes
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope.get("path", "").removeprefix(scope.get("root_path", ""))
        if scope["type"] != "http" or path == "/jobs":  # its uploads go straight to disk
            await self._app(scope, receive, send)
            return
        own = 0

        async def counted() -> Message:
            nonlocal own
            message = await receive()
            size = len(message.get("body", b""))
            if path.startswith("/banks") and own + size > _SMALL_BYTES:
                raise Refused(TooLarge(f"This route takes up to {_SMALL_BYTES:,} bytes."))
            if size and self._held + size > self._total and self._held > own:
                self._held, own = self._held - own, 0  # at once, so that the others can finish
                raise Refused(QueueFull("Too many uploads are waiting; try again shortly."))
            own += size
            self._held += size
            return message

        try:
            await self._app(scope, counted, send)
        finally:
            self._held -= own
