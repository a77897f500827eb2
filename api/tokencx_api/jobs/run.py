"""Works off one job of photos: a window of them in flight, their results saved in order."""

import asyncio
import logging
import time
from collections import deque
from functools import partial
from itertools import islice

import orjson

from tokencx_api.service import Service
from tokencx_core.errors import NotReady, TokencxError, WorkerDied
from tokencx_core.job_photos import photo_bytes
from tokencx_core.jobs import MAX_STARTS, Failure, Job, JobRecord
from tokencx_core.schemas import ExplainAnswer, ModelOptions
from tokencx_core.text import printable

log = logging.getLogger(__name__)

_SAVE_SECONDS = 0.25
Line = tuple[bytes, bool]  # and whether it is an error


class PhotoJob:
    """Its caller holds the job's lock."""

    def __init__(
        self, job: Job, record: JobRecord, service: Service, decoding: asyncio.Semaphore
    ) -> None:
        self._job = job
        self._record = record
        self._service = service
        self._decoding = decoding
        self._options = ModelOptions(**record.options, model=record.model, bank=record.bank)
        self._flying: deque[asyncio.Task[Line]] = deque()

    async def work(self, window: int, stopping: asyncio.Event) -> None:
        job, record = self._job, self._record
        paths = islice(enumerate(job.paths()), record.done, None)
        # After two deaths at one place, a photo may be the cause: go singly until past it.
        singly_until = record.done + window if record.starts >= 2 else 0
        lines = []
        if record.starts >= MAX_STARTS:
            error = WorkerDied("The server died each time that it took this photo.")
            lines.append(_error_line(*next(paths), error))
        record.state, record.starts, record.error = "running", record.starts + 1, None
        await self._save(lines)
        try:
            while record.done != record.total:
                if stopping.is_set():
                    return await asyncio.to_thread(job.hand_back)
                if job.is_cancelled():
                    return await asyncio.to_thread(job.end, "cancelled")
                lines, due = [], time.monotonic() + _SAVE_SECONDS
                is_singly = record.done < singly_until
                while (left := due - time.monotonic()) > 0 and not (is_singly and lines):
                    room = (1 if is_singly else window) - len(self._flying)
                    self._flying += (
                        asyncio.create_task(self._explain(*item)) for item in islice(paths, room)
                    )
                    if not self._flying:
                        break
                    await asyncio.wait([self._flying[0]], timeout=left)
                    while self._flying and self._flying[0].done():
                        lines.append(self._flying.popleft().result())
                if lines:
                    await self._save(lines)
                elif not self._flying:
                    raise TokencxError("The job's list of photos is damaged; submit it again.")
            await asyncio.to_thread(job.end, "finished")
        finally:
            for task in self._flying:
                task.cancel()
            await asyncio.gather(*self._flying, return_exceptions=True)

    async def _save(self, lines: list[Line]) -> None:
        if lines:
            self._record.starts = 1
        self._record.done += len(lines)
        self._record.failed += sum(is_error for _, is_error in lines)
        await asyncio.to_thread(self._job.save, self._record, [line for line, _ in lines])

    async def _explain(self, index: int, path: str) -> Line:
        try:
            while True:
                try:
                    answer = await self._answer(index, path)
                    break
                except NotReady:  # Redis or the workers are away, and may bring a new model back
                    await asyncio.sleep(1)
        except TokencxError as error:
            return _error_line(index, path, error)
        except Exception as error:
            log.exception("Photo %d failed.", index)
            cause = TokencxError(f"The server failed ({type(error).__name__}); see its log.")
            return _error_line(index, path, cause)
        head = orjson.dumps({"index": index, "path": printable(path)})
        return head[:-1] + b"," + answer.model_dump_json().encode()[1:], False

    async def _answer(self, index: int, path: str) -> ExplainAnswer:
        service = self._service
        read = partial(photo_bytes, self._job, self._record, index, path, service.settings)
        async with self._decoding:
            prepared = await service.prepare_bulk(read, self._options)
        return (await service.explain(prepared)).answer


def _error_line(index: int, path: str, error: TokencxError) -> Line:
    line = {"index": index, "path": printable(path), "error": Failure.of(error).model_dump()}
    return orjson.dumps(line), True
