"""Turns a photo's logits and maps into its `Outcome`, for every method."""

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import EVERY_CLASS
from tokencx_core.schemas.options import PRESENT
from tokencx_core.tasks import ClassScore, Concepts, Explained, Floats, Outcome, Task
from tokencx_worker.engine.concepts.versus import NO_CLASS, RUNNER_UP, rivals
from tokencx_worker.engine.networks import heads

PREDICTIONS = 5


class ClassMaps(NamedTuple):
    class_id: int
    saliency: Floats  # [rows, columns]
    concepts: Concepts | None = None


class ImageMaps(NamedTuple):
    logits: Tensor  # [classes]; empty for a model with no head
    classes: list[ClassMaps]


def outcome_of(task: Task, spec: ModelSpec, found: ImageMaps, warnings: Iterable[str]) -> Outcome:
    """Return the outcome, without its time and batch size, which the caller fills in."""
    logits, maps = found
    scores = heads.scores(logits, spec.activation)
    probabilities = None if spec.activation == "regression" else scores
    count = len(scores) if probabilities is None else int((scores > PRESENT).sum())
    top = heads.ranked(logits, spec.activation, max(count, PREDICTIONS))

    def score(at: int) -> ClassScore:
        return ClassScore(
            at, None if probabilities is None else float(scores[at]), float(logits[at])
        )

    def explained(class_id: int, saliency: Floats, concepts: Concepts | None) -> Explained:
        for_all = class_id == EVERY_CLASS.class_id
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
        warnings=(*_versus_warnings(task, spec, explanations), *warnings),
        compute_ms=0,
        batch_size=1,
    )


def class_name(spec: ModelSpec, class_id: int) -> str:
    """Return a class as warnings name it."""
    return f"class {class_id} ({spec.classes[class_id].label})"


def chosen_classes(task: Task, spec: ModelSpec, logits: Tensor) -> list[int]:
    return list(task.targets or heads.ranked(logits, spec.activation, task.top_k).tolist())


def versus_of(tasks: Sequence[Task]) -> Tensor:
    """Return the tasks' `versus` in the form that the engine takes."""
    asked = (NO_CLASS if task.versus is None else task.versus for task in tasks)
    return torch.tensor([at if isinstance(at, int) else RUNNER_UP for at in asked])


def rival(task: Task, logits: Tensor, class_id: int) -> int | None:
    """Return the class that `class_id` is compared with, if the task asks for one."""
    if task.versus is None:
        return None
    return int(rivals(logits[None], torch.tensor([[class_id]]), versus_of([task])))


def _versus_warnings(
    task: Task, spec: ModelSpec, explanations: Sequence[Explained]
) -> Iterator[str]:
    for found in explanations:
        if found.versus and isinstance(task.versus, int) and found.versus.class_id != task.versus:
            own, other = (spec.classes[at].label for at in (task.versus, found.versus.class_id))
            yield f"'versus' names {own}, the class that is explained, so {other} stands in."
