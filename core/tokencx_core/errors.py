"""Every error that tokencx reports.

`code` is stable, and the message is one line that names the cause and what to do. The API turns an
error into a problem document, and the command line into one line and an exit code. Each class's
docstring is its row in the API reference.

A message names an option with `option("per_class")`, and each front end spells it in its own way:
`--per-class` on the command line, `per_class=` in Python, and `'per_class'` over HTTP.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal

FrontEnd = Literal["cli", "python", "http"]

# Unicode sets these noncharacters aside for a program's internal use.
_START, _NEXT, _END = "\ufdd0", "\ufdd1", "\ufdd2"
_PART = f"[^{_START}-{_END}]*"
_MARKED = re.compile(
    f"{_START}(?P<name>{_PART}){_NEXT}(?P<cli>{_PART}){_NEXT}(?P<python>{_PART}){_NEXT}"
    f"(?P<http>{_PART}){_END}"
)


def option(name: str, value: object = None) -> str:
    """Return a placeholder for an option, to put into an error's message or a `Notice`.

    Args:
        name: The option as a Python keyword, such as `per_class`.
        value: A value to show with it. `False` becomes `--no-NAME` on the command line.
    """
    flag = name.replace("_", "-")
    if value is None:
        return _marked(name, f"--{flag}", f"{name}=", repr(name))
    cli = {"True": f"--{flag}", "False": f"--no-{flag}"}.get(repr(value), f"--{flag} {value}")
    return _marked(name, cli, f"{name}={value!r}", f"{name}={json.dumps(value, default=str)}")


def per_front_end(*, cli: str, python: str | None = None, http: str | None = None) -> str:
    """Return a placeholder for advice that differs by front end, such as a command or a method.

    `python` and `http` default to the wording of the command line.
    """
    return _marked("", cli, cli if python is None else python, cli if http is None else http)


def spell(text: str, front_end: FrontEnd, flags: Mapping[str, str] | None = None) -> str:
    """Replace the placeholders in `text` by their wording for one front end.

    Args:
        text: A message that may hold placeholders from `option` and `per_front_end`.
        front_end: Where the message is shown.
        flags: The flag of each option whose flag does not follow from its name.
    """

    def wording(found: re.Match[str]) -> str:
        if flags and found["name"] in flags:
            return " ".join([flags[found["name"]], *found["cli"].split(" ")[1:]])
        return found[front_end]

    return _MARKED.sub(wording, text)


def _marked(*parts: str) -> str:
    return _START + _NEXT.join(parts) + _END


class TokencxError(Exception):
    """The base of every error. `str(error)` spells options as Python keywords.

    Attributes:
        message: The text with its placeholders. Use it to quote one error inside another.
        detail: The text as HTTP gives it.
        options: The names of the options that the text mentions.
    """

    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    retry_after: ClassVar[int | None] = None

    def __init__(self, detail: str) -> None:
        super().__init__(spell(detail, "python"))
        self.message = detail
        self.detail = spell(detail, "http")
        self.options = tuple(dict.fromkeys(filter(None, (m[0] for m in _MARKED.findall(detail)))))


class InvalidSetting(TokencxError):
    """A `TOKENCX_*` variable has a value that cannot be used."""

    code = "invalid_setting"


class MalformedRequest(TokencxError):
    """The body's JSON or multipart is broken."""

    code, status = "malformed_request", 400


class Unauthorized(TokencxError):
    """The request has no known key."""

    code, status = "unauthorized", 401


class Forbidden(TokencxError):
    """The key may only explain and read, or a `Host`, `Origin` or photo's host is not allowed."""

    code, status = "forbidden", 403


class UnknownModel(TokencxError):
    """The path names a model that does not exist."""

    code, status = "unknown_model", 404


class UnknownBank(TokencxError):
    """The path names a bank that does not exist."""

    code, status = "unknown_bank", 404


class UnknownClass(TokencxError):
    """The path names a class that the model does not have."""

    code, status = "unknown_class", 404


class UnknownJob(TokencxError):
    """The job does not exist, or has expired."""

    code, status = "unknown_job", 404


class NotFound(TokencxError):
    """There is no such route, file, exemplar or report."""

    code, status = "not_found", 404


class UploadStalled(TokencxError):
    """The body did not arrive within the request's time."""

    code, status = "upload_stalled", 408


class BankExists(TokencxError):
    """A bank of that name exists, or is being built."""

    code, status = "bank_exists", 409


class NameChanged(TokencxError):
    """The concept's name is no longer the one that the request says it replaces."""

    code, status = "name_changed", 409


class TooLarge(TokencxError):
    """There are too many bytes, pixels or photos."""

    code, status = "too_large", 413


class NotAnImage(TokencxError):
    """The file is empty, or is no JPEG, PNG, WebP, GIF, BMP, TIFF, AVIF or HEIC."""

    code, status = "not_an_image", 415


class DamagedImage(TokencxError):
    """The photo is cut off or corrupt, or is a kind of TIFF that is not read."""

    code, status = "damaged_image", 422


class MissingImage(TokencxError):
    """The request holds no photo."""

    code, status = "missing_image", 422


class InvalidOption(TokencxError):
    """An option is unknown or invalid, or names a model, bank or class that does not exist."""

    code, status = "invalid_option", 422


class AmbiguousClass(TokencxError):
    """The label fits several classes."""

    code, status = "ambiguous_class", 422


class InvalidBank(TokencxError):
    """The bank is damaged, or was built on other weights."""

    code, status = "invalid_bank", 422


class UnsupportedModel(TokencxError):
    """The model's files or architecture cannot be used."""

    code, status = "unsupported_model", 422


class TooSlow(TokencxError):
    """The method cannot finish before the request's deadline. A job has none."""

    code, status = "too_slow", 422


class WorkerDied(TokencxError):
    """The process died each time that it worked on this input."""

    code, status = "worker_died", 422


class QueueFull(TokencxError):
    """Too many requests, upload bytes or jobs are waiting."""

    code, status, retry_after = "queue_full", 429, 1


class HeadersTooLarge(TokencxError):
    """The URL and the headers together pass 64 KiB."""

    code, status = "headers_too_large", 431


class DownloadFailed(TokencxError):
    """Weights, a bank or a labeling task's photo could not be fetched."""

    code, status = "download_failed", 502


class ServerUnreachable(TokencxError):
    """The client got no answer from a tokencx server."""

    code, status = "server_unreachable", 502


class NotReady(TokencxError):
    """The model is loading or failed to load, or there is no worker or no Redis."""

    code, status, retry_after = "not_ready", 503, 5


class BucketUnreachable(TokencxError):
    """A bucket does not answer, or refuses the server's credentials."""

    code, status, retry_after = "bucket_unreachable", 503, 5


class DeadlinePassed(TokencxError):
    """The request's time ran out before its answer was ready."""

    code, status = "deadline_passed", 504


class DiskFull(TokencxError):
    """The disk of `TOKENCX_HOME` is full."""

    code, status = "disk_full", 507


def error_with(code: str, detail: str, options: Sequence[str] = ()) -> TokencxError:
    """Rebuild an error that another process reported, with its own type.

    Args:
        code: The error's code.
        detail: Its message, or its `detail` from a server.
        options: The options that a server's `detail` mentions, so that they can be spelled anew.
    """
    for name in options:
        detail = detail.replace(repr(name), option(name))
    by_code = {kind.code: kind for kind in TokencxError.__subclasses__()}
    return by_code.get(code, TokencxError)(detail)
