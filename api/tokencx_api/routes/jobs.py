"""Jobs and builds: submit, watch, read, cancel."""

import asyncio
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from mimetypes import guess_type
from typing import Annotated, Any, Literal, cast

from fastapi import APIRouter, Depends, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel, ConfigDict, Field

from tokencx_api.crops import shrinking
from tokencx_api.guards.keys import NEEDS_ADMIN, IsAdmin
from tokencx_api.guards.private_paths import without_paths
from tokencx_api.jobs.info import job_info
from tokencx_api.jobs.intake import accept_photos
from tokencx_api.jobs.keeper import JobKeeper
from tokencx_api.jobs.results import result_chunks
from tokencx_api.jobs.tasks import accept_exemplars
from tokencx_api.jobs.waiting import described
from tokencx_api.routes import TheService
from tokencx_api.service import Service
from tokencx_core.errors import DiskFull, Forbidden, NotFound
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE
from tokencx_core.jobs.photos import has_changed, photo_bytes, photo_file, read_stamps
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.jobs import JobInfo, JobList, Kind
from tokencx_core.schemas.options import ModelOptions

router = APIRouter(tags=["jobs"])

_LINES = "application/x-ndjson"
# A report holds its style and its pictures, and no script.
_REPORT_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:; sandbox"


async def _keeper(request: Request) -> JobKeeper:
    return cast(JobKeeper, request.app.state.keeper)


TheKeeper = Annotated[JobKeeper, Depends(_keeper)]


class _Query(BaseModel):
    model_config = ConfigDict(extra="forbid")


class JobsQuery(_Query):
    limit: int = Field(50, ge=1, le=1000)
    before: str | None = Field(
        None, description="List only jobs older than this one. Pass the previous page's `next`."
    )
    offset: int = Field(
        0, ge=0, le=10**9, description="Skip this many jobs. Paging with `before` is faster."
    )
    kind: list[Kind] = Field([], description="List only jobs of this kind. You may repeat it.")
    model: str | None = Field(None, description="List only this model's jobs.")


class ResultsQuery(_Query):
    offset: int = Field(0, ge=0, le=10**9, description="Skip this many lines.")
    limit: int = Field(10**9, ge=1, le=10**9, description="Return at most this many lines.")
    maps: bool = Field(True, description="False leaves out `saliency` and `heatmap`.")


class ReportQuery(_Query):
    format: Literal["html", "json"] = Field("html", description="`json` gives `results.json`.")


class PhotoQuery(_Query):
    size: int = Field(
        640, ge=16, le=2048, description="The largest length of the longer side, in pixels."
    )


class CancelQuery(_Query):
    purge: bool = Field(False, description="Also delete its results and uploads now.")


def _describe_request() -> dict[str, Any]:
    """The route streams its own body, so FastAPI cannot infer this."""
    options = ModelOptions.model_json_schema()["properties"]
    folder = {"type": "string", "description": "A folder on the server, under TOKENCX_IMAGE_ROOTS."}
    files = {"type": "array", "items": {"type": "string", "format": "binary"}}
    bodies = {"multipart/form-data": ("image", files), "application/json": ("folder", folder)}
    content = {
        kind: {"schema": {"type": "object", "required": [name], "properties": {name: of} | options}}
        for kind, (name, of) in bodies.items()
    }
    return {"requestBody": {"required": True, "content": content}}


@router.post("/jobs", status_code=202, openapi_extra=_describe_request())
async def submit_job(
    request: Request,
    response: Response,
    is_admin: IsAdmin,
    service: TheService,
    keeper: TheKeeper,
) -> JobInfo:
    """Explain many photos: uploads, or a folder on the server. Options are those of /explain."""
    job = await accept_photos(request, service, keeper.jobs)
    return accepted(job, response, service, keeper, is_admin)


@router.post("/jobs/{id}/exemplars", status_code=202, dependencies=[NEEDS_ADMIN])
async def submit_exemplars(
    id: str, response: Response, service: TheService, keeper: TheKeeper
) -> JobInfo:
    """Make a job's photos the exemplars of its bank, as `tokencx banks index` does for a folder.

    It is a job of its own, which counts classes and runs no model. It needs an admin key. A photo
    counts for the likeliest class that was explained. Earlier pictures stay in every other class,
    and wherever the job has fewer than ten for a concept.
    """
    await service.queue.models()  # fails if Redis is away
    job = await asyncio.to_thread(accept_exemplars, keeper.jobs.get(id), service, keeper.jobs)
    return accepted(job, response, service, keeper, is_admin=True)


@router.get("/jobs")
async def list_jobs(
    query: Annotated[JobsQuery, Query()], is_admin: IsAdmin, service: TheService, keeper: TheKeeper
) -> JobList:
    """Jobs and builds that have not expired."""

    def read() -> list[tuple[Job, JobRecord]]:
        found = keeper.jobs.newest_first(before=query.before, kinds=query.kind, model=query.model)
        return list(islice(found, query.offset, query.offset + query.limit + 1))

    found = await asyncio.to_thread(read)
    page = await described(found[: query.limit], service, is_admin)
    return JobList(jobs=page, next=page[-1].id if len(found) > query.limit else None)


