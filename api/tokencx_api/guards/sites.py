"""Keeps other web sites, and the callers of a proxy, from using a server that trusts localhost."""

import re

from starlette.datastructures import Headers
from starlette.types import Scope

from tokencx_core.errors import Forbidden
from tokencx_core.settings import Settings

_LOOPBACK = re.compile(r"([a-z0-9-]+\.)*localhost|127(\.[0-9]+){3}|::1")
# What reverse proxies, load balancers and tunnels add to a request.
_PROXY_HEADERS = (
    "forwarded",
    "via",
    "x-forwarded-for",
    "x-forwarded-host",
    "x-forwarded-proto",
    "x-real-ip",
)


def is_loopback(host: str) -> bool:
    return bool(_LOOPBACK.fullmatch(host.lower()))


def check_proxy(scope: Scope, headers: Headers, settings: Settings) -> None:
    """Refuse a proxied request on a server with no keys, since it only appears to be local.

    nginx with its default settings adds no header and rewrites Host, but it speaks HTTP/1.0.
    """
    if settings.api_keys or settings.trust_proxy:
        return
    signs = [f"the header {name}" for name in _PROXY_HEADERS if name in headers]
    signs += ["HTTP/1.0"] if scope.get("http_version") == "1.0" else []
    if signs:
        raise Forbidden(
            f"This server has no keys, and the request came through a proxy, as {signs[0]} shows; "
            "set TOKENCX_API_KEYS. If the proxy itself authenticates every caller, set "
            "TOKENCX_TRUST_PROXY=true instead."
        )


def may_be_admin(headers: Headers, settings: Settings) -> bool:
    """With no keys, a caller whose only sign of a proxy is its prefix has a plain key's rights."""
    return bool(settings.api_keys) or settings.trust_proxy or "x-forwarded-prefix" not in headers


def check_host(scope: Scope, headers: Headers, settings: Settings) -> None:
    """A site can point its own name at 127.0.0.1, and a server with no keys would then trust it."""
    if settings.api_keys or "*" in settings.allowed_hosts:
        return
    host = re.sub(r":[0-9]*$", "", headers.get("host", "localhost").lower()).strip("[].")
    reached = (scope.get("server") or [None])[0]  # in a container, that is its own address
    if not is_loopback(host) and host not in (reached, "0.0.0.0", *settings.allowed_hosts):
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
