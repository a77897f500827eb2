"""One chunk, from its lease to its stored results."""

import time
from collections.abc import Callable
from functools import partial

from tokencx_bank_store import BankStore
from tokencx_bank_store.job_inputs import first_replaced
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DownloadFailed, InvalidBank, NotReady, UnknownBank
from tokencx_core.jobs.chunks import Chunk, store
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.preparing import task_maker
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import NO_BANK
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer, TaskResult
from tokencx_worker.serving.photos.decoder import Decoder
from tokencx_worker.serving.photos.files import CannotFinish

_CHUNK_SECONDS = 0.25  # of the model's time: long beside a chunk's own cost, and short as a turn
_MOST_PHOTOS = 64  # in a chunk, unless one pass takes more
_NO_PHOTOS_FAULT = (NotReady, UnknownBank, InvalidBank, DownloadFailed)

# From a job's id to how many photos its chunks should have, and the model's seconds for them.
OnPace = Callable[[str, int, float], None]


class Withdrawn(Exception):
    """The chunk's job has ended, or this process is stopping."""


class ChunkExplainer:
    def __init__(self, settings: Settings, explainer: BatchExplainer, on_pace: OnPace) -> None:
        self._settings, self._explainer, self._on_pace = settings, explainer, on_pace
        self._store = BankStore(settings.home)

    def explain(
        self,
        job: Job,
        record: JobRecord,
        chunk: Chunk,
        decoder: Decoder,
        is_wanted: Callable[[], bool],
    ) -> None:
        """A `TokencxError` is a reason to wait. `is_wanted` is asked between passes."""
        spec = self._explainer.models.get(record.model).spec
        options = ModelOptions(**record.options, model=record.model, bank=record.bank)
        self._require_unchanged(record, spec)
        job.keep_reserve()
        if record.state != "running" and record.error is None:
            job.update(lambda now: {"state": "running"} if now.error is None else None)
        make_task = partial(task_maker(spec, options), bulk=True, bank=record.bank or NO_BANK)
        tasks = decoder.read(chunk, record, spec, make_task)
        results = self._results(job, tasks, is_wanted) if tasks else []
        if not tasks:
            self._on_pace(job.id, self._settings.job_window or _MOST_PHOTOS, 0)
        self._require_unchanged(record, spec)
        store(job, chunk, decoder.write(results), self._settings.max_result_bytes)

    def _results(
        self, job: Job, tasks: list[Task], is_wanted: Callable[[], bool]
    ) -> list[TaskResult]:
        models, first, results = self._explainer.models, tasks[0], []
        # Each further class is nearly a pass of its own.
        classes = len(first.targets) or first.top_k
        at_once = 1 if first.runs_alone else max(models.get(first.model).batch // classes, 1)
        explainer = self._explainer.awaited_while(is_wanted)
        with models.device_lock.for_job():
            started = time.perf_counter()
            for at in range(0, len(tasks), at_once):
                models.device_lock.give_way()
                results += explainer.run(tasks[at : at + at_once])
                if not is_wanted():
                    raise Withdrawn
                if error := next(
                    (r for r in results[at:] if isinstance(r, _NO_PHOTOS_FAULT)), None
                ):
                    raise error
            each = (time.perf_counter() - started) / len(tasks)
        passes = max(int(_CHUNK_SECONDS / each / at_once), 1)
        size = min(passes * at_once, self._settings.job_window or max(_MOST_PHOTOS, at_once))
        self._on_pace(job.id, size, size * each)
        return results

    def _require_unchanged(self, record: JobRecord, spec: ModelSpec) -> None:
        """Wait if the model or the bank is missing, and fail if it has been replaced."""
        if not first_replaced(self._store, record, spec):
            return
        if not (replaced := first_replaced(self._store, record)):
            raise NotReady(f"The model {spec.name} has changed since a worker started; restart it.")
        raise CannotFinish(
            f"The {replaced} was replaced while the job ran; submit it again. "
            "The results so far are all from before."
        )
