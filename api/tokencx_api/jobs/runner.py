"""Every API process looks for jobs that nobody holds: new ones, and those of a process that died.

It runs jobs of photos itself, since decoding is the API's work, and offers the rest to the queue.
"""

import asyncio
import logging
import os
import time
from contextlib import suppress

from tokencx_api.jobs.run import PhotoJob
from tokencx_api.service import Service
from tokencx_core.errors import NotReady, TokencxError
from tokencx_core.jobs import PROGRAMS, Job, Jobs
from tokencx_core.logs import request_id

log = logging.getLogger(__name__)

_AT_ONCE = 4
_LOOK_SECONDS = 1.0
_EXPIRE_SECONDS = 60.0


class JobRunner:
    def __init__(self, service: Service) -> None:
        self.jobs = Jobs(service.settings.home)
        self._service = service
        self._running: dict[str, asyncio.Task[None]] = {}
        # Bounds the files in memory, and leaves threads for single requests.
        self._decoding = asyncio.Semaphore(min(os.cpu_count() or 1, 8))
        self._stopping = asyncio.Event()
        self._woken = asyncio.Event()

    def wake(self) -> None:
        self._woken.set()

    def stop(self) -> None:
        """Have `keep_looking` hand back its jobs and return."""
        self._stopping.set()
        self._woken.set()

    async def keep_looking(self) -> None:
        retention, expired_at = self._service.settings.job_retention, float("-inf")
        while not self._stopping.is_set():
            self._woken.clear()
            try:
                if time.monotonic() - expired_at > min(_EXPIRE_SECONDS, retention):
                    expired_at = time.monotonic()
                    await asyncio.to_thread(self.jobs.expire, retention)
                await self._look()
            except NotReady:
                pass
            except Exception:
                log.exception("Looking for jobs failed.")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._woken.wait(), _LOOK_SECONDS)
        await asyncio.gather(*self._running.values())

    async def _look(self) -> None:
        queue = self._service.queue
        for job, record in await asyncio.to_thread(self.jobs.unfinished):
            if job.id in self._running or record.not_before > time.time():
                continue
            if not await asyncio.to_thread(_is_free, job):
                continue
            if record.kind in PROGRAMS:
                await queue.offer_build(job.id)
            elif len(self._running) < _AT_ONCE:
                for status in await queue.models():
                    if (status.name, status.state) == (record.model, "ready"):
                        self._running[job.id] = asyncio.create_task(self._run(job, status.device))

    async def _run(self, job: Job, device: str | None) -> None:
        request_id.set(job.id)
        # Two or more batches, so that the next is ready when one is done.
        window = self._service.settings.job_window or (512 if "cuda" in (device or "") else 32)
        try:
            with job.held(wait=0) as record:
                if record is None:
                    return
                try:
                    await PhotoJob(job, record, self._service, self._decoding).work(
                        window, self._stopping
                    )
                except TokencxError as error:
                    log.error("%s", error.detail)
                    await asyncio.to_thread(job.stop_for, error)
                except Exception as error:
                    log.exception("The job failed.")
                    cause = TokencxError(f"The job failed ({type(error).__name__}); see the log.")
                    await asyncio.to_thread(job.stop_for, cause)
            self.wake()
        except (TokencxError, OSError) as error:
            log.error("The job's state cannot be saved: %s", error)
        finally:
            del self._running[job.id]


def _is_free(job: Job) -> bool:
    with suppress(TokencxError), job.held() as record:
        return record is not None
    return False
