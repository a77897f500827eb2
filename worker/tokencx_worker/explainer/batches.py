"""The server's shell around `ModelExplainer`: models and banks by name, deadlines, the device."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from tokencx_bank_store import BankStore
from tokencx_bank_store.saved import SavedConcepts
from tokencx_core.errors import DeadlinePassed, NotReady, TokencxError
from tokencx_core.methods import TOKEN_CX, find_method
from tokencx_core.selection import NO_BANK
from tokencx_core.settings import Settings
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.explainer.model_explainer import ModelExplainer
from tokencx_worker.models.sam import Sam
from tokencx_worker.models.served import ServedModels

log = logging.getLogger(__name__)

TaskResult = Outcome | TokencxError


class BatchExplainer:
    def __init__(
        self,
        settings: Settings,
        is_awaited: Callable[[Task], bool] = lambda _: True,
        *,
        serve_quick_tasks: Callable[[], None] = lambda: None,
    ) -> None:
        """A slow method stops between two passes once its task is no longer awaited.

        Between those passes it calls `serve_quick_tasks`, which may `run` tasks that are not slow.
        """
        self._is_awaited = is_awaited
        self._serve_quick_tasks = serve_quick_tasks
        self._store = BankStore(settings.home)
        self._saved = SavedConcepts(settings.home)
        self.models = ServedModels(settings, self._store)
        self._sam = Sam(settings, self.models.device)
        self.last_progress = 0.0  # by `time.monotonic`: tells a slow method from a stuck one

    def awaited_while(self, condition: Callable[[], bool]) -> "BatchExplainer":
        """Return a copy whose slow tasks stop once `condition` turns false."""
        other = copy.copy(self)
        other._is_awaited = lambda _: condition()
        other._serve_quick_tasks = lambda: None  # a job gives way through the device's lock
        return other

    def run(self, tasks: Sequence[Task]) -> list[TaskResult]:
        """Return one result for each task, in order. A task's error does not affect the others."""
        groups: dict[object, list[int]] = defaultdict(list)
        for index, task in enumerate(tasks):
            alike = task.model, task.digest, task.bank, len(task.targets) or task.top_k
            groups[index if task.runs_alone else alike].append(index)
        results: dict[int, TaskResult] = {}
        for group in groups.values():
            results |= {index: _late() for index in group if is_late(tasks[index])}
            if due := [index for index in group if index not in results]:
                results |= zip(due, self._run_alike([tasks[index] for index in due]), strict=True)
        return [results[index] for index in range(len(tasks))]

    def _run_alike(self, tasks: list[Task]) -> list[TaskResult]:
        try:
            explainer = self._explainer_for(tasks[0])
            with self.models.device_lock:
                outcomes = explainer.start(tasks, partial(self._go_on, tasks[0]))
                return [
                    self._finish(explainer, *pair) for pair in zip(tasks, outcomes, strict=True)
                ]
        except Exception as error:
            if not isinstance(error, TokencxError):
                self.models.check_device()
            if len(tasks) > 1 and not self.models.lost:
                return [result for task in tasks for result in self._run_alike([task])]
            if isinstance(error, TokencxError):
                return [error] * len(tasks)
            log.exception("An explanation failed.")
            if self.models.lost:
                return [NotReady(self.models.lost)] * len(tasks)
            return [TokencxError(f"The worker failed ({type(error).__name__}); see its log.")]

    def _explainer_for(self, task: Task) -> ModelExplainer:
        model, bank = self.models.get(task.model), None
        if task.digest not in (None, model.spec.digest):
            raise NotReady(f"The model {task.model} has changed; restart the workers.")
        uses_bank = find_method(task.method).name == TOKEN_CX and task.bank != NO_BANK
        if uses_bank and (name := task.bank or self._store.active(model.spec.name)):
            bank = self._store.open(model.spec, name)
        home = self._store.home
        return ModelExplainer(model, bank, sam=self._sam, saved=self._saved, suggestions=home)

    def _finish(self, explainer: ModelExplainer, task: Task, outcome: Outcome) -> TaskResult:
        self.models.device_lock.give_way()
        try:
            return explainer.finish(task, outcome, partial(self._go_on, task))
        except TokencxError as error:
            return error

    def _go_on(self, task: Task) -> None:
        self.models.device_lock.give_way()
        if task.is_slow:
            self._serve_quick_tasks()
        self.last_progress = time.monotonic()
        if is_late(task):
            raise _late()
        if not self._is_awaited(task):
            raise NotReady("The request was withdrawn; send it again.")


def is_late(task: Task) -> bool:
    """Return whether the task's deadline has passed."""
    return task.deadline is not None and time.time() > task.deadline


def _late() -> DeadlinePassed:
    return DeadlinePassed(
        "The deadline passed before the explanation was done; ask for less, "
        "or raise TOKENCX_REQUEST_TIMEOUT."
    )
