"""The scores' arithmetic. A map is [height, width] and an image [3, height, width]."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def pointing(saliency: Tensor, inside: Tensor) -> float:
    """1 if the highest pixel is inside."""
    return float(inside.flatten()[saliency.argmax()])


def energy(saliency: Tensor, inside: Tensor) -> float:
    """The share of |map| that is inside."""
    sizes = saliency.double().abs()
    return float(sizes[inside].sum() / sizes.sum())


def tight_box(inside: Tensor) -> Tensor:
    def span(marked: Tensor) -> Tensor:
        return (marked.cumsum(0) > 0) & (marked.flip(0).cumsum(0).flip(0) > 0)

    return span(inside.any(dim=1)).outer(span(inside.any(dim=0)))


def gini(saliency: Tensor) -> float:
    sizes = np.sort(saliency.double().abs().flatten().numpy())
    count = len(sizes)
    return float((2 * np.arange(1, count + 1) - count - 1) @ sizes / (count * sizes.sum()))


def top_pixels(saliency: Tensor, steps: int) -> Iterator[Tensor]:
    """Masks of the highest 1/steps, 2/steps, ... of the pixels, short of all of them."""
    places = saliency.flatten().argsort(descending=True, stable=True).argsort().view_as(saliency)
    for step in range(1, steps):
        yield places < round(step * saliency.numel() / steps)


def area(curve: list[float]) -> float:
    return float(np.trapezoid(curve, dx=1 / (len(curve) - 1)))


def without(image: Tensor, features: Tensor) -> Tensor:
    """The image with the values at these flat places set to its minimum."""
    return image.flatten().index_fill(0, features.to(image.device), image.min()).view_as(image)


def pearson(first: ArrayLike, second: ArrayLike) -> float:
    """NaN if either is constant."""
    pair = np.array([first, second], np.float64)
    return float(np.asarray(np.corrcoef(pair))[0, 1]) if np.ptp(pair, axis=1).all() else np.nan


def spearman(first: ArrayLike, second: ArrayLike) -> float:
    return pearson(_ranks(first), _ranks(second))


def _ranks(values: ArrayLike) -> NDArray[np.float64]:
    """Equal values share the mean of their ranks."""
    _, group, counts = np.unique(np.ravel(values), return_inverse=True, return_counts=True)
    ranks: NDArray[np.float64] = (counts.cumsum() - (counts - 1) / 2)[group]
    return ranks
