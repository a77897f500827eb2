"""One chunk, from its lease to its stored results."""

import time
from collections.abc import Callable

from tokencx_bank_store import BankStore
from tokencx_bank_store.job_inputs import first_replaced
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import NotReady
from tokencx_core.jobs.chunks import Chunk, store
from tokencx_core.jobs.store import Job, JobRecord
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.settings import Settings
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer, TaskResult
from tokencx_worker.serving.photos.decoder import Decoder
from tokencx_worker.serving.photos.files import CannotFinish
from tokencx_worker.serving.photos.runner import photos_per_pass, run_photos, run_task_maker

_CHUNK_SECONDS = 0.25  # of the model's time: long beside a chunk's own cost, and short as a turn
_MOST_PHOTOS = 64  # in a chunk, unless one pass takes more

# From a job's id to how many photos its chunks should have, and the model's seconds for them.
OnPace = Callable[[str, int, float], None]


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
        tasks = decoder.read(chunk, record, spec, run_task_maker(spec, options))
        results = self._results(job, tasks, is_wanted) if tasks else []
        if not tasks:
            self._on_pace(job.id, self._settings.job_window or _MOST_PHOTOS, 0)
        self._require_unchanged(record, spec)
        store(job, chunk, decoder.write(results), self._settings.max_result_bytes)

    def _results(
        self, job: Job, tasks: list[Task], is_wanted: Callable[[], bool]
    ) -> list[TaskResult]:
        at_once = photos_per_pass(self._explainer, tasks[0])
        with self._explainer.models.device_lock.for_job():  # a wait for the device is not timed
            started = time.perf_counter()
            results = run_photos(self._explainer, tasks, is_wanted)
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
