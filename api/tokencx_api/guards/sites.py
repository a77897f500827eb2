"""Keeps the pages of other sites from using the server through a visitor's browser."""

import re

from starlette.datastructures import Headers
from starlette.types import Scope

from tokencx_core.errors import Forbidden
from tokencx_core.settings import Settings

_LOOPBACK = re.compile(r"([a-z0-9-]+\.)*localhost|127(\.[0-9]+){3}|::1")


def is_on_loopback(settings: Settings) -> bool:
    return bool(_LOOPBACK.fullmatch(settings.published_on or settings.host))


def check_host(scope: Scope, headers: Headers, settings: Settings) -> None:
    """A site can point its own name at 127.0.0.1, and a server with no keys would then trust it."""
    if settings.api_keys or not is_on_loopback(settings) or "*" in settings.allowed_hosts:
        return
    host = re.sub(r":[0-9]*$", "", headers.get("host", "localhost").lower()).strip("[].")
    reached = (scope.get("server") or [None])[0]  # in a container, that is its own address
    if not _LOOPBACK.fullmatch(host) and host not in (reached, "0.0.0.0", *settings.allowed_hosts):
        raise Forbidden(
            f"This server has no keys, so it answers only as localhost, and not as {host[:100]!r}; "
            "add that name to TOKENCX_ALLOWED_HOSTS, or set TOKENCX_API_KEYS."
        )


def check_origin(headers: Headers, settings: Settings) -> None:
    """Any page may post a form, and the browser adds a Basic password that it has remembered."""
    origin = headers.get("origin", "").lower()
    if not origin or headers.get("sec-fetch-site") == "same-origin":
        return
    # No page can set either header without asking first.
    own = {headers.get("host", ""), headers.get("x-forwarded-host", "").partition(",")[0]} - {""}
    if origin.partition("://")[2] in {re.sub(":(80|443)$", "", host.lower()) for host in own}:
        return
    if not {origin, "*"} & {*settings.cors_origins}:
        raise Forbidden(
            f"A page of {origin[:100]!r} may not change anything here; add that origin to "
            "TOKENCX_CORS_ORIGINS, or have your proxy pass on the Host header with its port."
        )
