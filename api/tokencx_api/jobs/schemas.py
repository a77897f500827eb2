"""Jobs and builds over HTTP."""

from datetime import UTC, datetime
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field

from tokencx_core.catalog import NAME_PATTERN
from tokencx_core.jobs import Failure, JobRecord, Kind, State
from tokencx_core.recipes import BankKind, Objective, RecipeName, Scope
from tokencx_core.text import printable


class BuildRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    folder: str = Field(
        min_length=1,
        description="Under TOKENCX_IMAGE_ROOTS on the server: class folders, or any photos for a "
        "PLACE bank for all.",
    )
    name: str = Field(pattern=f"^{NAME_PATTERN}$", description="The new bank's name.")
    kind: BankKind = Field("token_cx", description="`place` needs no label and no head.")
    rank: int | None = Field(
        None,
        ge=1,
        le=128,
        description="Concepts for each class. Default: 4; for PLACE 25, or up to 100 for all.",
    )
    per_class: int | None = Field(
        None,
        ge=1,
        le=10**6,
        description="The most photos from one class. Default: 100, or 200 for a bank for all.",
    )
    recipe: RecipeName | None = Field(
        None, description="Token-CX: how evidence becomes concepts. Default: `parts`."
    )
    objective: Objective | None = Field(None, description="PLACE: the loss. Default: `gram`.")
    scope: Scope | None = Field(
        None,
        description="PLACE: a basis for each class, or one for all photos. Default: `classes` "
        "where a folder names a class.",
    )
    group: int | None = Field(
        None, ge=1, le=8, description="PLACE: the side of a pooled square of patches. Default: 2."
    )
    importance: int | None = Field(
        None, ge=0, le=1000, description="PLACE: photos for the Sobol indices. Default: 8."
    )
    seed: int = Field(0, ge=0, lt=2**32)
    activate: bool = Field(False, description="Make it the active bank once it is verified.")


class JobInfo(BaseModel):
    id: str
    kind: Kind
    state: State
    model: str
    bank: str | None = Field(description="The bank that explains, or that is being built.")
    options: dict[str, Any]
    folder: str | None = Field(description="Null where the photos were uploaded.")
    total: int | None = Field(description="Photos. Null until a build has counted them.")
    done: int
    failed: int = Field(description="Photos that have an error in place of a result.")
    error: Failure | None = Field(description="Why the job failed, or why it has to wait.")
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
            "results_url": f"/jobs/{id}/results",
            "report_url": None if record.kind in ("explain", "build") else f"/jobs/{id}/report",
        }
        return cls.model_validate(dict(record) | derived)


class JobList(BaseModel):
    jobs: list[JobInfo] = Field(description="The newest first.")


def _moment(seconds: float) -> datetime:
    return datetime.fromtimestamp(round(seconds, 3), UTC)
