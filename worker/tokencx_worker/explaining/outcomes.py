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
from tokencx_core.schemas import PRESENT
from tokencx_core.tasks import BankRef, Concepts, Explained, Floats, Outcome, Task
from tokencx_worker.engine import heads
from tokencx_worker.engine.interventions import keep_and_drop
from tokencx_worker.engine.vit import SplitViT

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

    def value(values: Tensor | None, class_id: int) -> float | None:
        return None if values is None or (bank and bank.for_all) else float(values[class_id])

    return Outcome(
        predictions=tuple(zip(top.tolist(), scores[top].tolist(), strict=True)),
        explanations=tuple(
            Explained(at, value(probabilities, at), value(logits, at), saliency, concepts)
            for at, saliency, concepts in maps
        ),
        warnings=tuple(_warnings(task, spec, bank, maps)),
        compute_ms=0,
        batch_size=1,
    )


def with_concepts(
    task: Task, vit: SplitViT, batch: int, bank: Bank | None, class_id: int, maps: Sequence[Floats]
) -> ClassMaps:
    """From one row of the engine's `ConceptMaps`. It runs the task's interventions too."""
    scores, shares, heatmaps, saliency, variance = maps
    heatmaps, source = heatmaps.reshape(-1, *vit.grid), None
    if bank and bank.basis(class_id) is not None:
        source = BankRef(bank.name, bank.sha256, bank.rank, bank.block)
    keep = drop = None
    if task.interventions and not is_late(task) and not (bank and bank.for_all):
        pixels, masks = torch.tensor(task.pixels), torch.from_numpy(heatmaps)
        keep, drop = (part.numpy() for part in keep_and_drop(vit, pixels, masks, class_id, batch))
    concepts = Concepts(scores, shares, heatmaps, float(variance), source, keep, drop)
    return ClassMaps(class_id, saliency.reshape(vit.grid), concepts)


def chosen_classes(task: Task, spec: ModelSpec, logits: Tensor) -> list[int]:
    return list(task.targets or heads.ranked(logits, spec.activation, task.top_k).tolist())


def is_late(task: Task) -> bool:
    return task.deadline is not None and time.time() > task.deadline


def finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise FloatingPointError("The model gave a number that is not finite.")
    return values


def _warnings(
    task: Task, spec: ModelSpec, bank: Bank | None, maps: Sequence[ClassMaps]
) -> Iterator[str]:
    if bank and bank.for_all and (task.targets or task.top_k > 1 or task.interventions):
        yield (
            f"The bank {bank.name!r} is for all photos and explains no class, so the options "
            "'target', 'top_k' and 'interventions' have no effect."
        )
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
