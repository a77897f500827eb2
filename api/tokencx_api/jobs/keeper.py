"""The little that an API process does for stored jobs: it announces new ones, and expires old."""

import asyncio
import logging
from contextlib import suppress

from tokencx_api.service import Service
from tokencx_core.errors import TokencxError
from tokencx_core.jobs.store import Job, Jobs

log = logging.getLogger(__name__)

_EXPIRE_SECONDS = 60.0


class JobKeeper:
    def __init__(self, service: Service) -> None:
        self.jobs = Jobs(service.settings.home)
        self._service = service
        self._announcing: set[asyncio.Task[None]] = set()
        self._stopping = asyncio.Event()

    def announce(self, job: Job) -> None:
        async def offer() -> None:
            with suppress(TokencxError):  # the workers find it on the disk
                await self._service.queue.submit_job(job.id)

        self._announcing.add(task := asyncio.create_task(offer()))
        task.add_done_callback(self._announcing.discard)

    def stop(self) -> None:
        self._stopping.set()

    async def keep_expiring(self) -> None:
        retention = self._service.settings.job_retention
        while not self._stopping.is_set():
            try:
                await asyncio.to_thread(self.jobs.expire, retention)
            except Exception:
                log.exception("Removing old jobs failed.")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), min(_EXPIRE_SECONDS, retention))
        await asyncio.gather(*self._announcing, return_exceptions=True)
