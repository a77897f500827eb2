"""What the two clients share: requests as data, the rule for retries, and errors."""

import os
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from email.utils import mktime_tz, parsedate_tz
from typing import Any, Generic, Literal, TypedDict, TypeVar

import httpx
from pydantic import ValidationError

from tokencx_core.errors import InvalidOption, ServerUnreachable, TooLarge, error_with
from tokencx_core.schemas.listings import Problem

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8000"
_BUSY = (429, 503)
_DROPPED = (httpx.ReadError, httpx.WriteError, httpx.RemoteProtocolError)
_MOST_DROPS = 2


class ExplainArguments(TypedDict, total=False):
    model: str | None
    target: str | int | Sequence[str | int] | None
    top_k: int
    bank: str | None
    method: str
    interventions: bool
    concepts: str | Sequence[str] | None
    contributions: bool | None
    versus: str | int | None
    refine: Literal["edges", "sam", "none"] | None


class RegionArguments(TypedDict, total=False):
    regions: Literal["object", "concepts"]
    threshold: float | None
    min_area: float | None
    classes: str | int | Sequence[str | int] | None
    min_probability: float | None
    max_concepts: int | None
    refine: Literal["edges", "sam", "none"] | None


class ExportArguments(ExplainArguments, RegionArguments, total=False):
    shape: Literal["mask", "polygon", "box"]
    file_name: str


@dataclass(frozen=True)
class Call(Generic[T]):
    path: str
    read: Callable[[bytes], T]
    query: Mapping[str, Any] = field(default_factory=dict)
    body: bytes | None = None
    json: Mapping[str, Any] | None = None
    files: Sequence[tuple[str, tuple[str, bytes]]] | None = None  # a form's field, name and data
    method: str | None = None  # by default POST if anything is sent, and else GET

    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        query = {name: value for name, value in self.query.items() if value is not None}
        sends = any(part is not None for part in (self.body, self.json, self.files))
        method = self.method or ("POST" if sends else "GET")
        return http.build_request(
            method, self.path, params=query, content=self.body, json=self.json, files=self.files
        )

    def result(self, response: httpx.Response) -> T:
        """The answer, or the server's error under its own type."""
        try:
            if response.is_success:
                return self.read(response.content)
            problem = Problem.model_validate_json(response.content)
        except ValidationError:
            if response.status_code == TooLarge.status:  # from a proxy
                raise TooLarge(f"{_place(response.request)} takes no body this large.") from None
            raise ServerUnreachable(
                f"{_place(response.request)} gave status {response.status_code} and no tokencx "
                "answer; check the URL."
            ) from None
        raise error_with(problem.code, problem.detail, problem.options)


def connection(url: str | None, api_key: str | None, timeout: float) -> dict[str, Any]:
    """The arguments of an httpx client."""
    url = (url or os.environ.get("TOKENCX_URL") or DEFAULT_URL).strip()
    key = (api_key or os.environ.get("TOKENCX_API_KEY", "")).strip()
    if not (key.isascii() and key.isprintable()):
        raise InvalidOption("The API key holds a character that no key has; copy it again.")
    try:
        base_url = httpx.URL(url if "://" in url else f"http://{url}")
    except httpx.InvalidURL as error:
        raise InvalidOption(f"The server's URL is not valid: {error}") from None
    return {
        "base_url": base_url,
        "headers": {"Authorization": f"Bearer {key}"} if key else {},
        "timeout": httpx.Timeout(timeout, connect=min(timeout, 10), pool=None),
    }


class Retries:
    """The retry budget of one request."""

    def __init__(self, seconds: float) -> None:
        self._give_up = time.monotonic() + seconds
        self._tries = self._drops = 0

    def after_response(self, response: httpx.Response) -> float | None:
        """Seconds to wait before the next try, or None if this response is final."""
        if response.status_code not in _BUSY:
            return None
        return self._pause(_seconds(response.headers.get("retry-after", "").strip()))

    def after_error(self, error: httpx.HTTPError, request: httpx.Request) -> float:
        self._drops += 1
        if isinstance(error, _DROPPED) and self._drops <= _MOST_DROPS and (pause := self._pause(0)):
            return pause
        cause = str(error).rstrip(".") or type(error).__name__
        raise ServerUnreachable(
            f"No answer from {_place(request)} ({cause}); check the URL, and that the server runs "
            "(`tokencx serve`)."
        ) from None

    def _pause(self, asked: float) -> float | None:
        """Never less than was asked. The jitter keeps many callers from returning as one."""
        self._tries += 1
        pause = (asked or min(0.1 * 2 ** min(self._tries, 6), 5)) + random.uniform(0, 0.25)
        return pause if time.monotonic() + pause < self._give_up else None


def _seconds(retry_after: str) -> float:
    if retry_after.isascii() and retry_after.isdigit():
        return float(retry_after)
    date = parsedate_tz(retry_after)
    return max(mktime_tz(date) - time.time(), 0) if date else 0


def _place(request: httpx.Request) -> httpx.URL:
    return request.url.copy_with(userinfo=b"", query=None)
