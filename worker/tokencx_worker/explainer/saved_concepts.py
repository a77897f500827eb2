"""A saved concept's heatmap and score in any photo."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tokencx_bank_store.saved import SavedConcept
from tokencx_core.tasks import SavedConceptMap
from tokencx_worker.engine.maps import EPSILON, upsample
from tokencx_worker.explainer.layers import Layers
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.reading import Input


def map_saved_concepts(
    model: LoadedModel, concepts: Sequence[SavedConcept], image: Input
) -> tuple[SavedConceptMap, ...]:
    """Map the concepts in one forward pass, which ends at the last layer that they read."""
    for concept in concepts:
        concept.check_weights(model.spec, model.fingerprint)
    names = [layer for concept in concepts for layer in concept.info.layers]
    maps = Layers(model.backbone, model.spec).maps(torch.tensor(image)[None], names)
    named = []
    for concept in concepts:
        weights = {layer: torch.from_numpy(row) for layer, row in concept.weights.items()}
        (cells,) = cell_values(maps, weights, concept.info.bias)
        heatmap = heat(cells, concept.info.heat_range).numpy()
        named.append(SavedConceptMap(concept.info.name, float(cells.mean().sigmoid()), heatmap))
    return tuple(named)


def cell_values(maps: Mapping[str, Tensor], weights: Mapping[str, Tensor], bias: float) -> Tensor:
    """Return a concept's log-odds, [images, rows, columns], on the finest of its layers' grids."""
    parts = [(maps[layer] @ row.to(maps[layer].device)).cpu() for layer, row in weights.items()]
    _, rows, columns = max(part.shape for part in parts)
    return torch.stack([upsample(part, (rows, columns)) for part in parts]).sum(dim=0) + bias


def heat(cells: Tensor, heat_range: tuple[float, float]) -> Tensor:
    low, high = heat_range
    return ((cells - low) / max(high - low, EPSILON)).clamp(0, 1)
