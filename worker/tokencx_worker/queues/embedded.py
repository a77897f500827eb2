"""The queue inside one process: a thread that explains whatever is waiting, as one batch."""

import asyncio
import threading
from concurrent.futures import Future
from itertools import takewhile

from tokencx_core.errors import NotReady, QueueFull, TokencxError
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome, Task
from tokencx_worker.explaining.batches import BatchExplainer
from tokencx_worker.jobs.process import JobProcess


class EmbeddedQueue:
    """A lone task starts at once. Those that arrive meanwhile form the next batch.

    The photos of jobs are taken only when no single request waits.
    """

    def __init__(self, settings: Settings) -> None:
        self._explainer = BatchExplainer(settings, self._is_awaited)
        self._capacity = settings.max_queue
        self._single: dict[Future[Outcome], Task] = {}  # in the order of arrival
        self._bulk: dict[Future[Outcome], Task] = {}
        self._awaited: dict[Future[Outcome], Task] = {}  # waiting, or in hand
        self._jobs = JobProcess(settings)
        self._changed = threading.Condition()
        self._open = False
        self._worker = threading.Thread(target=self._work, name="tokencx-worker", daemon=True)

    async def start(self) -> None:
        self._open = True
        self._worker.start()
        load = self._explainer.models.load
        threading.Thread(target=load, name="tokencx-loader", daemon=True).start()

    async def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()
        await asyncio.to_thread(self._jobs.stop)
        await asyncio.to_thread(self._worker.join)

    async def models(self) -> list[ModelStatus]:
        return self._explainer.models.status()

    async def explain(self, task: Task) -> Outcome:
        future: Future[Outcome] = Future()
        lane = self._bulk if task.bulk else self._single
        with self._changed:
            if not self._open:
                raise NotReady("The worker is not running; try again shortly.")
            if not task.bulk and len(lane) >= self._capacity:
                raise QueueFull(f"{self._capacity} requests are waiting; try again shortly.")
            lane[future] = self._awaited[future] = task
            self._changed.notify()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._changed:
                lane.pop(future, None)
                del self._awaited[future]

    async def waiting(self) -> dict[str, int]:
        return {"single": len(self._single), "bulk": len(self._bulk)}

    async def offer_build(self, job_id: str) -> None:
        await asyncio.to_thread(self._jobs.offer, job_id)

    def _is_awaited(self, task: Task) -> bool:
        with self._changed:
            return any(task is awaited for awaited in self._awaited.values())

    def _work(self) -> None:
        while self._wait_for_tasks():
            self._run_batch()

    def _wait_for_tasks(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._single or self._bulk or not self._open)
            return self._open or bool(self._single or self._bulk)

    def _run_batch(self) -> None:
        with self._changed:
            lane = self._single or self._bulk
            first = list(lane)[: self._explainer.models.batch]
            first = list(takewhile(lambda f: not lane[f].runs_alone, first)) or first[:1]
            taken = {future: lane.pop(future) for future in first}
        batch = {f: task for f, task in taken.items() if f.set_running_or_notify_cancel()}
        for future, result in zip(batch, self._explainer.run(list(batch.values())), strict=True):
            if isinstance(result, TokencxError):
                future.set_exception(result)
            else:
                future.set_result(result)
