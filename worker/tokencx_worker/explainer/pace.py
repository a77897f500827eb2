"""Refuses a slow task at once if this worker cannot finish it before its deadline."""

import time
from collections.abc import Callable

from torch import Tensor

from tokencx_core.errors import TooSlow
from tokencx_core.tasks import Task


def require_time(
    task: Task, work: str, passes: float, last_pass: float, run_batch: Callable[[], Tensor]
) -> None:
    """Raise `TooSlow` unless the task has time for `passes` more forward passes.

    Args:
        task: The task, which may have no deadline.
        work: What takes the time, as the subject of the error's sentence.
        passes: The cost of that work in forward passes.
        last_pass: The seconds that the task's latest pass took.
        run_batch: Returns the logits of one full batch. The latest pass may have been cold, or
            alone in its batch, so this is timed before a task is refused.
    """
    if task.deadline is None or time.time() + passes * last_pass < task.deadline:
        return
    started = time.perf_counter()
    images = len(run_batch().cpu())
    needed = passes * min(last_pass, (time.perf_counter() - started) / images)
    if needed > (left := task.deadline - time.time()):
        raise TooSlow(
            f"{work} would take about {needed:.0f} s on this worker, and the request has "
            f"{max(left, 0):.0f} s left; send the photo to POST /jobs, or raise "
            "TOKENCX_REQUEST_TIMEOUT."
        )
