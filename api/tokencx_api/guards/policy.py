"""Tells browsers what an answer may do: load from this server alone, and run no inline script."""

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tokencx_api.guards.prefix import route_path

_BASE = (
    b"default-src 'none'; script-src 'self'; connect-src 'self'; "
    b"base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
)
# Trusted types make the browser refuse `innerHTML`, so no name can ever become markup.
_STRICT = _BASE + b"style-src 'self'; img-src 'self' blob:; require-trusted-types-for 'script'"
_SWAGGER = _BASE + b"style-src 'self' 'unsafe-inline'; img-src 'self' blob: data:"


class BrowserPolicy:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = route_path(scope)
        headers = [
            (b"content-security-policy", _SWAGGER if path == "/docs" else _STRICT),
            (b"x-content-type-options", b"nosniff"),
        ]
        if path in ("/", "/docs") or path.startswith("/static/"):
            headers.append((b"cache-control", b"no-cache"))  # else an upgrade mixes two versions

        async def send_with_policy(message: Message) -> None:
            if message["type"] == "http.response.start":
                own = list(message.get("headers", ()))  # a report brings a policy of its own
                message["headers"] = own + [pair for pair in headers if pair[0] not in dict(own)]
            await send(message)

        await self._app(scope, receive, send_with_policy)
