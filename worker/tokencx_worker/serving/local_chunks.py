"""The queue of chunks in `tokencx serve`. A job's record counts that process's deaths."""

import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

from tokencx_core.errors import TokencxError
from tokencx_core.jobs.chunks import Chunk, ChunkDied
from tokencx_core.jobs.store import Jobs
from tokencx_core.settings import Settings

_SUSPECTS = 128  # photos that run singly after a death, since any of them may have been in hand


class LocalChunks:
    """A `ChunkQueue`. It leaves a job alone while another server beats the job's heartbeat."""

    def __init__(self, settings: Settings) -> None:
        self._jobs, self._lease = Jobs(settings.home), settings.worker_lease
        self._waiting: list[Chunk] = []
        self._held: list[Chunk] = []
        self._own: dict[str, bool] = {}  # by job: whether its record counts this start
        self._changing = threading.RLock()

    def known(self, model: str) -> list[Chunk]:
        with self._changing:
            return [chunk for chunk in (*self._waiting, *self._held) if chunk.model == model]

    def add(self, chunk: Chunk) -> None:
        with self._changing:
            alike = (each for each in self.known(chunk.model) if each.job == chunk.job)
            if any(each.start < chunk.stop and chunk.start < each.stop for each in alike):
                return
            job, deaths = self._jobs.get(chunk.job), 0
            if job.id not in self._own:
                if job.heartbeat.age() < self._lease:
                    return
                job.heartbeat.beat()
                deaths, self._own[job.id] = job.read().starts, False
            if deaths:
                first, rest = chunk.split(1)
                self._waiting.append(replace(first, deaths=deaths))
                if not rest:
                    return
                suspects, rest = rest.split(_SUSPECTS)
                self._waiting.append(replace(suspects, deaths=1))
                self._waiting += [rest] if rest else []
            else:
                self._waiting.append(chunk)

    def run_next(
        self, models: Sequence[str], sizes: Mapping[str, int], work: Callable[[Chunk], None]
    ) -> bool:
        if not (chunk := self._take(models, sizes)):
            return False
        retries = []
        try:
            work(chunk)
        except ChunkDied:
            retries = [replace(chunk, deaths=chunk.deaths + 1)]
        finally:
            with self._changing:
                self._held.remove(chunk)
                self._waiting[:0] = retries
        return True

    def renew(self) -> None:
        for id in list(self._own):
            job = self._jobs.get(id)
            with suppress(TokencxError):
                if job.read().ended_at is None:
                    job.heartbeat.beat()
                    continue
            with self._changing:
                if all(chunk.job != id for chunk in (*self._waiting, *self._held)):
                    del self._own[id]

    def withdraw(self, job: str, model: str) -> None:
        with self._changing:
            self._waiting = [chunk for chunk in self._waiting if chunk.job != job]

    def close(self) -> None:
        for job in map(self._jobs.get, self._own):
            with suppress(TokencxError):
                job.hand_back()
            job.heartbeat.clear()

    def _take(self, models: Sequence[str], sizes: Mapping[str, int]) -> Chunk | None:
        with self._changing:
            for chunk in self._waiting:
                if chunk.model in models and (size := sizes.get(chunk.job, 1)):
                    self._count_start(chunk.job)
                    front, rest = chunk.split(1 if chunk.deaths else size)
                    self._waiting.remove(chunk)
                    self._waiting += [rest] if rest else []
                    self._held.append(front)
                    return front
        return None

    def _count_start(self, id: str) -> None:
        if not self._own.get(id, True):
            self._own[id] = True
            with suppress(TokencxError):
                self._jobs.get(id).update(lambda record: {"starts": record.starts + 1})
