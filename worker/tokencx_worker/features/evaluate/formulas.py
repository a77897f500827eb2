"""The scores' arithmetic. A map is [height, width] and an image [3, height, width]."""

from collections.abc import Iterator

import numpy as np
from torch import Tensor


def pointing(saliency: Tensor, inside: Tensor) -> float:
    """Return 1 if the map's highest pixel is inside the mask, and otherwise 0."""
    return float(inside.flatten()[saliency.argmax()])


def energy(saliency: Tensor, inside: Tensor) -> float:
    """Return the share of the map's absolute values that lies inside the mask."""
    sizes = saliency.double().abs()
    return float(sizes[inside].sum() / sizes.sum())


def tight_box(inside: Tensor) -> Tensor:
    def span(marked: Tensor) -> Tensor:
        return (marked.cumsum(0) > 0) & (marked.flip(0).cumsum(0).flip(0) > 0)

    return span(inside.any(dim=1)).outer(span(inside.any(dim=0)))


def top_pixels(saliency: Tensor, steps: int) -> Iterator[Tensor]:
    """Yield masks of the highest 1/steps, 2/steps, ... of the pixels, except the full mask."""
    places = saliency.flatten().argsort(descending=True, stable=True).argsort().view_as(saliency)
    for step in range(1, steps):
        yield places < round(step * saliency.numel() / steps)


def area(curve: list[float]) -> float:
    return float(np.trapezoid(curve, dx=1 / (len(curve) - 1)))


def without(image: Tensor, features: Tensor) -> Tensor:
    """Return the image with the values at these flat indices set to its minimum."""
    return image.flatten().index_fill(0, features.to(image.device), image.min()).view_as(image)
