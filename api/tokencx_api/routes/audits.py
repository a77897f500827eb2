"""Reads what an audit's job found."""

import re

from fastapi import APIRouter, Response

from tokencx_api.guards.keys import IsAdmin
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, job_file
from tokencx_api.service import Service
from tokencx_core.errors import NotFound
from tokencx_core.jobs.store import Job
from tokencx_core.schemas.audit import (
    AUDIT_FILE,
    PICTURE_NAME,
    PICTURES,
    TABLE_FILE,
    Audit,
)

router = APIRouter(tags=["audits"])


@router.get("/jobs/{id}/audit", response_model=Audit)
def get_audit(id: str, is_admin: IsAdmin, service: TheService, keeper: TheKeeper) -> Response:
    """A finished audit's `audit.json`. One that an earlier release stored gets today's fields."""
    stored = _file(keeper.jobs.get(id), AUDIT_FILE, service, is_admin)
    current = Audit.model_validate_json(bytes(stored.body)).model_dump_json(indent=2)
    return Response(current, media_type=stored.media_type)


@router.get(
    "/jobs/{id}/audit/files/{name:path}",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}, "text/csv": {}}}},
)
def get_audit_file(
    id: str, name: str, is_admin: IsAdmin, service: TheService, keeper: TheKeeper
) -> Response:
    """`predictions.csv`, or a picture that the audit names in `crops` or `picture`."""
    job = keeper.jobs.get(id)
    if name != TABLE_FILE and not re.fullmatch(f"{PICTURES}/{PICTURE_NAME}", name):
        raise _no_such_file()
    return _file(job, name, service, is_admin)


def _file(job: Job, name: str, service: Service, is_admin: bool) -> Response:
    record = job.read()
    if record.kind != "audit":
        raise NotFound(f"This job is no audit; see /jobs/{job.id}/results.")
    if record.state != "finished":
        raise NotFound(f"An audit comes once its job has finished; its state is {record.state!r}.")
    if not (job.out / name).is_file():
        raise _no_such_file()
    return job_file(job, name, service, is_admin)


def _no_such_file() -> NotFound:
    return NotFound(f"The audit has no such file; use {TABLE_FILE}, or a picture that it names.")
