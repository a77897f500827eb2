"""The one place where errors become HTTP: problem documents, RFC 9457."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.routing import compile_path

from tokencx_api.guards.bodies import BodyRefused
from tokencx_api.guards.private_paths import without_paths
from tokencx_core.errors import InvalidOption, MalformedRequest, TokencxError, Unauthorized, option
from tokencx_core.logs import request_id
from tokencx_core.schemas.listings import Problem

MEDIA_TYPE = "application/problem+json"

_CONTENT = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
RESPONSES: dict[int | str, dict[str, Any]] = {
    "4XX": {"description": "The request cannot be answered as it is.", "content": _CONTENT},
    "5XX": {"description": "The service cannot answer now.", "content": _CONTENT},
}


def reference() -> str:
    """Every code and its cause, in Markdown."""
    rows = [(kind.status, kind.code, kind.__doc__) for kind in TokencxError.__subclasses__()]
    rows += [
        (405, "method_not_allowed", "The route does not take this HTTP method."),
        (TokencxError.status, TokencxError.code, "tokencx failed; the server's log has the cause."),
    ]
    table = "".join(f"| {status} | `{code}` | {cause} |\n" for status, code, cause in sorted(rows))
    return (
        f"Every error is `{MEDIA_TYPE}` (RFC 9457). A 429 or a 503 comes with `Retry-After`.\n\n"
        f"| status | `code` | cause |\n|---|---|---|\n{table}"
    )


def install(app: FastAPI) -> None:
    for kind in (TokencxError, HTTPException, RequestValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle)

    describe = app.openapi

    def describe_with_problem() -> dict[str, Any]:
        # FastAPI would list a model given to `responses` under application/json.
        document = describe()
        document["components"]["schemas"]["Problem"] = Problem.model_json_schema()
        return document

    app.openapi = describe_with_problem  # type: ignore[method-assign]


async def _handle(request: Request, error: Exception) -> Response:
    if isinstance(error, BodyRefused):
        error = error.error
    if isinstance(error, HTTPException):
        return _routing_problem(request, error)
    known = _as_own(error)
    if not getattr(request.state, "is_admin", False):
        known = type(known)(without_paths(known.message, request.app.state.service.settings))
    return response_to(known, request.headers)


def response_to(known: TokencxError, asked: Headers) -> Response:
    headers = {"Retry-After": str(known.retry_after)} if known.retry_after else {}
    if id := request_id.get():  # an uncaught error's answer passes no middleware
        headers["X-Request-ID"] = id
    if isinstance(known, Unauthorized):
        # A browser answers Basic with its own password box, and a page has a form for the key.
        basic = "" if "x-requested-with" in asked else 'Basic realm="tokencx", '
        headers["WWW-Authenticate"] = f'{basic}Bearer realm="tokencx"'
    return _problem(known.status, known.code, known.detail, headers, known.options)


def _as_own(error: Exception) -> TokencxError:
    match error:
        case TokencxError():
            return error
        case ClientDisconnect():
            return MalformedRequest("The caller left before the answer was ready.")
        case RequestValidationError():
            first = error.errors()[0]
            if first["type"] == "json_invalid" or tuple(first["loc"]) == ("body",):
                return MalformedRequest(
                    "The body must be a JSON object, sent with 'Content-Type: application/json'."
                )
            name = str(first["loc"][-1])[:80]
            if first["type"] == "extra_forbidden":
                return InvalidOption(f"There is no option {option(name)} on this route; see /docs.")
            return InvalidOption(f"The option {option(name)} is not valid: {first['msg']}.")
        case _:
            return TokencxError("The server failed on this request; its log has the cause.")


def _routing_problem(request: Request, error: HTTPException) -> Response:
    status = HTTPStatus(error.status_code)
    path = request.scope["path"][:200]
    detail, headers = error.detail, error.headers
    if status == HTTPStatus.NOT_FOUND:
        detail = f"There is no route {path!r}; /docs lists the routes."
    elif status == HTTPStatus.METHOD_NOT_ALLOWED:
        allowed = _methods(request) or (headers or {}).get("Allow", "GET")
        headers = {"Allow": allowed}
        detail = f"{path!r} does not take {request.method}; use {allowed}."
    return _problem(status, status.name.lower(), detail, headers)


def _methods(request: Request) -> str:
    """Starlette names only the methods of the first route that fits the path."""
    path = request.scope["path"].removeprefix(request.scope.get("root_path", ""))
    described = request.app.openapi()["paths"].items()
    fitting = (methods for route, methods in described if compile_path(route)[0].match(path))
    return ", ".join(sorted({method.upper() for methods in fitting for method in methods}))


def _problem(
    status: int,
    code: str,
    detail: str,
    headers: Mapping[str, str] | None,
    options: Sequence[str] = (),
) -> Response:
    problem = Problem(
        type="about:blank",
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=detail,
        options=list(options),
    )
    return Response(problem.model_dump_json(exclude_defaults=True), status, headers, MEDIA_TYPE)
