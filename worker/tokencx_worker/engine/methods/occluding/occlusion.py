"""Occlusion (Zeiler and Fergus, arXiv 1311.2901)."""

from itertools import product
from math import ceil

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.versus import value_of
from tokencx_worker.engine.methods.probe import Probe


def occlusion(probe: Probe, samples: int) -> Tensor:
    """|the mean drop of the logit| over the zeroed windows that cover a pixel.

    About `samples` windows overlap by half: 784 on 224 pixels are 15 wide, at a stride of 8.
    """
    image = probe.image
    windows = list(product(*(_spans(size, round(samples**0.5)) for size in image.shape[1:])))

    def without(window: tuple[slice, ...]) -> Tensor:
        hidden = image.clone()
        hidden[:, *window] = 0
        return hidden

    drops = probe.logits_of([image]) - probe.logits_of(map(without, windows))
    total, count = torch.zeros_like(image[0]), torch.zeros_like(image[0])
    for window, drop in zip(windows, value_of(drops, probe.target), strict=True):
        total[window] += drop
        count[window] += 1
    return (total / count).abs()


def _spans(size: int, count: int) -> list[slice]:
    stride = ceil(size / count)
    width = min(2 * stride - 1, size)
    return [slice(start, start + width) for start in range(0, size - width + stride, stride)]
