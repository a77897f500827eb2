"""The queue inside one process: a thread that explains whatever is waiting, as one batch."""

import asyncio
import logging
import threading
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import islice, takewhile

from tokencx_core.errors import NotReady, QueueFull, TokencxError
from tokencx_core.jobs.chunks import offer
from tokencx_core.jobs.store import Jobs
from tokencx_core.settings import Settings
from tokencx_core.tasks import ModelStatus, Outcome, Task
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.serving.jobs.process import due_tasks, run_in_child
from tokencx_worker.serving.local_chunks import LocalChunks
from tokencx_worker.serving.photos.worker import ChunkWorker

log = logging.getLogger(__name__)


class EmbeddedQueue:
    """A lone task starts at once. Those that arrive meanwhile form the next batch.

    With `takes_jobs` it also works off the home's jobs, whenever no task waits, and serves
    the models that are added to the home.
    """

    def __init__(self, settings: Settings, *, takes_jobs: bool = True) -> None:
        self._explainer = BatchExplainer(
            settings, self._is_awaited, serve_quick_tasks=partial(self._run_batch, quick_only=True)
        )
        self._capacity = settings.max_queue
        self._waiting: dict[Future[Outcome], Task] = {}  # in the order of arrival
        self._awaited: dict[Future[Outcome], Task] = {}  # waiting, or in hand
        self._settings, self._jobs = settings, Jobs(settings.home)
        self._chunks = LocalChunks(settings)
        self._chunk_worker = ChunkWorker(settings, self._explainer, self._chunks)
        self._offered, self._closing = threading.Event(), threading.Event()
        self._job_keeper = threading.Thread(target=self._keep_jobs, daemon=True)
        self._takes_jobs = takes_jobs
        self._changed = threading.Condition()
        self._open = False
        self._worker = threading.Thread(target=self._work, name="tokencx-worker", daemon=True)

    @property
    def explainer(self) -> BatchExplainer:
        """The loaded models, for a folder run in this process."""
        return self._explainer

    async def start(self) -> None:
        self._open = True
        self._worker.start()
        if self._takes_jobs:
            self._job_keeper.start()
        models = self._explainer.models
        load = partial(models.load, warm=False)  # a folder run's first photo warms the model up
        if self._takes_jobs:
            load = partial(models.load_and_follow, self._closing)
        threading.Thread(target=load, name="tokencx-loader", daemon=True).start()

    async def close(self) -> None:
        with self._changed:
            self._open = False
            self._changed.notify()
        self._closing.set()
        self._offered.set()
        if self._takes_jobs:
            await asyncio.to_thread(self._job_keeper.join)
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
            self._waiting[future] = self._awaited[future] = task
            self._changed.notify()
        try:
            return await asyncio.wrap_future(future)
        finally:
            with self._changed:
                self._waiting.pop(future, None)
                del self._awaited[future]

    async def waiting(self) -> int:
        return len(self._waiting)

    async def has_build_worker(self) -> bool:
        return self._takes_jobs

    async def submit_job(self, job_id: str) -> None:
        def queue_chunks() -> None:
            with suppress(TokencxError):
                job = self._jobs.get(job_id)
                if (record := job.read()).kind == "explain":
                    offer(self._chunks, job, record.model, self._chunks.known(record.model))
                    self._chunk_worker.wake()

        self._offered.set()
        await asyncio.to_thread(queue_chunks)

    async def withdraw_job(self, job_id: str, model: str) -> None:
        await asyncio.to_thread(self._chunks.withdraw, job_id, model)

    def _keep_jobs(self) -> None:
        with self._chunk_worker.running(eager=False):
            while self._open:
                self._offered.clear()
                try:
                    if job := next(due_tasks(self._jobs), None):
                        run_in_child(self._settings, job, self._closing)
                except OSError as error:
                    log.warning("Cannot look for jobs: %s", error)
                self._offered.wait(0.5)

    def _is_awaited(self, task: Task) -> bool:
        with self._changed:
            return any(task is awaited for awaited in self._awaited.values())

    def _work(self) -> None:
        while self._wait_for_tasks():
            with self._explainer.models.device_lock:  # requests gather during a job's pass
                self._run_batch()

    def _wait_for_tasks(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._waiting or not self._open)
            return self._open or bool(self._waiting)

    def _run_batch(self, *, quick_only: bool = False) -> None:
        with self._changed:
            waiting = self._waiting
            due = (f for f, task in waiting.items() if not (quick_only and task.is_slow))
            first = list(islice(due, self._explainer.models.batch))
            first = list(takewhile(lambda f: not waiting[f].runs_alone, first)) or first[:1]
            taken = {future: waiting.pop(future) for future in first}
        batch = {f: task for f, task in taken.items() if f.set_running_or_notify_cancel()}
        if not batch:
            return
        for future, result in zip(batch, self._explainer.run(list(batch.values())), strict=True):
            if isinstance(result, TokencxError):
                future.set_exception(result)
            else:
                future.set_result(result)
