"""Jobs and builds over HTTP."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from tokencx_api.jobs.private_paths import without_paths
from tokencx_core.jobs.kinds import KINDS
from tokencx_core.jobs.store import Failure, JobRecord, Kind, State
from tokencx_core.settings import Settings
from tokencx_core.text import printable
from tokencx_core.urls import own_url


class JobInfo(BaseModel):
    id: str
    kind: Kind
    state: State
    model: str
    bank: str | None = Field(description="The bank that explains, or that is being built.")
    options: dict[str, Any]
    folder: str | None = Field(description="Null where the photos were uploaded.")
    total: int | None = Field(
        description="Photos; for `exemplars` and `naming` classes; for `audit` and `repair` 100 "
        "steps. Null until they are counted."
    )
    done: int
    failed: int = Field(description="Photos that have an error in place of a result.")
    error: Failure | None = Field(
        description="Why the job failed, or what it waits for. A wait ends with its cause."
    )
    notes: list[str] = Field(
        [],
        description="What a long task assumed or left out, such as which labels it used, or why a "
        "bank was built with no names.",
    )
    created_at: datetime
    ended_at: datetime | None
    expires_at: datetime | None = Field(
        description="When the job is deleted, with its results, report and uploads. That is "
        "TOKENCX_JOB_RETENTION after its end, so it is null until then."
    )
    results_url: str
    report_url: str | None = Field(None, description="For the kinds of job that end in a report.")

    @classmethod
    def of(cls, id: str, record: JobRecord, settings: Settings, *, for_admin: bool) -> Self:
        """Describe a job. Only an admin sees the server's own folders in it."""
        ended, has_report = record.ended_at, record.is_task and KINDS[record.kind].files
        derived = {
            "id": id,
            "folder": record.folder and printable(record.folder),
            "created_at": _moment(record.created_at),
            "ended_at": ended and _moment(ended),
            "expires_at": ended and _moment(ended + settings.job_retention),
            "results_url": own_url(f"/jobs/{id}/results"),
            "report_url": own_url(f"/jobs/{id}/report") if has_report else None,
        }
        fields = record.model_dump() | derived
        return cls.model_validate(fields if for_admin else without_paths(fields, settings))


class JobList(BaseModel):
    jobs: list[JobInfo] = Field(description="The newest first.")
    next: str | None = Field(None, description="The next page's `before`; null on the last.")


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
