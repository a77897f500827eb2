"""The queue inside one process: a thread that explains whatever is waiting, as one batch."""

import asyncio
import threading
from concurrent.futures import Future

from tokencx_core.errors import NotReady, QueueFull, TokencxError
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome, Task
from tokencx_worker.explainer import Explainer


class EmbeddedQueue:
    """A lone task starts at once. Those that arrive meanwhile form the next batch."""

    def __init__(self, settings: Settings) -> None:
        self._explainer = Explainer(settings)
        self._capacity = settings.max_queue
        self._waiting: dict[Future[Outcome], Task] = {}  # in the order of arrival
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
        await asyncio.to_thread(self._worker.join)

    async def models(self) -> list[ModelStatus]:
        return self._explainer.models.status()

    async def explain(self, task: Task) -> Outcome:
        future: Future[Outcome] = Future()
        with self._changed:
            if not self._open:
                raise NotReady("The worker is not running; try again shortly.")
            if len(self._waiting) >= self._capacity:
                raise QueueFull(f"{self._capacity} requests are waiting; try again shortly.")
            self._waiting[future] = task
            self._changed.notify()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._changed:
                self._waiting.pop(future, None)

    def _work(self) -> None:
        while self._wait_for_tasks():
            self._run_batch()

    def _wait_for_tasks(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._open)
            return self._open or bool(self._waiting)

    def _run_batch(self) -> None:
        with self._changed:
            first = list(self._waiting)[: self._explainer.models.batch]
            taken = {future: self._waiting.pop(future) for future in first}
        batch = {f: task for f, task in taken.items() if f.set_running_or_notify_cancel()}
        for future, result in zip(batch, self._explainer.run(list(batch.values())), strict=True):
            if isinstance(result, TokencxError):
                future.set_exception(result)
            else:
                future.set_result(result)
