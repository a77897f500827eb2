"""A job as the API describes it and the client reads it."""

from datetime import datetime
from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from tokencx_core.errors import TokencxError
from tokencx_core.text import printable

State = Literal["queued", "running", "finished", "failed", "cancelled"]
Kind = Literal[
    "explain", "audit", "build", "compare", "concept_test", "exemplars", "naming", "repair"
]


class Failure(BaseModel):
    code: str
    detail: str

    @classmethod
    def of(cls, error: TokencxError) -> Self:
        return cls(code=error.code, detail=printable(error.detail))


class JobInfo(BaseModel):
    id: str
    kind: Kind
    state: State
    model: str
    bank: str | None = Field(description="The bank that explains, or that is being built.")
    options: dict[str, Any]
    folder: str | None = Field(description="Null where the photos were uploaded.")
    total: int | None = Field(
        description="The number of photos, or of classes for `exemplars` and `naming`. It is "
        "100 for `audit`, `compare` and `repair`, which count percent. It is null "
        "until the work has been counted."
    )
    done: int
    failed: int = Field(description="Photos that have an error in place of a result.")
    error: Failure | None = Field(
        description="Why the job failed, or what it is waiting for. A waiting job continues "
        "by itself once the cause is gone."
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
    report_url: str | None = Field(
        None, description="It is null unless the job's kind has a report."
    )


class JobList(BaseModel):
    jobs: list[JobInfo] = Field(description="The newest first.")
    next: str | None = Field(
        None, description="Pass this as `before` to get the next page. It is null on the last page."
    )
