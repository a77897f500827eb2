"""Turns a batch of tasks, for any models, banks and classes, into outcomes."""

import copy
import logging
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tokencx_bank_store import Bank, BankStore
from tokencx_bank_store.saved import SavedConcepts
from tokencx_core.errors import DeadlinePassed, NotReady, TokencxError
from tokencx_core.methods import TOKEN_CX, Method, find_method
from tokencx_core.selection import NO_BANK
from tokencx_core.settings import Settings
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.explainer.attribution import attribute_task
from tokencx_worker.explainer.contributions import weigh
from tokencx_worker.explainer.label_free import explain_label_free
from tokencx_worker.explainer.outcomes import is_late
from tokencx_worker.explainer.outlines import add_outlines
from tokencx_worker.explainer.saved_concepts import map_saved_concepts
from tokencx_worker.explainer.token_cx import explain_token_cx
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.models.sam import Sam
from tokencx_worker.models.served import ServedModel, ServedModels

log = logging.getLogger(__name__)

TaskResult = Outcome | TokencxError


class BatchExplainer:
    def __init__(
        self,
        settings: Settings,
        is_awaited: Callable[[Task], bool] = lambda _: True,
        *,
        only: LoadedModel | None = None,
    ) -> None:
        """A slow method stops between two passes once its task is no longer awaited.

        A model given as `only` is ready at once, in place of those that the settings name.
        """
        self._is_awaited = is_awaited
        self._store = BankStore(settings.home)
        self._saved = SavedConcepts(settings.home)
        self.models = ServedModels(settings, self._store, only)
        self._sam = Sam(settings, self.models.device)
        self.last_progress = 0.0  # by `time.monotonic`: tells a slow method from a stuck one

    def awaited_while(self, condition: Callable[[], bool]) -> "BatchExplainer":
        """The same models, for tasks that came another way."""
        other = copy.copy(self)
        other._is_awaited = lambda _: condition()
        return other

    def run(self, tasks: Sequence[Task]) -> list[TaskResult]:
        """One result for each task, in order. A task that fails, fails alone."""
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
            task = tasks[0]
            method, model = find_method(task.method), self.models.get(task.model)
            method.check(
                model.spec,
                interventions=task.interventions,
                contributions=task.contributions,
                versus=task.versus is not None,
            )
            if task.digest not in (None, model.spec.digest):
                raise NotReady(f"The model {task.model} has changed; restart the workers.")
            bank = self._bank(model, task.bank) if method.name == TOKEN_CX else None
            with self.models.device_lock:
                started = time.perf_counter()
                outcomes = self._compute(model, method, bank, tasks)
                seconds = time.perf_counter() - started
                pairs = zip(tasks, outcomes, strict=True)
                return [self._finish(model, *pair, seconds, len(tasks)) for pair in pairs]
        except TokencxError as error:
            return [error] * len(tasks)
        except Exception as error:
            self.models.check_device()
            if len(tasks) > 1 and not self.models.lost:
                return [result for task in tasks for result in self._run_alike([task])]
            log.exception("An explanation failed.")
            if self.models.lost:
                return [NotReady(self.models.lost)] * len(tasks)
            return [TokencxError(f"The worker failed ({type(error).__name__}); see its log.")]

    def _compute(
        self, model: ServedModel, method: Method, bank: Bank | None, tasks: list[Task]
    ) -> list[Outcome]:
        if method.name != TOKEN_CX:
            return [attribute_task(model, method, tasks[0], partial(self._go_on, tasks[0]))]
        if bank is not None and bank.kind == "place":
            return explain_label_free(model, bank, tasks)
        return explain_token_cx(model, bank, tasks)

    def _finish(
        self, model: ServedModel, task: Task, outcome: Outcome, seconds: float, batch_size: int
    ) -> TaskResult:
        """Adds the concepts' weights, the outlines and the saved concepts, and their time."""
        started = time.perf_counter()
        try:
            if task.interventions or task.contributions:
                outcome = weigh(model, task, outcome, partial(self._go_on, task))
            self.models.device_lock.give_way()
            outcome = add_outlines(model, self._sam, task, outcome, partial(self._go_on, task))
            named = map_saved_concepts(model, self._saved, task) if task.concepts else ()
        except TokencxError as error:
            return error
        compute_ms = (seconds + time.perf_counter() - started) * 1e3
        return replace(outcome, named=named, compute_ms=compute_ms, batch_size=batch_size)

    def _go_on(self, task: Task) -> None:
        self.models.device_lock.give_way()
        self.last_progress = time.monotonic()
        if is_late(task):
            raise _late()
        if not self._is_awaited(task):
            raise NotReady("The request was withdrawn; send it again.")

    def _bank(self, model: ServedModel, name: str | None) -> Bank | None:
        if name == NO_BANK:
            return None
        name = name or self._store.active(model.spec.name)
        if name is None:
            return None
        bank = self._store.open(model.spec, name)
        model.check_bank(bank)
        return bank


def _late() -> DeadlinePassed:
    return DeadlinePassed(
        "The deadline passed before the explanation was done; ask for less, "
        "or raise TOKENCX_REQUEST_TIMEOUT."
    )
