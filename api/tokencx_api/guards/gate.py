"""The one place that admits a request, before a byte of its body is read.

A new route needs a key and takes a small body, unless `_OPEN` or `Bodies` says otherwise.
"""

import re
from collections.abc import Callable, Sequence

from fastapi.routing import RouteContext, iter_route_contexts
from starlette.datastructures import Headers
from starlette.routing import BaseRoute, Match
from starlette.types import ASGIApp, Receive, Scope, Send

from tokencx_api import problems
from tokencx_api.guards.bodies import Bodies
from tokencx_api.guards.keys import NEEDS_ADMIN, Keys, check_admin
from tokencx_api.guards.prefix import route_path
from tokencx_api.guards.sites import check_host, check_origin, check_proxy, may_be_admin
from tokencx_core.errors import TokencxError
from tokencx_core.settings import Settings

# What may be read without a key: the page, the API reference and the probes.
_OPEN = re.compile(r"/?|/(docs|openapi\.json|healthz|readyz|web/access)/?|/static(-[a-z-]+)?/.*")
_READING = ("GET", "HEAD", "OPTIONS")


class Gate:
    def __init__(
        self,
        app: ASGIApp,
        settings: Settings,
        keys: Keys,
        routes: Sequence[BaseRoute],
        check_home: Callable[[], None],
    ) -> None:
        self._app = app
        self._settings = settings
        self._keys = keys
        self._check_home = check_home
        self._bodies = Bodies(settings)
        self._routes = list(iter_route_contexts(routes))
        self._for_admins = [
            route for route in self._routes if NEEDS_ADMIN in getattr(route, "dependencies", ())
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, headers = route_path(scope), Headers(scope=scope)
        try:
            await self._admit(scope, path, headers)
            limit = self._bodies.limit(path, headers)
        except TokencxError as error:
            scope["route"] = _fitting(self._routes, scope)  # for the metrics
            await problems.response_to(error, headers)(scope, receive, send)
            return
        with self._bodies.reading(receive, limit) as bounded:
            await self._app(scope, bounded, send)

    async def _admit(self, scope: Scope, path: str, headers: Headers) -> None:
        check_host(scope, headers, self._settings)
        if scope["method"] not in _READING:
            check_origin(headers, self._settings)
        elif _OPEN.fullmatch(path):
            return
        check_proxy(scope, headers, self._settings)
        is_admin = self._keys.is_admin(headers.get("authorization", ""))
        is_admin = is_admin and may_be_admin(headers, self._settings)
        scope.setdefault("state", {})["is_admin"] = is_admin
        if not is_admin and _fitting(self._for_admins, scope):
            await check_admin(is_admin)
        if path != "/metrics":
            self._check_home()


def _fitting(routes: Sequence[RouteContext], scope: Scope) -> RouteContext | None:
    return next((route for route in routes if route.matches(scope)[0] == Match.FULL), None)
