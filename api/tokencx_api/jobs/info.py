"""Describes a stored job to a caller."""

from datetime import UTC, datetime

from tokencx_api.guards.private_paths import without_paths
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.store import JobRecord
from tokencx_core.schemas.jobs import JobInfo
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_core.urls import own_url


def job_info(id: str, record: JobRecord, settings: Settings, *, for_admin: bool) -> JobInfo:
    """Only an admin sees the server's own folders in the description."""
    ended, has_report = record.ended_at, record.is_task and KINDS[record.kind].files
    fields = record.model_dump() | {"folder": record.folder and printable(record.folder)}
    derived = {
        "id": id,
        "created_at": _moment(record.created_at),
        "ended_at": ended and _moment(ended),
        "expires_at": ended and _moment(ended + settings.job_retention),
        "results_url": own_url(f"/jobs/{id}/results"),
        "report_url": own_url(f"/jobs/{id}/report") if has_report else None,
    }
    return JobInfo(**(fields if for_admin else without_paths(fields, settings)) | derived)


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