@router.get("/jobs/{id}")
async def get_job(id: str, is_admin: IsAdmin, service: TheService, keeper: TheKeeper) -> JobInfo:
    """Return a job's state and progress. While it is waiting, `error` gives the reason."""
    job = keeper.jobs.get(id)
    (info,) = await described([(job, await asyncio.to_thread(job.read))], service, is_admin)
    return info


@router.get(
    "/jobs/{id}/results", response_class=Response, responses={200: {"content": {_LINES: {}}}}
)
def get_results(
    id: str,
    query: Annotated[ResultsQuery, Query()],
    is_admin: IsAdmin,
    service: TheService,
    keeper: TheKeeper,
) -> Response:
    """One line for each photo done so far, in order: `index`, `path`, and its answer or `error`.

    For a build or a concept test, one line for each photo that was skipped, and one with a `class`
    for each class that a build left out. The header `X-Job-State` holds the job's state, and so
    says whether more lines will come.
    """
    job = keeper.jobs.get(id)
    record, rows = job.read(), slice(query.offset, query.offset + query.limit)
    chunks = result_chunks(job, record, service.names, rows, with_maps=query.maps)
    if not is_admin:
        chunks = (without_paths(chunk.decode(), service.settings).encode() for chunk in chunks)
    return StreamingResponse(chunks, media_type=_LINES, headers={"X-Job-State": record.state})


@router.get(
    "/jobs/{id}/report",
    response_class=Response,
    responses={200: {"content": {"text/html": {}, "application/json": {}}}},
)
def get_report(
    id: str,
    query: Annotated[ReportQuery, Query()],
    is_admin: IsAdmin,
    service: TheService,
    keeper: TheKeeper,
) -> Response:
    """The report of a finished job whose kind has one."""
    job = keeper.jobs.get(id)
    record = job.read()
    if (state := record.state) != "finished":
        raise NotFound(f"A report comes once a job has finished; this one's state is {state!r}.")
    files = KINDS[record.kind].files if record.is_task else ()
    name = files[0] if files and query.format == "json" else REPORT_FILE
    if not (job.out / name).is_file():
        raise NotFound(f"This job has no report; see /jobs/{job.id}/results.")
    return job_file(job, name, service, is_admin)


def job_file(job: Job, name: str, service: Service, is_admin: bool) -> Response:
    """Serve a file that a task wrote. Only an admin sees the server's own folders in it."""
    data, media_type = (job.out / name).read_bytes(), guess_type(name)[0] or "text/plain"
    if not is_admin and not media_type.startswith("image/"):
        data = without_paths(data.decode(), service.settings).encode()
    return Response(
        data, media_type=media_type, headers={"Content-Security-Policy": _REPORT_POLICY}
    )


@router.get(
    "/jobs/{id}/images/{index}",
    response_class=Response,
    responses={200: {"content": {"image/jpeg": {}}}},
)
async def get_photo(
    id: str,
    index: Annotated[int, Path(ge=0, le=10**9)],
    query: Annotated[PhotoQuery, Query()],
    service: TheService,
    keeper: TheKeeper,
) -> Response:
    """A job's photo as a browser can show it: upright, small, and JPEG.

    The header `X-Photo-Changed: true` says that the file has changed since the job was submitted,
    so that its result may be another photo's.
    """
    job, settings = keeper.jobs.get(id), service.settings

    def locate() -> tuple[tuple[int, partial[bytes]], bool]:
        record = job.read()
        path = next(islice(job.paths(), index, None), None) if record.has_photos else None
        if path is None:
            raise NotFound("The job has no such photo; its results give each one's index.")
        data = photo_bytes(job, record, index, path, settings)
        stamp = next(islice(read_stamps(job), index, None))
        is_changed = has_changed(record, photo_file(job, record, index, path), stamp)
        return shrinking(data, query.size, settings.max_pixels), is_changed

    work, is_changed = await asyncio.to_thread(locate)
    headers = {"X-Photo-Changed": "true"} if is_changed else None
    return Response(await service.budget.run(*work), headers=headers, media_type="image/jpeg")


@router.delete("/jobs/{id}")
async def cancel_job(
    id: str,
    query: Annotated[CancelQuery, Query()],
    is_admin: IsAdmin,
    service: TheService,
    keeper: TheKeeper,
) -> JobInfo:
    """Cancel a job, and keep its results so far. A job that has ended is not changed.

    Only an admin key may stop or purge a job that an admin key submitted.
    """
    job = keeper.jobs.get(id)
    if job.read().takes_admin and not is_admin:
        raise Forbidden(
            "An admin key submitted this job, so only an admin key may stop or purge it."
        )
    with suppress(DiskFull) if query.purge else nullcontext():
        await asyncio.to_thread(job.cancel, min(service.settings.worker_lease, 10))
    info = _info(job, service, is_admin)
    await keeper.withdraw(job, info.model)
    if query.purge:
        await asyncio.to_thread(job.remove)
        return info if info.ended_at else info.model_copy(update={"state": "cancelled"})
    return info


def _info(job: Job, service: Service, is_admin: bool) -> JobInfo:
    return job_info(job.id, job.read(), service.settings, for_admin=is_admin)


def accepted(
    job: Job, response: Response, service: Service, keeper: JobKeeper, is_admin: bool
) -> JobInfo:
    response.headers["Location"] = f"/jobs/{job.id}"
    keeper.announce(job)
    return _info(job, service, is_admin)
