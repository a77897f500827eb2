"""Jobs and builds over HTTP."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, Field

from tokencx_core.catalog import NAME_PATTERN
from tokencx_core.jobs.store import Failure, JobRecord, Kind, State
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.text import printable
from tokencx_core.urls import own_url

_WITH_REPORT: tuple[Kind, ...] = (
    "audit",
    "repair",
    "concept_test",
)


class BuildRequest(BuildOptions):
    folder: str = Field(
        min_length=1,
        description="Under TOKENCX_IMAGE_ROOTS on the server: class folders, or any photos for a "
        "PLACE bank for all.",
    )
    name: str = Field(pattern=f"^{NAME_PATTERN}$", description="The new bank's name.")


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
    created_at: datetime
    ended_at: datetime | None
    expires_at: datetime | None = Field(description="When it goes, with its results and uploads.")
    results_url: str
    report_url: str | None = Field(None, description="For the kinds of job that end in a report.")

    @classmethod
    def of(cls, id: str, record: JobRecord, retention: float) -> Self:
        ended = record.ended_at
        derived = {
            "id": id,
            "folder": record.folder and printable(record.folder),
            "created_at": _moment(record.created_at),
            "ended_at": ended and _moment(ended),
            "expires_at": ended and _moment(ended + retention),
            "results_url": own_url(f"/jobs/{id}/results"),
            "report_url": own_url(f"/jobs/{id}/report") if record.kind in _WITH_REPORT else None,
        }
        return cls.model_validate(dict(record) | derived)


class JobList(BaseModel):
    jobs: list[JobInfo] = Field(description="The newest first.")
    next: str | None = Field(None, description="The next page's `before`; null on the last.")


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
