"""`POST /repairs/{model}`."""

import asyncio
import time

from fastapi import APIRouter, Response
from pydantic import Field

from tokencx_api.guards.keys import NEEDS_ADMIN
from tokencx_api.jobs.intake import accept
from tokencx_api.jobs.schemas import JobInfo
from tokencx_api.routes import TheService
from tokencx_api.routes.jobs import TheKeeper, accepted
from tokencx_api.service import Service
from tokencx_bank_store.concept_refs import picked_for_repair
from tokencx_core.catalog import find_model
from tokencx_core.errors import InvalidOption
from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.models import check_name
from tokencx_core.preparing import named_by_option
from tokencx_core.roots import folder_under
from tokencx_core.schemas.repair import RepairOptions

router = APIRouter(tags=["audits"])


class RepairRequest(RepairOptions):
    folder: str = Field(
        min_length=1, description="Labelled photos, under TOKENCX_IMAGE_ROOTS on the server."
    )


@router.post("/repairs/{model}", status_code=202, dependencies=[NEEDS_ADMIN])
async def submit_repair(
    model: str, body: RepairRequest, response: Response, service: TheService, keeper: TheKeeper
) -> JobInfo:
    """Add a copy of the model that is tuned to ignore these concepts. This needs an admin key.

    It is a job, and ends in /jobs/{id}/report. To serve the new model, add it to TOKENCX_MODELS.
    """
    await service.queue.models()  # fails if Redis is away
    job = await asyncio.to_thread(_accept, model, body, service, keeper.jobs)
    return accepted(job, response, service, keeper)


def _accept(model: str, asked: RepairRequest, service: Service, jobs: Jobs) -> Job:
    settings = service.settings
    spec = find_model(settings.home, model)
    with named_by_option():
        bank, _ = picked_for_repair(service.store, spec, asked)
    record = JobRecord(
        kind="repair",
        model=spec.name,
        bank=bank.name,
        options=asked.model_dump(exclude={"folder", "bank"}),
        folder=str(folder_under(settings.image_roots, asked.folder)),
        created_at=time.time(),
    )

    def check_free() -> None:
        for job, other in jobs.unfinished():
            if other.kind == "repair" and other.options["name"] == asked.name:
                raise InvalidOption(
                    f"/jobs/{job.id} is making the model {asked.name}; wait for it, or cancel it."
                )
        check_name(settings.home, asked.name)  # asked second, since a repair may end in between

    return accept(record, settings, jobs, check_free)
