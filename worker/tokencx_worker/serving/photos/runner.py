"""Runs many photos through the model, for a job's chunk and for a folder run alike."""

from collections.abc import Callable, Sequence
from functools import partial

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DownloadFailed, InvalidBank, NotReady, UnknownBank
from tokencx_core.preparing import task_maker
from tokencx_core.schemas.options import ModelOptions
from tokencx_core.selection import NO_BANK
from tokencx_core.tasks import Task
from tokencx_worker.explainer.batches import BatchExplainer, TaskResult

_NO_PHOTOS_FAULT = (NotReady, UnknownBank, InvalidBank, DownloadFailed)


class Withdrawn(Exception):
    """The results are no longer wanted."""


def run_task_maker(spec: ModelSpec, options: ModelOptions) -> partial[Task]:
    """A run's tasks have no deadline, and use no bank that became active after its start."""
    return partial(task_maker(spec, options), bank=options.bank or NO_BANK)


def photos_per_pass(explainer: BatchExplainer, task: Task) -> int:
    """Each further class costs nearly a pass of its own, so it takes a photo's place."""
    classes = len(task.targets) or task.top_k
    return 1 if task.runs_alone else max(explainer.models.get(task.model).batch // classes, 1)


def run_photos(
    explainer: BatchExplainer, tasks: Sequence[Task], is_wanted: Callable[[], bool]
) -> list[TaskResult]:
    """Return each task's outcome or its own error, in order.

    Single requests get the device between two passes. An error that is no photo's own is raised,
    and so is `Withdrawn` once `is_wanted` turns false.
    """
    at_once, device = photos_per_pass(explainer, tasks[0]), explainer.models.device_lock
    explainer = explainer.awaited_while(is_wanted)
    results: list[TaskResult] = []
    with device.for_job():
        for at in range(0, len(tasks), at_once):
            device.give_way()
            results += explainer.run(tasks[at : at + at_once])
            if not is_wanted():
                raise Withdrawn
            if error := next((r for r in results[at:] if isinstance(r, _NO_PHOTOS_FAULT)), None):
                raise error
    return results
