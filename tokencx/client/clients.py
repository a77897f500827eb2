"""`Client`, and its twin for asyncio."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self, TypeVar, Unpack, cast
from urllib.parse import quote

import httpx
import numpy as np

from tokencx.client import jobs
from tokencx.client.answers import Answer
from tokencx.client.calls import Call, ExplainArguments, ExportArguments, Retries, connection
from tokencx.client.inputs import ImageInput, file_bytes
from tokencx.client.jobs import PhotoResult, Procedure, ServedAudit
from tokencx.signatures import documented_like, taking
from tokencx_core.schemas.audit import AuditOptions
from tokencx_core.schemas.compare import CompareOptions, Comparison
from tokencx_core.schemas.jobs import JobInfo
from tokencx_core.schemas.listings import (
    BankInfo,
    BankList,
    ClassDetail,
    ConceptList,
    ExemplarInfo,
    ExemplarList,
    ExemplarSource,
    ListedConcept,
    ModelDetail,
    ModelInfo,
    ModelList,
)
from tokencx_core.schemas.options import ExplainOptions, ModelOptions
from tokencx_core.storage.buckets import as_path

T = TypeVar("T")

TIMEOUT, RETRY_FOR = 130.0, 120.0  # seconds; a server gives a request 120 by default


class Client:
    """A connection to a tokencx server. Threads may share it.

    Args:
        url: The server's address. The default is `TOKENCX_URL`, or else http://127.0.0.1:8000.
        api_key: The key to send. The default is `TOKENCX_API_KEY`.
        timeout: How many seconds to wait for one response.
        retry_for: For how many seconds to keep retrying while the server is busy or loading.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = TIMEOUT,
        retry_for: float = RETRY_FOR,
    ) -> None:
        self._http = httpx.Client(**connection(url, api_key, timeout))
        self._retry_for = retry_for

    @taking(ModelOptions)
    def explain(self, image: ImageInput, **options: Unpack[ExplainArguments]) -> Answer:
        """Explain one photo, and return the concepts that the model saw and where it saw them.

        Args:
            image: A path, a file's bytes, a binary file, a PIL image, or an array of height, width
                and RGB channels.
        """
        answer = self._send(_explain(image, options))
        photo, versus = answer._photo, options.get("versus")
        used = next((found.bank.name for found in answer.explanations if found.bank), None)
        same = {"model": answer.model, "bank": used, "method": answer.method, "versus": versus}

        def explain_again(class_ids: list[int]) -> Answer | None:
            if self._http.is_closed or photo is None:
                return None
            return self._send(_explain(photo, {**same, "target": class_ids, "refine": "edges"}))

        answer._explain_again = explain_again
        return answer

    @taking(ExplainOptions)
    def export(self, image: ImageInput, format: str, **options: Unpack[ExportArguments]) -> bytes:
        """Explain one photo, and return the answer as the content of a file.

        Args:
            image: A path, a file's bytes, a binary file, a PIL image, or an array of height, width
                and RGB channels.
            format: One of "png", "label_studio", "coco", "labelme", "cvat" and "json".
        """
        return self._send(_export(image, format, options))

    def models(self) -> list[ModelInfo]:
        """Return the server's models, each with its state."""
        return self._send(_MODELS).models

    def model(self, name: str) -> ModelDetail:
        """Return one model, with its labels.

        Args:
            name: The model's name.
        """
        return self._send(_model(name))

    def saved_concepts(self, model: str) -> list[ListedConcept]:
        """Return a model's saved concepts, which the option `concepts` of `explain` may name.

        Args:
            model: The model's name.
        """
        return self._send(_saved_concepts(model)).concepts

    def banks(self) -> list[BankInfo]:
        """Return the banks of all models."""
        return self._send(_BANKS).banks

    def class_detail(self, model: str, target: str | int, bank: str | None = None) -> ClassDetail:
        """Return a class's concepts and their names.

        Args:
            model: The model's name.
            target: The class, by label, synset or index.
            bank: The bank's name. The default is the model's active bank.
        """
        return self._send(_class_detail(model, target, bank))

    def exemplars(
        self,
        model: str,
        target: str | int,
        concept: int | None = None,
        bank: str | None = None,
        source: ExemplarSource | None = None,
    ) -> list[ExemplarInfo]:
        """Return the image regions that show a class's concepts best.

        Args:
            model: The model's name.
            target: The class, by label, synset or index.
            concept: One concept's `id`. The default is all of the class's concepts.
            bank: The bank's name. The default is the model's active bank.
            source: "bank" for the bank's own photos, or "index" for those that were indexed later.
        """
        return self._send(_exemplars(model, target, concept, bank, source)).exemplars

    def crop(
        self, model: str, target: str | int, exemplar: ExemplarInfo, bank: str | None = None
    ) -> bytes:
        """Return the picture of an exemplar as a JPEG.

        Args:
            model: The model's name.
            target: The class, by label, synset or index.
            exemplar: A result of `exemplars` that has a `crop_url`.
            bank: The bank's name. The default is the model's active bank.
        """
        return self._send(_crop(model, target, exemplar, bank))

    @taking(ModelOptions)
    def submit_photos(
        self,
        images: Iterable[ImageInput] | None = None,
        *,
        folder: str | None = None,
        **options: Unpack[ExplainArguments],
    ) -> JobInfo:
        """Start a job that explains many photos. `results` then gives their answers.

        Args:
            images: The photos to upload. They are held in memory until the server has them.
            folder: In their place, a folder or a list on the server, under its image roots.
        """
        return self._send(jobs.submit_photos(images, folder, _query(ModelOptions, options)))

    def submit(
        self, task: str, folder: str | None = None, *, model: str, **options: Any
    ) -> JobInfo:
        """Start a long task as a job. `wait` and `report` then give its outcome.

        Args:
            task: One of "audit", "compare", "repair", "build", "concept_test" and "naming".
            folder: The task's photos on the server, under its image roots.
            model: The model's name.
            options: The fields of the task's route, which `/docs` on the server lists.
        """
        return self._send(jobs.submit_task(task, model, folder, options))

    def job(self, job: JobInfo | str) -> JobInfo:
        """Return a job's current state and progress.

        Args:
            job: The job, or its id.
        """
        return self._send(jobs.status(job))

    def wait(self, job: JobInfo | str) -> JobInfo:
        """Wait until a job has finished. If it fails or is cancelled, raise the cause.

        Args:
            job: The job, or its id.
        """
        return self._follow(jobs.wait(job))

    def results(self, job: JobInfo | str) -> Iterator[PhotoResult]:
        """Yield the result of each photo of a job, in order, and wait for those still to come.

        Args:
            job: The job, or its id.
        """
        offset = 0
        while found := self._follow(jobs.next_results(job, offset)):
            yield from found
            offset += len(found)

    def report(self, job: JobInfo | str, format: Literal["html", "json"] = "html") -> bytes:
        """Return the report of a finished task, such as an audit.

        Args:
            job: The job, or its id.
            format: "html" for the page, or "json" for its data.
        """
        return self._send(jobs.report(job, format))

    def cancel(self, job: JobInfo | str, *, purge: bool = False) -> JobInfo:
        """Stop a job.

        Args:
            job: The job, or its id.
            purge: Also delete its results and uploads from the server.
        """
        return self._send(jobs.cancel(job, purge))

    @taking(AuditOptions, *AuditOptions.local_fields())
    def audit(self, folder: str, model: str, **options: Any) -> ServedAudit:
        """Audit a folder on the server, and wait for the findings.

        Args:
            folder: The labelled photos, under the server's image roots.
            model: The model's name.
        """
        return self._follow(jobs.audit(folder, model, options))

    def audit_file(self, audit: ServedAudit, name: str) -> bytes:
        """Return one of an audit's files.

        Args:
            audit: A result of `audit`.
            name: "report.html", "predictions.csv", or a picture that the audit names.
        """
        return self._send(jobs.audit_file(audit.job, name))

    @taking(CompareOptions, *CompareOptions.local_fields())
    def compare(self, folder: str, baseline: str, candidate: str, **options: Any) -> Comparison:
        """Compare two models on a folder on the server, and wait for the result.

        Args:
            folder: Labelled held-out photos, under the server's image roots.
            baseline: The name of the model to compare with.
            candidate: The name of the new model.
        """
        return self._follow(jobs.compare(folder, baseline, candidate, options))

    def close(self) -> None:
        """Close the connection. A `with` block does this at its end."""
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _follow(self, procedure: Procedure[T]) -> T:
        result = None
        while True:
            try:
                step = procedure.send(result)
            except StopIteration as end:
                return cast(T, end.value)
            if isinstance(step, Call):
                result = self._send(step)
            else:
                time.sleep(step)

    def _send(self, call: Call[T]) -> T:
        request, retries = call.request(self._http), Retries(self._retry_for)
        while True:
            try:
                response = self._http.send(request)
            except httpx.HTTPError as error:
                time.sleep(retries.after_error(error, request))
                continue
            if (pause := retries.after_response(response)) is None:
                return call.result(response)
            time.sleep(pause)


