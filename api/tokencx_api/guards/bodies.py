"""Bounds each request's body, and the memory that the bodies hold together."""

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware.body_limit import RequestBodyLimitMiddleware
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokencx_api.uploads import OPTIONS_BYTES, image_too_large, is_form
from tokencx_core.errors import QueueFull, TokencxError, TooLarge
from tokencx_core.settings import MIB, Settings

TASKS_BYTES = 64 * MIB  # of a call from Label Studio


class BodyRefused(HTTPException):
    """Carries our error through FastAPI's reading of a body, which lets only this type pass."""

    def __init__(self, error: TokencxError) -> None:
        super().__init__(error.status, error.detail)
        self.error = error


class BodyLimits:
    """A body counts from its first byte until its answer. A lone one always has room."""

    def __init__(self, app: ASGIApp, settings: Settings) -> None:
        self._app = app
        self._settings = settings
        self._held = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        (limit, too_large), own = self._limit(path, Headers(scope=scope)), 0

        # Starlette counts, but would refuse in plain text, so the answer goes past it.
        async def serve(scope: Scope, limited: Receive, _: Send) -> None:
            async def counted() -> Message:
                nonlocal own
                try:
                    message = await limited()
                except HTTPException:
                    raise BodyRefused(too_large) from None
                size = 0 if path == "/jobs" else len(message.get("body", b""))  # it goes to disk
                if size and self._held > max(own, self._settings.upload_memory_bytes - size):
                    self._held, own = self._held - own, 0  # at once, so that the others can finish
                    raise BodyRefused(QueueFull("Too many uploads are waiting; try again shortly."))
                own += size
                self._held += size
                return message

            await self._app(scope, counted, send)

        try:
            await RequestBodyLimitMiddleware(serve, limit)(scope, receive, send)
        finally:
            self._held -= own

    def _limit(self, path: str, headers: Headers) -> tuple[int, TooLarge]:
        if path in ("/explain", "/web/preview"):
            image = self._settings.max_image_bytes  # base64 adds a third, and its line breaks
            return image * 3 // 2 + OPTIONS_BYTES, image_too_large(image)
        if path.startswith("/label-studio/"):
            return TASKS_BYTES, TooLarge(f"The tasks pass {TASKS_BYTES:,} bytes; select fewer.")
        if path == "/jobs":
            limit = self._settings.max_job_bytes if is_form(headers) else OPTIONS_BYTES
            return limit, TooLarge(
                f"The body is over {limit:,} bytes. Photos go in a multipart form, of up to "
                "TOKENCX_MAX_JOB_BYTES; split the job, or name a folder."
            )
        return OPTIONS_BYTES, TooLarge(f"This route takes up to {OPTIONS_BYTES:,} bytes.")
