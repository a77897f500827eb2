"""Serves under a proxy's path prefix, and puts it before every URL in an answer.

Routes and stored results know no prefix, since one job may be read through several proxies.
"""

import re

from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokencx_api import problems
from tokencx_core.errors import MalformedRequest
from tokencx_core.settings import PATH_PREFIX

_JSON = ("application/json", "application/x-ndjson")
# The end of a key and the start of its value. In a user's text, the quotes would be escaped.
_OWN_URL = b'_url":"/'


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
            send = _with_prefix(send, prefix)
        await self._app(scope, receive, send)


def _with_prefix(send: Send, prefix: str) -> Send:
    start: Message | None = None  # held until the new length is known
    is_json, rest = False, b""

    async def prefixed(message: Message) -> None:
        nonlocal start, is_json, rest
        if message["type"] == "http.response.start":
            headers = MutableHeaders(scope=message)
            headers.add_vary_header("X-Forwarded-Prefix")
            if location := headers.get("location"):
                # A redirect has the prefix, after a host that only the proxy may know.
                path = re.sub(r"^\w+://[^/]*", "", location)
                headers["location"] = prefix + path if path == location else path
            if is_json := headers.get("content-type", "").startswith(_JSON):
                start = message
                return
        elif is_json:
            text, has_more = rest + message.get("body", b""), message.get("more_body", False)
            end = text.rfind(b"\n") + 1 if has_more else len(text)
            body = text[:end].replace(_OWN_URL, _OWN_URL[:-1] + prefix.encode() + b"/")
            message, rest = {**message, "body": body}, text[end:]
            if start:
                headers = MutableHeaders(scope=start)
                del headers["content-length"]
                if not has_more:
                    headers["content-length"] = str(len(body))
                await send(start)
                start = None
        await send(message)

    return prefixed