@documented_like(Client)
class AsyncClient:
    """A `Client` for asyncio, with the same arguments, whose methods are awaited.

    It reads and encodes files outside the event loop. `aclose` takes the place of `close`.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        api_key: str | None = None,
        timeout: float = TIMEOUT,
        retry_for: float = RETRY_FOR,
    ) -> None:
        self._http = httpx.AsyncClient(**connection(url, api_key, timeout))
        self._retry_for = retry_for

    async def explain(self, image: ImageInput, **options: Unpack[ExplainArguments]) -> Answer:
        return await self._send(await asyncio.to_thread(_explain, image, options))

    async def export(
        self, image: ImageInput, format: str, **options: Unpack[ExportArguments]
    ) -> bytes:
        return await self._send(await asyncio.to_thread(_export, image, format, options))

    async def models(self) -> list[ModelInfo]:
        return (await self._send(_MODELS)).models

    async def model(self, name: str) -> ModelDetail:
        return await self._send(_model(name))

    async def saved_concepts(self, model: str) -> list[ListedConcept]:
        return (await self._send(_saved_concepts(model))).concepts

    async def banks(self) -> list[BankInfo]:
        return (await self._send(_BANKS)).banks

    async def class_detail(
        self, model: str, target: str | int, bank: str | None = None
    ) -> ClassDetail:
        return await self._send(_class_detail(model, target, bank))

    async def exemplars(
        self,
        model: str,
        target: str | int,
        concept: int | None = None,
        bank: str | None = None,
        source: ExemplarSource | None = None,
    ) -> list[ExemplarInfo]:
        return (await self._send(_exemplars(model, target, concept, bank, source))).exemplars

    async def crop(
        self, model: str, target: str | int, exemplar: ExemplarInfo, bank: str | None = None
    ) -> bytes:
        return await self._send(_crop(model, target, exemplar, bank))

    async def submit_photos(
        self,
        images: Iterable[ImageInput] | None = None,
        *,
        folder: str | None = None,
        **options: Unpack[ExplainArguments],
    ) -> JobInfo:
        query = _query(ModelOptions, options)
        return await self._send(await asyncio.to_thread(jobs.submit_photos, images, folder, query))

    async def submit(
        self, task: str, folder: str | None = None, *, model: str, **options: Any
    ) -> JobInfo:
        return await self._send(jobs.submit_task(task, model, folder, options))

    async def job(self, job: JobInfo | str) -> JobInfo:
        return await self._send(jobs.status(job))

    async def wait(self, job: JobInfo | str) -> JobInfo:
        return await self._follow(jobs.wait(job))

    async def results(self, job: JobInfo | str) -> AsyncIterator[PhotoResult]:
        offset = 0
        while found := await self._follow(jobs.next_results(job, offset)):
            for result in found:
                yield result
            offset += len(found)

    async def report(self, job: JobInfo | str, format: Literal["html", "json"] = "html") -> bytes:
        return await self._send(jobs.report(job, format))

    async def cancel(self, job: JobInfo | str, *, purge: bool = False) -> JobInfo:
        return await self._send(jobs.cancel(job, purge))

    async def audit(self, folder: str, model: str, **options: Any) -> ServedAudit:
        return await self._follow(jobs.audit(folder, model, options))

    async def audit_file(self, audit: ServedAudit, name: str) -> bytes:
        return await self._send(jobs.audit_file(audit.job, name))

    async def compare(
        self, folder: str, baseline: str, candidate: str, **options: Any
    ) -> Comparison:
        return await self._follow(jobs.compare(folder, baseline, candidate, options))

    async def aclose(self) -> None:
        """Close the connection. An `async with` block does this at its end."""
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def _follow(self, procedure: Procedure[T]) -> T:
        result = None
        while True:
            try:
                step = procedure.send(result)
            except StopIteration as end:
                return cast(T, end.value)
            if isinstance(step, Call):
                result = await self._send(step)
            else:
                await asyncio.sleep(step)

    async def _send(self, call: Call[T]) -> T:
        request, retries = call.request(self._http), Retries(self._retry_for)
        while True:
            try:
                response = await self._http.send(request)
            except httpx.HTTPError as error:
                await asyncio.sleep(retries.after_error(error, request))
                continue
            if (pause := retries.after_response(response)) is None:
                return call.result(response)
            await asyncio.sleep(pause)


_MODELS = Call("/models", ModelList.model_validate_json)
_BANKS = Call("/banks", BankList.model_validate_json)


def _explain(image: ImageInput, options: Mapping[str, Any]) -> Call[Answer]:
    query, data = _query(ModelOptions, options), file_bytes(image)
    photo = _path(image) or data  # many answers should not hold as many files in memory

    def read(content: bytes) -> Answer:
        answer = Answer.model_validate_json(content)
        answer._photo, answer._refine = photo, query.get("refine")
        return answer

    return Call("/explain", read, query, data)


def _export(image: ImageInput, format: str, options: Mapping[str, Any]) -> Call[bytes]:
    path = _path(image)
    given = {"file_name": path and path.name, **options, "format": format}
    return Call("/explain", bytes, _query(ExplainOptions, given), file_bytes(image))


def _model(name: str) -> Call[ModelDetail]:
    return Call(f"/models/{quote(name, safe='')}", ModelDetail.model_validate_json)


def _saved_concepts(model: str) -> Call[ConceptList]:
    return Call(f"/concepts/{quote(model, safe='')}", ConceptList.model_validate_json)


def _class_detail(model: str, target: str | int, bank: str | None) -> Call[ClassDetail]:
    return Call(_class_path(model, target), ClassDetail.model_validate_json, {"bank": bank})


def _exemplars(
    model: str, target: str | int, concept: int | None, bank: str | None, source: str | None
) -> Call[ExemplarList]:
    path = f"{_class_path(model, target)}/exemplars"
    query = {"concept": concept, "bank": bank, "source": source}
    return Call(path, ExemplarList.model_validate_json, query)


def _crop(model: str, target: str | int, exemplar: ExemplarInfo, bank: str | None) -> Call[bytes]:
    path = f"{_class_path(model, target)}/exemplars/{exemplar.concept}/{exemplar.rank}/crop"
    return Call(path, bytes, {"bank": bank, "source": exemplar.source})


def _class_path(model: str, target: str | int) -> str:
    return f"/banks/{quote(model, safe='')}/classes/{quote(str(target), safe='')}"


def _path(image: ImageInput) -> Path | None:
    return as_path(image).expanduser().absolute() if isinstance(image, str | os.PathLike) else None


def _query(kind: type[ModelOptions], options: Mapping[str, Any]) -> dict[str, Any]:
    """Checked here, so that a mistyped option costs no upload. Classes may be numpy's numbers."""
    for name in ("target", "versus", "classes"):
        if options.get(name) is not None:
            options = {**options, name: np.asarray(options[name]).tolist()}
    return kind.parse(options).model_dump(exclude_defaults=True)
