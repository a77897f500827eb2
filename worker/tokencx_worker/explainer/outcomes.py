"""The one way from a photo's logits and maps to its `Outcome`, warnings included.

A model with no head has empty logits.
"""

import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_bank_store import Bank
from tokencx_core.catalog import ModelSpec
from tokencx_core.schemas.options import PRESENT
from tokencx_core.tasks import BankRef, ClassScore, Concepts, Explained, Floats, Outcome, Task
from tokencx_worker.engine.concepts.versus import NO_CLASS, RUNNER_UP, rivals
from tokencx_worker.engine.networks import heads

PREDICTIONS = 5


class ClassMaps(NamedTuple):
    class_id: int
    saliency: Floats  # [rows, columns]
    concepts: Concepts | None = None


def outcome_of(
    task: Task, spec: ModelSpec, bank: Bank | None, logits: Tensor, maps: Sequence[ClassMaps]
) -> Outcome:
    """Its time and batch size are left to `BatchExplainer`."""
    scores = heads.scores(logits, spec.activation)
    probabilities = None if spec.activation == "regression" else scores
    count = len(scores) if probabilities is None else int((scores > PRESENT).sum())
    top = heads.ranked(logits, spec.activation, max(count, PREDICTIONS))

    def score(at: int) -> ClassScore:
        return ClassScore(
            at, None if probabilities is None else float(scores[at]), float(logits[at])
        )

    def explained(class_id: int, saliency: Floats, concepts: Concepts | None) -> Explained:
        for_all = bank is not None and bank.for_all
        if for_all and not task.contributions:
            return Explained(class_id, None, None, saliency, concepts)
        at = chosen_classes(task, spec, logits)[0] if for_all else class_id
        own, other = score(at), rival(task, logits, at)
        versus = None if other is None else score(other)
        if for_all:
            return Explained(class_id, None, None, saliency, concepts, versus, own)
        return Explained(class_id, own.probability, own.logit, saliency, concepts, versus)

    explanations = tuple(explained(*each) for each in maps)
    return Outcome(
        predictions=tuple(zip(top.tolist(), scores[top].tolist(), strict=True)),
        explanations=explanations,
        warnings=(*_unheeded(task, spec, bank, explanations), *_warnings(task, spec, bank, maps)),
        compute_ms=0,
        batch_size=1,
    )


def with_concepts(
    grid: tuple[int, int], bank: Bank | None, class_id: int, maps: Sequence[Floats]
) -> ClassMaps:
    """From one row of the engine's `ConceptMaps`."""
    scores, shares, heatmaps, saliency, variance = maps
    heatmaps, source = heatmaps.reshape(-1, *grid), None
    if bank and bank.basis(class_id) is not None:
        source = BankRef(bank.name, bank.sha256, bank.rank, bank.block)
    concepts = Concepts(scores, shares, heatmaps, float(variance), source)
    return ClassMaps(class_id, saliency.reshape(grid), concepts)


def chosen_classes(task: Task, spec: ModelSpec, logits: Tensor) -> list[int]:
    return list(task.targets or heads.ranked(logits, spec.activation, task.top_k).tolist())


def versus_of(tasks: Sequence[Task]) -> Tensor:
    """As the engine takes it."""
    asked = (NO_CLASS if task.versus is None else task.versus for task in tasks)
    return torch.tensor([at if isinstance(at, int) else RUNNER_UP for at in asked])


def rival(task: Task, logits: Tensor, class_id: int) -> int | None:
    """The class that this one is compared with."""
    if task.versus is None:
        return None
    return int(rivals(logits[None], torch.tensor([[class_id]]), versus_of([task])))


def is_late(task: Task) -> bool:
    return task.deadline is not None and time.time() > task.deadline


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError("The model gave a number that is not finite.")
    return values


def _unheeded(
    task: Task, spec: ModelSpec, bank: Bank | None, explanations: Sequence[Explained]
) -> Iterator[str]:
    """Options that could not do what they ask for."""
    if bank and bank.for_all:
        idle = {
            "target": len(task.targets) > task.contributions,
            "top_k": task.top_k > 1,
            "interventions": task.interventions,
            "versus": task.versus is not None and not task.contributions,
        }
        if names := ", ".join(repr(name) for name, is_idle in idle.items() if is_idle):
            only = " Its contributions are for one class alone." * task.contributions
            yield (
                f"The bank {bank.name!r} is for all photos and explains no class, so these "
                f"options have no effect on its maps: {names}.{only}"
            )
    elif bank and bank.kind == "place" and task.versus is not None:
        yield f"The maps of the bank {bank.name!r} use no logit, so 'versus' does not change them."
    for found in explanations:
        if found.versus and isinstance(task.versus, int) and found.versus.class_id != task.versus:
            own, other = (spec.classes[at].label for at in (task.versus, found.versus.class_id))
            yield f"'versus' names {own}, the class that is explained, so {other} stands in."


def _warnings(
    task: Task, spec: ModelSpec, bank: Bank | None, maps: Sequence[ClassMaps]
) -> Iterator[str]:
    for class_id, saliency, concepts in maps:
        name = f"class {class_id} ({spec.classes[class_id].label})"
        if concepts is None:
            if not saliency.any():
                yield f"{task.method} finds no evidence for {name}, so its map is zero."
        elif bank and bank.kind == "place":
            if concepts.bank is None:
                yield (
                    f"The bank {bank.name!r} has no basis for {name}. Its concepts were fitted to "
                    "this image alone: they are not tied to the class, have no exemplars and do "
                    "not compare across images. `tokencx banks build --kind place --scope all` "
                    "makes a bank for all photos."
                )
        else:
            if concepts.bank is None:
                owner = f"The bank {bank.name!r}" if bank else f"{spec.name} has no bank, so it"
                yield (
                    f"{owner} has no basis for {name}. Its concepts were fitted to this image "
                    "alone: they have no exemplars and do not compare across images. "
                    "`tokencx banks build` makes a bank."
                )
            if not concepts.scores.any():
                yield f"The evidence for {name} is empty, so its maps are zero."
