"""Takes the image and the options out of a request: multipart, JSON or a raw body.

The body's first bytes decide which it is, because declared types are often wrong:
`curl --data-binary @photo.jpg` calls a JPEG a form.
"""

import asyncio
import base64
import codecs
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import orjson
from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.requests import Request

from tokencx_core.errors import (
    InvalidOption,
    MalformedRequest,
    MissingImage,
    TooLarge,
)
from tokencx_core.schemas.options import REPEATABLE, ExplainOptions
from tokencx_core.settings import Settings

Fields = list[tuple[str, Any]]
Sink = Callable[[bytes], None]

OPTIONS_BYTES = 64 * 1024  # room for everything in a body that is not the image
_SMALL_BODY_BYTES = 256 * 1024  # unwrapped sooner than a thread wakes
_MAX_FIELDS = 64
_NAME_CHARACTERS = 1024
_JSON_START = re.compile(rb"(\xef\xbb\xbf)?\s{0,1024}\{")
_HOW = (
    "send it as the multipart field 'image' (curl -F image=@photo.jpg), as the raw body, "
    "or as 'image_base64' in a JSON body."
)


async def read_upload(request: Request, settings: Settings) -> tuple[bytes, ExplainOptions]:
    body = await read_body(request)
    if len(body) <= _SMALL_BODY_BYTES:
        image, fields, file_name = _unwrap(body, request.headers)
    else:
        image, fields, file_name = await asyncio.to_thread(_unwrap, body, request.headers)
    if not image:
        others = f" (its fields: {[name[:40] for name, _ in fields[:8]]})" if fields else ""
        raise MissingImage(f"The request holds no image{others}; {_HOW}")
    if len(image) > settings.max_image_bytes:
        raise image_too_large(settings.max_image_bytes)
    given = merge_fields([*request.query_params.multi_items(), *fields])
    defaults = {"file_name": file_name[:_NAME_CHARACTERS]} if file_name else {}
    return image, ExplainOptions.parse(defaults | given)


async def read_body(request: Request) -> bytes:
    """The gate bounds it. `request.body()` would keep it while the request waits in a queue."""
    return b"".join([chunk async for chunk in request.stream()])


def is_form(headers: Headers) -> bool:
    return parse_options_header(headers.get("content-type"))[0].lower() == b"multipart/form-data"


def image_too_large(limit: int) -> TooLarge:
    return TooLarge(
        f"The image is larger than {limit:,} bytes; send a smaller file, "
        "or raise TOKENCX_MAX_IMAGE_BYTES."
    )


def _unwrap(body: bytes, headers: Headers) -> tuple[bytes, Fields, str | None]:
    """The image, the other fields, and the name of the uploaded file."""
    declared, _ = parse_options_header(headers.get("content-type"))
    is_text = bool(body) and b"\0" not in body[:32]  # an image's header holds a zero byte
    if _JSON_START.match(body) or (is_text and declared.lower() == b"application/json"):
        return *_unwrap_json(body), None
    if body.startswith(b"--") or (is_text and is_form(headers)):
        return _unwrap_form(body, headers)
    return body, [], None


def _unwrap_json(body: bytes) -> tuple[bytes, Fields]:
    if body.count(b",") > OPTIONS_BYTES:  # parsed, `{},` takes 24 times its three bytes
        raise TooLarge(f"The JSON holds over {OPTIONS_BYTES:,} values; send an image and options.")
    try:
        fields = orjson.loads(body.removeprefix(codecs.BOM_UTF8))
    except orjson.JSONDecodeError as error:
        raise MalformedRequest(f"The body is not valid JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise MalformedRequest("A JSON body must be an object that holds 'image_base64'.")
    encoded = fields.pop("image_base64", None)
    return b"" if encoded is None else _from_base64(encoded), list(fields.items())


def _from_base64(encoded: object) -> bytes:
    """Takes either alphabet, with or without padding, line breaks or a `data:` prefix."""
    if not isinstance(encoded, str):
        raise InvalidOption("'image_base64' must be a string.")
    if encoded.startswith("data:"):
        encoded = encoded.partition(",")[2]
    letters = encoded.encode().translate(None, b" \t\r\n").rstrip(b"=")
    try:
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), b"-_", validate=True)
    except ValueError:
        raise InvalidOption("'image_base64' is not base64; encode the file's bytes.") from None


