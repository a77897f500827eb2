"""What every kind of outcome reads from one photo's logits, which are empty without a head."""

from torch import Tensor

from tokencx_core.tasks import Task

PREDICTIONS = 5


def top_predictions(probabilities: Tensor) -> tuple[tuple[int, float], ...]:
    top = probabilities.topk(min(PREDICTIONS, len(probabilities)))
    return tuple(zip(top.indices.tolist(), top.values.tolist(), strict=True))


def chosen_classes(task: Task, logits: Tensor) -> list[int]:
    return list(task.targets or logits.topk(min(task.top_k, len(logits))).indices.tolist())
