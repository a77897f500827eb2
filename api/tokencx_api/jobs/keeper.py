"""Enqueues new jobs, withdraws cancelled ones, and deletes expired ones."""

import asyncio
import logging
import time
from contextlib import suppress

from tokencx_api.service import Service
from tokencx_core.errors import TokencxError
from tokencx_core.jobs.store import Job, Jobs
from tokencx_core.writes import expire_files

log = logging.getLogger(__name__)

_EXPIRE_SECONDS, _SWEEP_SECONDS = 60.0, 3600.0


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

        self._service.metrics.predictions.follow(job)
        self._announcing.add(task := asyncio.create_task(offer()))
        task.add_done_callback(self._announcing.discard)

    async def withdraw(self, job: Job, model: str) -> None:
        with suppress(TokencxError):  # the workers pass over a job that has ended
            await self._service.queue.withdraw_job(job.id, model)

    def stop(self) -> None:
        self._stopping.set()

    async def keep_expiring(self) -> None:
        """Delete old jobs, and what commands left in the home's cache, until `stop`."""
        retention, next_sweep = self._service.settings.job_retention, 0.0
        cache = self._service.settings.home / "cache"
        while not self._stopping.is_set():
            try:
                await asyncio.to_thread(self.jobs.expire, retention)
                if time.monotonic() >= next_sweep:  # the cache may hold very many files
                    next_sweep = time.monotonic() + min(_SWEEP_SECONDS, retention)
                    await asyncio.to_thread(expire_files, cache, retention)
            except Exception:
                log.exception("Removing old jobs failed.")
            with suppress(TimeoutError):
                await asyncio.wait_for(self._stopping.wait(), min(_EXPIRE_SECONDS, retention))
        await asyncio.gather(*self._announcing, return_exceptions=True)
