"""The calls that submit a job, follow it and read its results, for both clients.

A procedure of several calls is a generator. It yields each call, or the seconds to sleep, and is
sent the call's result. So the blocking client and the asynchronous one share its logic.
"""

import json
import logging
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar
from urllib.parse import quote

from tokencx.client.answers import Answer
from tokencx.client.calls import Call
from tokencx.client.inputs import ImageInput, file_bytes
from tokencx_core.errors import InvalidOption, TokencxError, error_with, option
from tokencx_core.jobs.kinds import KINDS, REPORT_FILE
from tokencx_core.schemas.audit import Audit
from tokencx_core.schemas.compare import Comparison
from tokencx_core.schemas.jobs import JobInfo
from tokencx_core.text import printable

log = logging.getLogger(__name__)

T = TypeVar("T")
Procedure = Generator[Call[Any] | float, Any, T]

_PAGE = 64  # results in one response
_LONGEST_PAUSE = 0.5  # seconds between two looks at a job


class ServedAudit(Audit):
    job: str = ""  # the id of the job that holds its files


@dataclass(frozen=True)
class PhotoResult:
    """One photo of a job.

    Attributes:
        index: Its place among the job's photos, from 0.
        path: Its path below the job's folder, or the name that it was uploaded under.
        answer: Its explanation, or None if it has an error.
        error: Why it has no answer.
    """

    index: int
    path: str
    answer: Answer | None
    error: TokencxError | None


def submit_photos(
    images: Iterable[ImageInput] | None, folder: str | None, query: Mapping[str, Any]
) -> Call[JobInfo]:
    if (images is None) == (folder is None):
        raise InvalidOption(f"Give either {option('images')} or {option('folder')}.")
    if images is None:
        return Call("/jobs", JobInfo.model_validate_json, query, json={"folder": str(folder)})
    if isinstance(images, str | bytes | os.PathLike):
        raise InvalidOption(
            f"{option('images')} takes a list of photos; for a folder on the server, give "
            f"{option('folder')}."
        )
    files = [
        ("image", (_upload_name(image, index), file_bytes(image)))
        for index, image in enumerate(images)
    ]
    return Call("/jobs", JobInfo.model_validate_json, query, files=files)


def submit_task(
    name: str, model: str, folder: str | None, options: Mapping[str, Any]
) -> Call[JobInfo]:
    """The options are checked here, and only those that were given are sent."""
    if name not in KINDS or (route := KINDS[name].route) is None:
        known = ", ".join(kind.name for kind in KINDS.values() if kind.route)
        raise InvalidOption(f"A server has no task {name!r}; use {known}.")
    kind = KINDS[name]
    body = kind.options.parse(options).model_dump(mode="json", exclude_unset=True)
    if folder is not None:
        body[kind.photos_field] = os.fspath(folder)
    return Call(route.format(model=quote(model, safe="")), JobInfo.model_validate_json, json=body)


def status(job: JobInfo | str) -> Call[JobInfo]:
    return Call(_url(job), JobInfo.model_validate_json)


def cancel(job: JobInfo | str, purge: bool) -> Call[JobInfo]:
    return Call(_url(job), JobInfo.model_validate_json, {"purge": purge}, method="DELETE")


def report(job: JobInfo | str, format: str) -> Call[bytes]:
    return Call(f"{_url(job)}/report", bytes, {"format": format})


def wait(job: JobInfo | str) -> Procedure[JobInfo]:
    return _until(job, photos=None)


def next_results(job: JobInfo | str, offset: int) -> Procedure[list[PhotoResult]]:
    """Wait for the results from `offset` on, and return some. At the job's end there are none."""
    info = yield from _until(job, photos=offset + 1)
    if info.kind != "explain":
        raise InvalidOption(f"This is a job of the kind {info.kind}; read its report instead.")
    found: list[PhotoResult] = yield Call(
        f"{_url(job)}/results",
        lambda content: [*map(_photo_result, content.splitlines())],
        {"offset": offset, "limit": _PAGE},
    )
    return found


def audit(folder: str, model: str, options: Mapping[str, Any]) -> Procedure[ServedAudit]:
    job: JobInfo = yield submit_task("audit", model, folder, options)
    yield from wait(job)
    found: ServedAudit = yield Call(f"{_url(job)}/audit", ServedAudit.model_validate_json)
    return found.model_copy(update={"job": job.id})


def compare(
    folder: str, baseline: str, candidate: str, options: Mapping[str, Any]
) -> Procedure[Comparison]:
    job: JobInfo = yield submit_task(
        "compare", baseline, folder, {**options, "candidate": candidate}
    )
    yield from wait(job)
    return Comparison.model_validate_json((yield report(job, "json")))


def audit_file(job: str, name: str) -> Call[bytes]:
    path = "report" if name == REPORT_FILE else f"audit/files/{quote(name)}"
    return Call(f"{_url(job)}/{path}", bytes)


def _until(job: JobInfo | str, photos: int | None) -> Procedure[JobInfo]:
    """Wait until the job has finished, or has done so many photos. Raise if it never will."""
    reason = None
    for pause in _pauses():
        info: JobInfo = yield status(job)
        if info.state == "finished" or (photos is not None and info.done >= photos):
            break
        if info.state == "failed" and info.error:
            raise error_with(info.error.code, info.error.detail)
        if info.ended_at is not None:
            raise TokencxError(f"The job {info.id} ended as {info.state}; submit it again.")
        if info.error and info.error.detail != reason:
            log.warning("The job %s is waiting. %s", info.id, reason := info.error.detail)
        yield pause
    return info


def _pauses() -> Iterator[float]:
    pause = 0.02
    while True:
        yield pause
        pause = min(1.5 * pause, _LONGEST_PAUSE)


def _photo_result(line: bytes) -> PhotoResult:
    found = json.loads(line)
    if failure := found.get("error"):
        error = error_with(failure["code"], failure["detail"])
        return PhotoResult(found["index"], found["path"], None, error)
    return PhotoResult(found["index"], found["path"], Answer.model_validate(found), None)


def _upload_name(image: ImageInput, index: int) -> str:
    return printable(os.fspath(image)) if isinstance(image, str | os.PathLike) else str(index)


def _url(job: JobInfo | str) -> str:
    return f"/jobs/{quote(job if isinstance(job, str) else job.id, safe='')}"
