"""RISE (Petsiuk, Das and Saenko, arXiv 1806.07421)."""

from collections.abc import Iterator
from math import ceil

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.versus import value_of
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks.heads import scores

_CELLS = 8
_KEPT = 0.5


def rise(probe: Probe, samples: int) -> Tensor:
    """The mean of random masks, each weighted by the class's probability under it."""
    logits = probe.logits_of(probe.image * mask for mask in masks(probe, samples))
    total = torch.zeros_like(probe.image[0])
    weights = value_of(scores(logits, probe.backbone.activation), probe.target)
    # The offset of a value, or of a difference, would only add the masks' noise.
    if probe.backbone.activation == "regression" or isinstance(probe.target, tuple):
        weights = weights - weights.mean()
    for mask, weight in zip(masks(probe, samples), weights, strict=True):
        total += weight * mask
    return total / (samples * _KEPT)


def masks(probe: Probe, count: int) -> Iterator[Tensor]:
    """Smooth, shifted grids of [height, width]. Drawing them twice is cheaper than keeping them."""
    draws, (height, width) = probe.generator(), probe.image.shape[1:]
    cell = ceil(max(height, width) / _CELLS)
    side = cell * (_CELLS + 1)
    for _ in range(count):
        grid = (torch.rand(1, _CELLS, _CELLS, generator=draws) < _KEPT).to(probe.image)
        top, left = torch.randint(cell, (2,), generator=draws).tolist()
        yield upsample(grid, (side, side))[0, top : top + height, left : left + width]
