"""SmoothGrad (Smilkov and others, arXiv 1706.03825) and VarGrad (Adebayo and others, 1810.03307).

Both read g(x + e) over the same draws of e from N(0, 1).
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


class Moments(NamedTuple):
    """Of a gradient g under noise, in float64 and in the shape of the point."""

    size: Tensor  # the mean of |g|
    mean: Tensor
    variance: Tensor


def smoothgrad(probe: Probe, samples: int) -> Tensor:
    return _moments(probe, samples)[0].sum(dim=0)


def vargrad(probe: Probe, samples: int) -> Tensor:
    return _moments(probe, samples)[1].sum(dim=0)


def under_noise(
    gradients_of: Callable[[Iterator[Tensor]], Iterable[Tensor]],
    point: Tensor,
    samples: int,
    draws: torch.Generator,
    sigma: float = 1.0,
) -> Moments:
    """g(point + e) for e from N(0, sigma^2). `gradients_of` gives one g for each noisy point."""
    noisy = (
        point + torch.randn(point.shape, generator=draws).to(point).mul_(sigma)
        for _ in range(samples)
    )
    sums = point.new_zeros(3, *point.shape, dtype=torch.float64)
    for gradient in map(Tensor.double, gradients_of(noisy)):
        sums += torch.stack([gradient.abs(), gradient, gradient.square()])
    size, mean, square = sums / samples
    return Moments(size, mean, (square - mean.square()).relu())


def _moments(probe: Probe, samples: int) -> tuple[Tensor, Tensor]:
    """The mean of |g| and the variance of g: two of [3, height, width]."""
    if samples not in probe.noise_moments:
        found = under_noise(probe.gradients_of, probe.image, samples, probe.generator())
        probe.noise_moments[samples] = found.size, found.variance
    return probe.noise_moments[samples]
