"""Every error that tokencx reports.

`code` is stable. `detail` is one line that names the cause and the cure. The API turns these into
problem documents, and the command line into one line and an exit code.
"""

from typing import ClassVar


class TokencxError(Exception):
    code: ClassVar[str] = "internal_error"
    status: ClassVar[int] = 500
    retry_after: ClassVar[int | None] = None

    def __init__(self, detail: str) -> None:
        super().__init__(detail)
        self.detail = detail


class InvalidSetting(TokencxError):
    code = "invalid_setting"


class MalformedRequest(TokencxError):
    code, status = "malformed_request", 400


class Unauthorized(TokencxError):
    code, status = "unauthorized", 401


class Forbidden(TokencxError):
    code, status = "forbidden", 403


class UnknownModel(TokencxError):
    code, status = "unknown_model", 404


class UnknownBank(TokencxError):
    code, status = "unknown_bank", 404


class UnknownClass(TokencxError):
    code, status = "unknown_class", 404


class UnknownJob(TokencxError):
    code, status = "unknown_job", 404


class NotFound(TokencxError):
    code, status = "not_found", 404


class UploadStalled(TokencxError):
    code, status = "upload_stalled", 408


class BankExists(TokencxError):
    code, status = "bank_exists", 409


class TooLarge(TokencxError):
    code, status = "too_large", 413


class NotAnImage(TokencxError):
    code, status = "not_an_image", 415


class DamagedImage(TokencxError):
    code, status = "damaged_image", 422


class MissingImage(TokencxError):
    code, status = "missing_image", 422


class InvalidOption(TokencxError):
    code, status = "invalid_option", 422


class AmbiguousClass(TokencxError):
    code, status = "ambiguous_class", 422


class InvalidBank(TokencxError):
    """The bank is damaged, or was built on other weights."""

    code, status = "invalid_bank", 422


class UnsupportedModel(TokencxError):
    code, status = "unsupported_model", 422


class TooSlow(TokencxError):
    """The method cannot finish before the request's deadline. A job has none."""

    code, status = "too_slow", 422


class WorkerDied(TokencxError):
    """The process died each time that it worked on this input."""

    code, status = "worker_died", 422


class QueueFull(TokencxError):
    code, status, retry_after = "queue_full", 429, 1


class DownloadFailed(TokencxError):
    code, status = "download_failed", 502


class ServerUnreachable(TokencxError):
    code, status = "server_unreachable", 502


class NotReady(TokencxError):
    code, status, retry_after = "not_ready", 503, 5


class DeadlinePassed(TokencxError):
    code, status = "deadline_passed", 504


class DiskFull(TokencxError):
    code, status = "disk_full", 507


def error_with(code: str, detail: str) -> TokencxError:
    """An error that another process reported, under its own type."""
    by_code = {kind.code: kind for kind in TokencxError.__subclasses__()}
    return by_code.get(code, TokencxError)(detail)
