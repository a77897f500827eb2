"""A tested concept as it is saved: weights that give any photo a score and a heatmap."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from tokencx_worker.features.concept_test.activations import LayerReadings
from tokencx_worker.features.concept_test.statistics.cavs import auc
from tokencx_worker.features.concept_test.statistics.study import Split, StudiedConcept

_SURE = 3.0  # the log-odds of the mean example; the mean random photo gets its negative


@dataclass(frozen=True)
class Detector:
    weights: dict[str, Tensor]
    bias: float
    auc: float  # of the score, on held-out photos

    @classmethod
    def of(cls, layers: Sequence[str], studied: StudiedConcept, random: Split) -> "Detector":
        """Weight each layer by how well it separates, as a diagonal discriminant does."""

        def along(photos: LayerReadings) -> Tensor:
            pairs = zip(photos.rows, studied.directions, strict=True)
            return torch.stack([rows @ direction for rows, direction in pairs], dim=1)

        examples, others = along(studied.examples.fitted), along(random.fitted)
        step, middle = examples.mean(0) - others.mean(0), (examples.mean(0) + others.mean(0)) / 2
        scales = step.relu() / (examples.var(0) + others.var(0)).clamp_min(1e-20)
        scales *= 2 * _SURE / (scales @ step).clamp_min(1e-20)
        held_out = (along(side.held_out) @ scales for side in (studied.examples, random))
        weights = zip(layers, scales, studied.directions, strict=True)
        return cls(
            {layer: scale * direction for layer, scale, direction in weights},
            -float(middle @ scales),
            float(auc(*held_out)),
        )


def heat_range(examples: Tensor, random: Tensor) -> tuple[float, float]:
    """Return the log-odds at which the heatmap starts and is full, from both sets' cell values.

    A mark fills few cells and a texture all, so the photos' means say little about a cell. The
    heatmap starts above nine in ten random cells, and is full at the examples' typical cell among
    those that random photos rarely reach.
    """
    low, rare = random.flatten().quantile(torch.tensor([0.9, 0.99])).tolist()
    typical = float(examples[examples > rare].median().nan_to_num(rare))
    return low, max(typical, 2 * rare - low)
