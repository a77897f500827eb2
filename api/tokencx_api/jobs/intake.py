"""Checks and stores a new job. Uploads stream to disk, so their number costs no memory."""

import asyncio
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import chain, islice
from pathlib import Path
from urllib.parse import parse_qsl

import orjson
from filelock import FileLock, Timeout
from starlette.requests import Request

from tokencx_api.service import Service
from tokencx_api.uploads import Fields, FormReader, Sink, is_form, merge_fields, read_body
from tokencx_bank_store.job_inputs import job_checksums, pin
from tokencx_core.datasets import list_photos
from tokencx_core.errors import (
    InvalidOption,
    MalformedRequest,
    MissingImage,
    NotFound,
    NotReady,
    QueueFull,
    TooLarge,
)
from tokencx_core.images.files import is_photo, walk
from tokencx_core.jobs.photos import write_stamps
from tokencx_core.jobs.store import Job, JobRecord, Jobs
from tokencx_core.roots import Roots, folder_under
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.settings import Settings
from tokencx_core.storage.buckets import BucketPath
from tokencx_core.text import printable
from tokencx_core.writes import sync, writing

_ADMITTING_SECONDS = 20
_HOW = (
    "upload each as a multipart field 'image' (curl -F image=@a.jpg -F image=@b.jpg), "
    "or name a 'folder' under TOKENCX_IMAGE_ROOTS."
)


async def accept_photos(request: Request, service: Service, jobs: Jobs) -> Job:
    """The model and the bank are settled now, so that all of a job's results compare."""
    settings = service.settings
    await asyncio.to_thread(_check_room, jobs, settings)
    with staging(jobs) as job:
        names, fields = await _receive(request, job, settings)
        given = merge_fields([*request.query_params.multi_items(), *fields])
        folder = given.pop("folder", None)
        options = ModelOptions.parse(given)
        if names and folder is not None:
            raise InvalidOption("A job takes uploads or a 'folder'; give one of them.")
        if not names and folder is None:
            raise MissingImage(f"The job holds no photos; {_HOW}")
        spec = await service.check(options)

        def submit() -> None:
            settled = pin(service.store, spec, options).options
            source, paths, listed = (
                (None, iter(names), {}) if names else _photos_in(str(folder), settings)
            )
            total = job.write_paths(islice(paths, settings.max_job_images + 1))
            _check_count(total, settings)
            if source:
                write_stamps(job, (listed.get(p) if listed else source / p for p in job.paths()))
            record = JobRecord(
                format_version=2,
                kind="explain",
                model=spec.name,
                bank=settled.bank,
                options=options.model_dump(exclude={"model", "bank"}),
                folder=source and str(source),
                created_at=time.time(),
                total=total,
                by_admin=request.state.is_admin,
            )
            record.checksums = job_checksums(service.store, record, spec)
            with writing(job.folder):
                for upload in job.uploads.iterdir():  # the slow part, before others must wait
                    sync(upload)
            with admitting(jobs, settings):
                job.submit(record)

        await asyncio.to_thread(submit)
    return job


def _photos_in(given: str, settings: Settings) -> tuple[Path, Iterator[str], dict[str, Path]]:
    """Return the folder, the photos' paths in it, and the files that a listing has described.

    A subfolder that cannot be read counts as a photo, so that a result line says why.
    """
    source, roots = folder_under(settings.image_roots, given), settings.image_roots
    with suppress(NotFound):
        is_on_disk = not isinstance(source, BucketPath) and source.is_dir()
        if is_on_disk and any(map(is_photo, walk(source, lambda *_: None, roots))):
            return source, _walked(source, roots), {}
    try:  # this also says why a folder has no photos, and refuses a long list early
        found = list_photos(source, roots, most=settings.max_job_images)
    except InvalidOption as error:
        raise MissingImage(printable(error.detail)) from None
    listed = {entry.relative: entry.path for entry in found.entries}
    lost = (Path(os.path.relpath(path, found.folder)).as_posix() for path in found.unreadable)
    return found.folder, chain(listed, lost), listed


def _walked(folder: Path, roots: Roots) -> Iterator[str]:
    """In order, and never all in memory."""
    found: list[Path] = []
    for file in chain(walk(folder, lambda path, _: found.append(path), roots), [None]):
        if file and is_photo(file):
            found.append(file)
        yield from ("/".join(path.parts[len(folder.parts) :]) for path in found)
        found.clear()


@contextmanager
def admitting(jobs: Jobs, settings: Settings) -> Iterator[None]:
    """One job at a time over all API processes, so that two cannot take one place or one name."""
    lock = FileLock(settings.home / "jobs" / ".naming.lock", timeout=_ADMITTING_SECONDS)
    with writing(settings.home):
        try:
            lock.acquire(poll_interval=0.005)
        except Timeout:
            raise NotReady("Another API process is stuck in accepting a job; restart it.") from None
    try:
        _check_room(jobs, settings)
        yield
    finally:
        lock.release()


@contextmanager
def staging(jobs: Jobs) -> Iterator[Job]:
    job = jobs.new()
    try:
        yield job
    except BaseException:
        job.remove()
        raise


def _check_room(jobs: Jobs, settings: Settings) -> None:
    if len(jobs.unfinished()) >= settings.max_jobs:
        raise QueueFull(f"{settings.max_jobs} jobs are unfinished; wait for one, or cancel one.")


def _check_count(count: int, settings: Settings) -> None:
    if count > settings.max_job_images:
        raise TooLarge(
            f"A job takes up to {settings.max_job_images:,} photos; split it, "
            "or raise TOKENCX_MAX_JOB_IMAGES."
        )


async def _receive(request: Request, job: Job, settings: Settings) -> tuple[list[str], Fields]:
    """The names of the uploads, which now lie in the job's folder, and the other fields."""
    if not is_form(request.headers):
        return [], _plain_fields(await read_body(request))
    names: list[str] = []

    def begin(field: str, file_name: str | None) -> Sink | None:
        if field != "image":
            if file_name is not None:
                raise InvalidOption(f"The form's field {field[:80]!r} is not expected; {_HOW}")
            return None
        path = job.uploads / str(len(names))  # the caller's name is never part of a path
        names.append((file_name or path.name)[:1024])
        _check_count(len(names), settings)
        path.touch()

        def append(data: bytes) -> None:
            with path.open("ab") as file:  # one byte past the limit marks it as too large
                file.write(data[: settings.max_image_bytes + 1 - file.tell()])

        return append

    form = FormReader(request.headers, begin)
    async for chunk in request.stream():
        with writing(job.folder):
            await asyncio.to_thread(form.write, chunk)
    return names, form.close()


def _plain_fields(body: bytes) -> Fields:
    """JSON whatever its declared type, or what `curl -d folder=photos` sends."""
    try:
        text = body.decode("utf-8-sig").strip()
        if not text.startswith("{"):
            return list(parse_qsl(text, strict_parsing=True))
        return list(orjson.loads(text).items())
    except ValueError:
        raise MalformedRequest(f"The body is neither a form nor a JSON object; {_HOW}") from None
