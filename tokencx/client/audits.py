"""The calls of an audit, which is a job on the server."""

import json
import os
from collections.abc import Mapping
from typing import Any, TypedDict
from urllib.parse import quote

import httpx
from pydantic import BaseModel

from tokencx.client.calls import Call
from tokencx_core.errors import TokencxError, error_with
from tokencx_core.schemas.audit import Audit

PAUSE = 0.5  # seconds between two looks at the job


class AuditArguments(TypedDict, total=False):
    against: str | None
    boxes: str | None
    bank: str | None
    new_bank: bool
    suggest_names: bool
    per_class: int | None
    seed: int


class ServedAudit(Audit):
    job: str = ""  # the id of the job that holds its files


class _Job(BaseModel):
    id: str
    state: str
    error: dict[str, str] | None


class _JsonCall(Call[str]):
    def request(self, http: httpx.Client | httpx.AsyncClient) -> httpx.Request:
        request = super().request(http)
        request.headers["Content-Type"] = "application/json"
        return request


def start(folder: str, model: str, options: Mapping[str, Any]) -> Call[str]:
    """It gives the job's id."""
    return _JsonCall(
        f"/audits/{quote(model, safe='')}",
        lambda content: _Job.model_validate_json(content).id,
        body=json.dumps({"folder": folder, **options}, default=os.fspath).encode(),
    )


def has_finished(job: str) -> Call[bool]:
    """It raises what made the job fail."""

    def read(content: bytes) -> bool:
        found = _Job.model_validate_json(content)
        if found.state == "failed" and found.error:
            raise error_with(found.error["code"], found.error["detail"])
        if found.state in ("failed", "cancelled"):
            raise TokencxError(f"The audit's job {job} ended as {found.state}; start it again.")
        return found.state == "finished"

    return Call(f"/jobs/{job}", read)


def result(job: str) -> Call[ServedAudit]:
    def read(content: bytes) -> ServedAudit:
        return ServedAudit.model_validate_json(content).model_copy(update={"job": job})

    return Call(f"/jobs/{job}/audit", read)


def file(job: str, name: str) -> Call[bytes]:
    path = "report" if name == "report.html" else f"audit/files/{quote(name)}"
    return Call(f"/jobs/{job}/{path}", bytes)
