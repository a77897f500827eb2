"""A saved concept's heatmap and score in any photo."""

from collections.abc import Mapping

import torch
from torch import Tensor

from tokencx_bank_store.saved import SavedConcepts
from tokencx_core.tasks import Named, Task
from tokencx_worker.concept_tests.layers import Layers
from tokencx_worker.engine.maps import upsample
from tokencx_worker.served import ServedModel


def map_named(model: ServedModel, saved: SavedConcepts, task: Task) -> tuple[Named, ...]:
    """One forward pass, up to the last layer that a concept reads. Hold the device's lock."""
    concepts = [saved.get(model.spec.name, name) for name in task.concepts]
    for concept in concepts:
        concept.check_weights(model.spec, model.fingerprint)
    names = [layer for concept in concepts for layer in concept.info.layers]
    maps = Layers(model.backbone, model.spec).maps(torch.tensor(task.pixels)[None], names)
    named = []
    for concept in concepts:
        weights = {layer: torch.from_numpy(row) for layer, row in concept.weights.items()}
        scores, heatmaps = locate(maps, weights, concept.info.bias)
        named.append(Named(concept.info.name, float(scores[0]), heatmaps[0].numpy()))
    return tuple(named)


def locate(
    maps: Mapping[str, Tensor], weights: Mapping[str, Tensor], bias: float
) -> tuple[Tensor, Tensor]:
    """Layers' maps -> scores [images] and heatmaps [images, rows, columns], on the finest grid."""
    parts = [(maps[layer] @ row.to(maps[layer].device)).cpu() for layer, row in weights.items()]
    _, rows, columns = max(part.shape for part in parts)
    whole = torch.stack([part.mean(dim=(1, 2)) for part in parts]).sum(dim=0) + bias
    cells = torch.stack([upsample(part, (rows, columns)) for part in parts]).sum(dim=0) + bias
    return whole.sigmoid(), cells.sigmoid()
