"""Reads what an audit's job found."""

import re
from contextlib import suppress
from typing import NamedTuple

from fastapi import APIRouter, Response

from tokencx_api.guards.keys import IsAdmin
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, job_file
from tokencx_api.service import Service
from tokencx_core.errors import InvalidBank, NotFound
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
    """A finished audit's `audit.json`, with the names that its suspects' concepts have now.

    One that an earlier release stored gets today's fields.
    """
    stored = _file(keeper.jobs.get(id), AUDIT_FILE, service, is_admin)
    audit = Audit.model_validate_json(bytes(stored.body))
    with suppress(InvalidBank):  # the names cannot be read, so the stored ones stay
        _update_names(audit, service)
    return Response(audit.model_dump_json(indent=2), media_type=stored.media_type)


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


class _AuditedBank(NamedTuple):
    name: str
    sha256: str


def _update_names(audit: Audit, service: Service) -> None:
    """Give the audit the names that users have typed since. If the bank is gone, none changes."""
    if not (audit.bank and service.store.has(audit.model, audit.bank)):
        return
    names = service.names.of_bank(audit.model, _AuditedBank(audit.bank, audit.bank_sha256))

    def name_of(class_id: int, concepts: list[int]) -> str | None:
        return next(filter(None, map(names.get(class_id, {}).get, concepts)), None)

    for thing in (*audit.suspects, *(audit.against.changes if audit.against else ())):
        thing.name = name_of(thing.class_id, thing.concepts)
    for photo in (*audit.photos, *(audit.against.photos if audit.against else ())):
        for pull in photo.pulled_by:
            pull.name = name_of(photo.predicted_id, pull.concepts) or pull.name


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
