"""Why a job does not move, where no worker is there to say so."""

import asyncio
import shutil
from collections.abc import Sequence

from tokencx_api.jobs.info import job_info
from tokencx_api.service import Service
from tokencx_core.errors import DiskFull, NotReady, TokencxError, UnknownModel
from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.schemas.jobs import Failure, JobInfo
from tokencx_core.selection import choose_model
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus

_LEAST_FREE_BYTES = 8192  # with less, a worker cannot even store the reason


async def described(
    found: Sequence[tuple[Job, JobRecord]], jobs: Jobs, service: Service, for_admin: bool
) -> list[JobInfo]:
    settings = service.settings
    statuses: list[ModelStatus] | NotReady = []
    if any(record.ended_at is None for _, record in found):
        try:
            statuses = await service.queue.models()
        except NotReady as error:
            statuses = error

    def describe(job: Job, record: JobRecord) -> JobInfo:
        if record.ended_at is None:
            if record.is_task:
                cause = _of_task(job, record, jobs, settings)
            else:
                cause = _of_photos(record, statuses)
            if cause := cause or _of_disk(settings):
                record = record.model_copy(update={"state": "queued", "error": Failure.of(cause)})
        return job_info(job.id, record, settings, for_admin=for_admin)

    return await asyncio.to_thread(lambda: [describe(*each) for each in found])


def _of_photos(record: JobRecord, statuses: list[ModelStatus] | NotReady) -> TokencxError | None:
    if isinstance(statuses, NotReady):
        return statuses
    try:
        choose_model(statuses, record.model)
    except UnknownModel:
        return NotReady(
            f"No worker serves {record.model} now; add it to TOKENCX_MODELS, or cancel the job."
        )
    except NotReady as error:
        return error
    return None


def _of_task(job: Job, record: JobRecord, jobs: Jobs, settings: Settings) -> TokencxError | None:
    patience = 2 * settings.worker_lease
    if job.heartbeat.age() < patience:
        return None
    if jobs.builders.age() > patience:
        return NotReady("No build worker is running; start `tokencx build-worker`.")
    if record.state == "running":
        return NotReady(
            "The job's process is silent. It starts again once that process has ended; if this "
            "lasts, restart its build worker."
        )
    return None


def _of_disk(settings: Settings) -> DiskFull | None:
    usage = shutil.disk_usage(settings.home)
    if usage.free < _LEAST_FREE_BYTES <= usage.total:
        return DiskFull("The disk of TOKENCX_HOME is full; free some space, or purge a job.")
    return None
