"""Scaling, enlarging and comparing maps."""

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

EPSILON = 1e-8


def minmax(values: Tensor) -> Tensor:
    """Scale the last axis to [0, 1]. A flat map becomes zero."""
    low, high = values.aminmax(dim=-1, keepdim=True)
    return (values - low) / (high - low + EPSILON)


def upsample(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """[n, rows, columns] -> [n, height, width], bilinearly."""
    pixels: Tensor = interpolate(maps[:, None], size, mode="bilinear", align_corners=False)
    return pixels[:, 0]


def resized(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """As `upsample`, but it may shrink too, and then every cell counts."""
    if size[0] >= maps.shape[1] and size[1] >= maps.shape[2]:
        return upsample(maps, size)
    pixels: Tensor = interpolate(maps[None], size, mode="bilinear", antialias=True)
    return pixels[0]


def blur(rows: Tensor, grid: tuple[int, int], neighbour: float) -> Tensor:
    """[n, patches, channels], with each patch's neighbours on the grid added at this weight."""
    cells: Tensor = rows.unflatten(1, grid)
    for axis, length in enumerate(grid, 1):
        mixed = cells.clone()
        for start in (0, 1):
            beside = cells.narrow(axis, 1 - start, length - 1)
            mixed.narrow(axis, start, length - 1).add_(beside, alpha=neighbour)
        cells = mixed
    return cells.flatten(1, 2)


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's, along the last axis. Two flat maps count as alike."""
    first, second = (x - x.mean(dim=-1, keepdim=True) for x in (first, second))
    both_flat = ~(first.any(dim=-1) | second.any(dim=-1))
    return cosine_similarity(first, second, dim=-1) + both_flat


def patch_weights(tokens: Tensor, gradient: Tensor) -> Tensor:
    """Grad-CAM: two of [images, patches, channels] -> [images, patches]."""
    channel_weights = gradient.mean(dim=1, keepdim=True, dtype=torch.float32)
    return minmax((channel_weights @ tokens.mT)[:, 0].relu())
