"""Turns a proxy's path prefix into the request's `root_path`, from which `own_url` builds URLs."""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokencx_api import problems
from tokencx_core.errors import MalformedRequest
from tokencx_core.settings import PATH_PREFIX
from tokencx_core.urls import root_path


def route_path(scope: Scope) -> str:
    """The path as the routes know it."""
    return str(scope.get("path", "").removeprefix(scope.get("root_path", "")))


class PathPrefix:
    """A proxy that strips its prefix names it in X-Forwarded-Prefix. Others leave `kept` on."""

    def __init__(self, app: ASGIApp, kept: str) -> None:
        self._app = app
        self._kept = kept

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        listed = ",".join(headers.getlist("x-forwarded-prefix")).split(",")  # one for each proxy
        stripped = "".join(f"/{part}" for each in listed if (part := each.strip(" /")))
        if not re.fullmatch(PATH_PREFIX, stripped):
            error = MalformedRequest("X-Forwarded-Prefix must be a plain path, such as /xai.")
            await problems.response_to(error, headers)(scope, receive, send)
            return
        kept = self._kept if f"{scope['path']}/".startswith(f"{self._kept}/") else ""
        if stripped == kept:  # a proxy may name the prefix that it leaves on
            stripped = ""
        if prefix := stripped + kept:
            scope.update(root_path=prefix, path=stripped + scope["path"])
            send = _with_prefixed_location(send, prefix)
        token = root_path.set(scope.get("root_path", ""))
        try:
            await self._app(scope, receive, send)
        finally:
            root_path.reset(token)


def _with_prefixed_location(send: Send, prefix: str) -> Send:
    async def prefixed(message: Message) -> None:
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.add_vary_header("X-Forwarded-Prefix")
            if location := headers.get("location"):
                # A redirect has the prefix, after a host that only the proxy may know.
                path = re.sub(r"^\w+://[^/]*", "", location)
                headers["location"] = prefix + path if path == location else path
        await send(message)

    return prefixed
