"""Answers a task with a method that gives a saliency and no concepts."""

import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from tokencx_core.methods import Method
from tokencx_core.tasks import Outcome, Task
from tokencx_worker.engine.maps import minmax
from tokencx_worker.engine.methods import attribute
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.explainer.outcomes import (
    ClassMaps,
    ImageMaps,
    chosen_classes,
    class_name,
    outcome_of,
    rival,
)
from tokencx_worker.explainer.pace import require_time
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.checks import finite


def attribute_task(
    model: LoadedModel, method: Method, task: Task, between_passes: Callable[[], None]
) -> Outcome:
    started = time.perf_counter()
    image = model.backbone.normalise(torch.tensor(task.pixels))
    probe = Probe(model.backbone, image, target=0, between_passes=between_passes)
    logits = (probe.logits_of([image]) if method.samples else probe.forward.logits)[0].cpu()
    if method.samples:
        passes = method.passes * (len(task.targets) or task.top_k)
        run_batch = partial(probe.logits_of, [image] * model.backbone.batch)
        require_time(task, method.name, passes, time.perf_counter() - started, run_batch)
    maps = []
    for target in chosen_classes(task, model.spec, finite(logits)):
        between_passes()
        other = rival(task, logits, target)
        aimed = probe.aimed_at(target if other is None else (target, other))
        saliency = finite(attribute(method.name, aimed, method.samples))
        maps.append(ClassMaps(target, _scaled(saliency).numpy()))
    warnings = (
        f"{task.method} finds no evidence for {class_name(model.spec, at)}, so its map is zero."
        for at, saliency, _ in maps
        if not saliency.any()
    )
    return outcome_of(task, model.spec, ImageMaps(logits, maps), warnings)


def _scaled(saliency: Tensor) -> Tensor:
    """Scale a map of any magnitude from 0 to 1, with evidence against the class at 0."""
    positive = saliency.relu()
    return minmax(positive.flatten() / (float(positive.max()) or 1)).view_as(saliency)