def _unwrap_form(body: bytes, headers: Headers) -> tuple[bytes, Fields, str | None]:
    images: list[tuple[str | None, list[bytes]]] = []

    def begin(field: str, file_name: str | None) -> Sink | None:
        if field != "image":
            return None
        if images:
            raise InvalidOption("The form holds several images; send one in each request.")
        images.append((file_name, []))
        return images[0][1].append

    form = FormReader(headers, begin)
    form.write(body)
    fields = form.close()
    file_name, chunks = images[0] if images else (None, [])
    image = b"".join(chunks)
    if len(image) < 4096 and re.fullmatch(rb"[ -~]+\.[A-Za-z]{3,4}", image):
        raise MissingImage(f"The field 'image' holds a file's name, not the file; {_HOW}")
    return image, fields, file_name


class FormReader:
    """Streams a multipart body. Starlette's parser would turn a nameless file into text.

    `begin` gets each part's field and file name. It returns where the bytes go, or None for text.
    """

    def __init__(self, headers: Headers, begin: Callable[[str, str | None], Sink | None]) -> None:
        if not (boundary := parse_options_header(headers.get("content-type"))[1].get(b"boundary")):
            raise MalformedRequest(
                "The Content-Type names no multipart boundary; let your HTTP client set it."
            )
        name, value = bytearray(), bytearray()
        part: dict[bytes, bytes] = {}  # its headers
        sink: list[Sink] = []
        self._texts: list[tuple[str, bytearray]] = []
        ended = self._ended = list[bool]()

        def end_header() -> None:
            part[bytes(name).lower()] = bytes(value)
            name.clear()
            value.clear()

        def end_headers() -> None:
            given = parse_options_header(part.get(b"content-disposition"))[1]
            text = {key: word.decode(errors="replace") for key, word in given.items()}
            field = text.get(b"name", "")
            sink[:] = [begin(field, text.get(b"filename")) or self._text(field)]
            part.clear()

        with _form_errors():
            self._parser = MultipartParser(
                boundary,
                {
                    "on_header_field": lambda data, start, end: name.extend(data[start:end]),
                    "on_header_value": lambda data, start, end: value.extend(data[start:end]),
                    "on_header_end": end_header,
                    "on_headers_finished": end_headers,
                    "on_part_data": lambda data, start, end: sink[0](data[start:end]),
                    "on_end": lambda: ended.append(True),
                },
            )

    def write(self, chunk: bytes) -> None:
        with _form_errors():
            self._parser.write(chunk)

    def close(self) -> Fields:
        """The fields of text."""
        if not self._ended:
            raise MalformedRequest(
                "The multipart body ends before its last boundary; send it again."
            )
        return [(field, text.decode(errors="replace")) for field, text in self._texts]

    def _text(self, field: str) -> Sink:
        if len(self._texts) == _MAX_FIELDS:
            raise MalformedRequest(f"The form has more than {_MAX_FIELDS} fields.")
        self._texts.append((field, text := bytearray()))
        return lambda data: text.extend(data[: OPTIONS_BYTES - len(text)])


@contextmanager
def _form_errors() -> Iterator[None]:
    try:
        yield
    except FormParserError as error:
        raise MalformedRequest(f"The multipart body is malformed: {error}.") from None


def merge_fields(fields: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    """A list gathers its values. Any other option may repeat only with the same value."""
    merged: dict[str, Any] = {}
    for name, value in fields:
        parts = value if isinstance(value, list) else [value]
        if any(isinstance(part, list | dict) for part in parts):
            raise InvalidOption(f"The option {name[:80]!r} is nested; give it a plain value.")
        if value in (None, ""):  # a field that a form left blank
            merged.setdefault(name, None)
        elif name in REPEATABLE:
            merged[name] = (merged.get(name) or []) + parts
        elif merged.get(name) is None or str(merged[name]).lower() == str(value).lower():
            merged[name] = value
        else:
            raise InvalidOption(f"The option {name[:80]!r} has two values; give it once.")
    return merged
