"""Turns a batch of tasks, for any models, banks and classes, into outcomes."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch

from tokencx_bank_store import Bank, BankStore
from tokencx_bank_store.saved import SavedConcepts
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import DeadlinePassed, InvalidOption, NotReady, TokencxError
from tokencx_core.methods import TOKEN_CX, Method, find_method
from tokencx_core.settings import Settings
from tokencx_core.tasks import BankRef, Concepts, Explained, Outcome, Task
from tokencx_worker.engine.evidence import most_likely
from tokencx_worker.engine.interventions import keep_and_drop
from tokencx_worker.engine.plain import Engine
from tokencx_worker.explaining.attribution import attribute_task
from tokencx_worker.explaining.label_free import explain_label_free
from tokencx_worker.explaining.outcomes import top_predictions
from tokencx_worker.explaining.saved_concepts import map_named
from tokencx_worker.models.served import ServedModel, ServedModels, check_bank

log = logging.getLogger(__name__)

Result = Outcome | TokencxError


class Explainer:
    def __init__(self, settings: Settings) -> None:
        self._store = BankStore(settings.home)
        self._saved = SavedConcepts(settings.home)
        self.models = ServedModels(settings, self._store)
        self.last_progress = 0.0  # by `time.monotonic`: tells a slow method from a stuck one

    def run(self, tasks: Sequence[Task]) -> list[Result]:
        """One result for each task, in order. A task that fails, fails alone."""
        groups: dict[object, list[int]] = defaultdict(list)
        for index, task in enumerate(tasks):
            alike = task.model, task.digest, task.bank, len(_targets(task))
            groups[alike if task.method == TOKEN_CX else index].append(index)
        results: dict[int, Result] = {}
        for group in groups.values():
            results |= {index: _late() for index in group if _is_late(tasks[index])}
            if due := [index for index in group if index not in results]:
                results |= zip(due, self._run_alike([tasks[index] for index in due]), strict=True)
        return [results[index] for index in range(len(tasks))]

    def _run_alike(self, tasks: list[Task]) -> list[Result]:
        try:
            task = tasks[0]
            method, model = find_method(task.method), self.models.get(task.model)
            method.check(model.spec, interventions=task.interventions)
            if task.digest not in (None, model.spec.digest):
                raise NotReady(f"The model {task.model} has changed; restart the workers.")
            bank = self._bank(model, task.bank) if method.name == TOKEN_CX else None
            with self.models.device_lock:
                results = self._compute(model, method, bank, tasks)
                return [self._with_named(model, *pair) for pair in zip(tasks, results, strict=True)]
        except TokencxError as error:
            return [error] * len(tasks)
        except Exception as error:
            if len(tasks) > 1:
                return [result for task in tasks for result in self._run_alike([task])]
            log.exception("An explanation failed.")
            return [TokencxError(f"The worker failed ({type(error).__name__}); see its log.")]

    def _compute(
        self, model: ServedModel, method: Method, bank: Bank | None, tasks: list[Task]
    ) -> Sequence[Result]:
        if method.name != TOKEN_CX:
            return [attribute_task(model, method, tasks[0], partial(self._go_on, tasks[0]))]
        if bank is not None and bank.kind == "place":
            return explain_label_free(model, bank, tasks)
        if model.engine is None:
            name = model.spec.name
            raise InvalidOption(
                f"{name} has no head, so it needs a label-free bank: `tokencx banks build PHOTOS "
                f"--model {name} --name first --kind place --activate`. "
                "Or give it a head with `tokencx models probe`."
            )
        return _explain(model.spec, model.engine, bank, tasks)

    def _with_named(self, model: ServedModel, task: Task, result: Result) -> Result:
        if not task.concepts or isinstance(result, TokencxError):
            return result
        started = time.perf_counter()
        try:
            named = map_named(model, self._saved, task)
        except TokencxError as error:
            return error
        extra_ms = (time.perf_counter() - started) * 1e3
        return replace(result, named=named, compute_ms=result.compute_ms + extra_ms)

    def _go_on(self, task: Task) -> None:
        self.last_progress = time.monotonic()
        if _is_late(task):
            raise _late()

    def _bank(self, model: ServedModel, name: str | None) -> Bank | None:
        name = name or self._store.active(model.spec.name)
        if name is None:
            return None
        bank = self._store.open(model.spec, name)
        assert model.backbone.vit
        check_bank(bank, model.fingerprint, model.backbone.vit.depth)
        return bank


def _explain(spec: ModelSpec, engine: Engine, bank: Bank | None, tasks: list[Task]) -> list[Result]:
    started = time.perf_counter()
    found = engine.explain(
        torch.from_numpy(np.stack([task.pixels for task in tasks])),
        torch.tensor([_targets(task) for task in tasks]),
        bank,
        spec.block if bank is None else bank.block,
    )
    logits, probabilities = found.logits.numpy(), found.logits.softmax(dim=1)
    scores, shares, heatmaps, saliency, variance = (
        part.unflatten(0, found.targets.shape).numpy() for part in found.maps
    )
    grid = engine.vit.grid
    reference = BankRef(bank.name, bank.sha256, bank.rank, bank.block) if bank else None

    def explained(image: int, slot: int, class_id: int) -> Explained:
        at = image, slot
        concepts = Concepts(
            scores=scores[at],
            shares=shares[at],
            heatmaps=heatmaps[at].reshape(-1, *grid),
            explained_variance=float(variance[at]),
            bank=None if bank is None or bank.basis(class_id) is None else reference,
        )
        if tasks[image].interventions and not _is_late(tasks[image]):
            concepts = _intervene(engine, tasks[image], class_id, concepts)
        probability, logit = float(probabilities[image, class_id]), float(logits[image, class_id])
        return Explained(class_id, probability, logit, saliency[at].reshape(grid), concepts)

    if not (np.isfinite(logits).all() and np.isfinite(saliency).all()):
        raise FloatingPointError("The model gave a number that is not finite.")
    explanations = [
        tuple(explained(image, slot, class_id) for slot, class_id in enumerate(classes))
        for image, classes in enumerate(found.targets.tolist())
    ]
    compute_ms = (time.perf_counter() - started) * 1e3
    return [
        _late()
        if task.interventions and _is_late(task)
        else Outcome(
            predictions=top_predictions(chances),
            explanations=items,
            warnings=_warnings(spec, bank, items),
            compute_ms=compute_ms,
            batch_size=len(tasks),
        )
        for task, items, chances in zip(tasks, explanations, probabilities, strict=True)
    ]


def _intervene(engine: Engine, task: Task, class_id: int, concepts: Concepts) -> Concepts:
    pixels, heatmaps = torch.tensor(task.pixels), torch.from_numpy(concepts.heatmaps)
    keep, drop = keep_and_drop(engine.vit, pixels, heatmaps, class_id, engine.batch)
    return replace(concepts, keep=keep.numpy(), drop=drop.numpy())


def _warnings(spec: ModelSpec, bank: Bank | None, items: Sequence[Explained]) -> tuple[str, ...]:
    warnings = []
    for item in items:
        assert item.concepts
        name = f"class {item.class_id} ({spec.classes[item.class_id].label})"
        if item.concepts.bank is None:
            owner = f"The bank {bank.name!r}" if bank else f"{spec.name} has no bank, so it"
            warnings.append(
                f"{owner} has no basis for {name}. Its concepts were fitted to this image alone: "
                "they have no exemplars and do not compare across images. "
                "`tokencx banks build` makes a bank."
            )
        if not item.concepts.scores.any():
            warnings.append(f"The evidence for {name} is empty, so its maps are zero.")
    return tuple(warnings)


def _targets(task: Task) -> tuple[int, ...]:
    return task.targets or most_likely(task.top_k)


def _is_late(task: Task) -> bool:
    return task.deadline is not None and time.time() > task.deadline


def _late() -> DeadlinePassed:
    return DeadlinePassed(
        "The deadline passed before the explanation was done; ask for less, "
        "or raise TOKENCX_REQUEST_TIMEOUT."
    )
