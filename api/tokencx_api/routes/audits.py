"""Audits: start one as a job, and read what it found."""

import asyncio
import re
import time

from fastapi import APIRouter, Response
from fastapi.responses import FileResponse
from pydantic import Field

from tokencx_api.guards.keys import IsAdmin, check_admin
from tokencx_api.jobs.intake import accept
from tokencx_api.jobs.schemas import JobInfo
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, accepted
from tokencx_api.service import Service, named_by_option
from tokencx_bank_store.choosing import bank_for_audit
from tokencx_core.catalog import find_model
from tokencx_core.errors import NotFound
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.roots import folder_under
from tokencx_core.schemas.audit import (
    AUDIT_FILE,
    PICTURE_NAME,
    PICTURES,
    TABLE_FILE,
    Audit,
    AuditOptions,
)

router = APIRouter(tags=["audits"])


class AuditRequest(AuditOptions):
    """Every path lies under TOKENCX_IMAGE_ROOTS, on the server."""

    folder: str = Field(
        min_length=1, description="Photos, best in class folders or with a table of labels."
    )
    against: str | None = Field(None, min_length=1, description="A second set, to compare with.")
    boxes: str | None = Field(
        None, min_length=1, description="The objects in `folder`, as CSV, Pascal VOC or COCO."
    )


@router.post("/audits/{model}", status_code=202)
async def submit_audit(
    model: str,
    body: AuditRequest,
    response: Response,
    is_admin: IsAdmin,
    service: TheService,
    keeper: TheKeeper,
) -> JobInfo:
    """Find a model's errors and shortcuts. If a bank has to be built, this needs an admin key.

    It is a job, which counts to 100 and ends in /jobs/{id}/audit and /jobs/{id}/report.
    """
    await service.queue.models()  # fails if Redis is away
    record = await asyncio.to_thread(_record, model, body, service)
    if record.bank is None:
        await check_admin(is_admin)
    job = await asyncio.to_thread(accept, record, service.settings, keeper.jobs)
    return accepted(job, response, service, keeper)


@router.get("/jobs/{id}/audit", response_model=Audit)
def get_audit(id: str, keeper: TheKeeper) -> Response:
    """A finished audit's `audit.json`."""
    return _file(keeper.jobs.get(id), AUDIT_FILE)


@router.get(
    "/jobs/{id}/audit/files/{name:path}",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}, "text/csv": {}}}},
)
def get_audit_file(id: str, name: str, keeper: TheKeeper) -> Response:
    """`predictions.csv`, or a picture that the audit names in `crops` or `picture`."""
    job = keeper.jobs.get(id)
    if name != TABLE_FILE and not re.fullmatch(f"{PICTURES}/{PICTURE_NAME}", name):
        raise _no_such_file()
    return _file(job, name)


def _record(model: str, asked: AuditRequest, service: Service) -> JobRecord:
    def located(path: str | None) -> str | None:
        return path and str(folder_under(service.settings.image_roots, path))

    spec = find_model(service.settings.home, model)
    with named_by_option():
        bank = bank_for_audit(service.store, spec, asked)
    paths = {"against": located(asked.against), "boxes": located(asked.boxes)}
    return JobRecord(
        kind="audit",
        model=spec.name,
        bank=bank and bank.name,
        options=asked.model_dump(include={"suggest_names", "per_class", "seed"}) | paths,
        folder=located(asked.folder),
        created_at=time.time(),
    )


def _file(job: Job, name: str) -> Response:
    record = job.read()
    if record.kind != "audit":
        raise NotFound(f"This job is no audit; see /jobs/{job.id}/results.")
    if record.state != "finished":
        raise NotFound(f"An audit comes once its job has finished; its state is {record.state!r}.")
    if not (job.out / name).is_file():
        raise _no_such_file()
    return FileResponse(job.out / name)


def _no_such_file() -> NotFound:
    return NotFound(f"The audit has no such file; use {TABLE_FILE}, or a picture that it names.")
