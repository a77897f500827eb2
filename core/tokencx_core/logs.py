"""Structured logs: one JSON object a line, which names the request that caused it."""

import json
import logging
import sys
from contextlib import suppress
from contextvars import ContextVar
from datetime import UTC, datetime

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

# One line for each request and each batch. Only JSON logs show it.
traffic = logging.getLogger("tokencx_traffic")


class JsonLines(logging.Formatter):
    """A record's `extra={"fields": {...}}` become keys of its line."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            "request_id": request_id.get(),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None})


class _StandardError(logging.Handler):
    """Looks the stream up each time, since a progress bar replaces it."""

    def emit(self, record: logging.LogRecord) -> None:
        with suppress(OSError):  # a log that cannot be written must not stop the work
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


_HANDLER = _StandardError()


def start_logging(log_format: str | None) -> None:
    """Send this process's logs, and its libraries' warnings, to standard error."""
    is_json = log_format == "json"
    _HANDLER.setFormatter(JsonLines() if is_json else None)
    traffic.setLevel(logging.INFO if is_json else logging.WARNING)
    logging.captureWarnings(is_json)
    logging.getLogger().addHandler(_HANDLER)
    for package in (
        "tokencx",
        "tokencx_api",
        "tokencx_worker",
        "tokencx_bank_store",
        "tokencx_core",
    ):
        logging.getLogger(package).setLevel(logging.INFO)
