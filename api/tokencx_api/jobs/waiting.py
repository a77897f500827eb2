"""Why a job does not move, where no worker is there to say so."""

import asyncio
import shutil
from collections.abc import Sequence

from tokencx_api.jobs.info import job_info
from tokencx_api.service import Service
from tokencx_core.errors import DiskFull, NotReady, TokencxError, UnknownModel
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.jobs import Failure, JobInfo
from tokencx_core.selection import choose_model
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus

_LEAST_FREE_BYTES = 8192  # with less, a worker cannot even store the reason


async def described(
    found: Sequence[tuple[Job, JobRecord]], service: Service, for_admin: bool
) -> list[JobInfo]:
    settings = service.settings
    unfinished = [record for _, record in found if record.ended_at is None]
    statuses: list[ModelStatus] = []
    has_build_worker, outage = False, None
    try:
        if any(record.is_task for record in unfinished):
            has_build_worker = await service.queue.has_build_worker()
        if not all(record.is_task for record in unfinished):
            statuses = await service.queue.models()
    except NotReady as error:
        outage = error

    def describe(job: Job, record: JobRecord) -> JobInfo:
        if record.ended_at is None:
            cause: TokencxError | None
            if not record.is_task:
                cause = outage or _of_photos(record, statuses)
            elif job.heartbeat.age() < 2 * settings.worker_lease:
                cause = None
            else:
                cause = outage or _of_silent_task(record, has_build_worker)
            if cause := cause or _of_disk(settings):
                record = record.model_copy(update={"state": "queued", "error": Failure.of(cause)})
        return job_info(job.id, record, settings, for_admin=for_admin)

    return await asyncio.to_thread(lambda: [describe(*each) for each in found])


def _of_photos(record: JobRecord, statuses: list[ModelStatus]) -> TokencxError | None:
    try:
        choose_model(statuses, record.model)
    except UnknownModel:
        return NotReady(
            f"No worker serves {record.model} now; add it to TOKENCX_MODELS, or cancel the job."
        )
    except NotReady as error:
        return error
    return None


def _of_silent_task(record: JobRecord, has_build_worker: bool) -> TokencxError | None:
    if not has_build_worker:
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
