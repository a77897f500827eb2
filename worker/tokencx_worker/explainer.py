"""Turns a batch of tasks, for any models, banks and classes, into outcomes."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch

from tokencx_bank_store import Bank, BankStore
from tokencx_core.errors import DeadlinePassed, InvalidBank, InvalidOption, TokencxError
from tokencx_core.settings import Settings
from tokencx_core.tasks import BankRef, Concepts, Explained, Outcome, Task
from tokencx_worker.engine.evidence import most_likely
from tokencx_worker.engine.interventions import keep_and_drop
from tokencx_worker.engine.recipes import RECIPES
from tokencx_worker.engine.solvers.nnls import MAX_RANK
from tokencx_worker.served import ServedModel, ServedModels

log = logging.getLogger(__name__)

Result = Outcome | TokencxError
_PREDICTIONS = 5


class Explainer:
    def __init__(self, settings: Settings) -> None:
        self._store = BankStore(settings.home)
        self.models = ServedModels(settings, self._store)

    def run(self, tasks: Sequence[Task]) -> list[Result]:
        """One result for each task, in order. A task that fails, fails alone."""
        groups: dict[tuple[str, str | None, str, int], list[int]] = defaultdict(list)
        for index, task in enumerate(tasks):
            groups[task.model, task.bank, task.method, len(_targets(task))].append(index)
        results: dict[int, Result] = {}
        for group in groups.values():
            results |= {index: _late() for index in group if _is_late(tasks[index])}
            if due := [index for index in group if index not in results]:
                results |= zip(due, self._run_alike([tasks[index] for index in due]), strict=True)
        return [results[index] for index in range(len(tasks))]

    def _run_alike(self, tasks: list[Task]) -> list[Result]:
        try:
            if tasks[0].method != "token_cx":
                raise InvalidOption(f"There is no method {tasks[0].method!r}; see GET /methods.")
            model = self.models.get(tasks[0].model)
            bank = self._bank(model, tasks[0].bank)
            with self.models.device_lock:
                return _explain(model, bank, tasks)
        except TokencxError as error:
            return [error] * len(tasks)
        except Exception as error:
            if len(tasks) > 1:
                return [result for task in tasks for result in self._run_alike([task])]
            log.exception("An explanation failed.")
            return [TokencxError(f"The worker failed ({type(error).__name__}); see its log.")]

    def _bank(self, model: ServedModel, name: str | None) -> Bank | None:
        name = name or self._store.active(model.spec.name)
        if name is None:
            return None
        bank = self._store.open(model.spec, name)
        bank.check_weights(model.fingerprint)
        depth = model.engine.vit.depth
        if bank.recipe not in RECIPES:
            cause = f"uses the recipe {bank.recipe!r}, which this version of tokencx lacks"
        elif not 1 <= bank.block < depth:
            cause = f"reads block {bank.block}, and this model offers 1 to {depth - 1}"
        elif bank.rank > MAX_RANK:
            cause = f"has rank {bank.rank}, and the limit is {MAX_RANK}"
        else:
            return bank
        raise InvalidBank(f"The bank {name!r} {cause}; use another bank.")


def _explain(model: ServedModel, bank: Bank | None, tasks: list[Task]) -> list[Result]:
    started = time.perf_counter()
    found = model.engine.explain(
        torch.from_numpy(np.stack([task.pixels for task in tasks])),
        torch.tensor([_targets(task) for task in tasks]),
        bank,
        model.spec.block if bank is None else bank.block,
    )
    logits, probabilities = found.logits.numpy(), found.logits.softmax(dim=1)
    top = probabilities.topk(min(_PREDICTIONS, logits.shape[1]))
    scores, shares, heatmaps, saliency, variance = (
        part.unflatten(0, found.targets.shape).numpy() for part in found.maps
    )
    grid = model.engine.vit.grid
    reference = bank and BankRef(bank.name, bank.sha256, bank.rank, bank.block)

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
            concepts = _intervene(model, tasks[image], class_id, concepts)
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
            predictions=tuple(zip(classes, chances, strict=True)),
            explanations=items,
            warnings=_warnings(model, bank, items),
            compute_ms=compute_ms,
            batch_size=len(tasks),
        )
        for task, items, classes, chances in zip(
            tasks, explanations, top.indices.tolist(), top.values.tolist(), strict=True
        )
    ]


def _intervene(model: ServedModel, task: Task, class_id: int, concepts: Concepts) -> Concepts:
    pixels, heatmaps = torch.tensor(task.pixels), torch.from_numpy(concepts.heatmaps)
    keep, drop = keep_and_drop(model.engine.vit, pixels, heatmaps, class_id, model.engine.batch)
    return replace(concepts, keep=keep.numpy(), drop=drop.numpy())


def _warnings(model: ServedModel, bank: Bank | None, items: Sequence[Explained]) -> tuple[str, ...]:
    warnings = []
    for item in items:
        name = f"class {item.class_id} ({model.spec.classes[item.class_id].label})"
        if item.concepts.bank is None:
            owner = f"The bank {bank.name!r}" if bank else f"{model.spec.name} has no bank, so it"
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
