"""SmoothGrad (Smilkov and others, arXiv 1706.03825) and VarGrad (Adebayo and others, 1810.03307).

Both read g(x + e) over the same draws of e from N(0, 1).
"""

import torch
from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def smoothgrad(probe: Probe, samples: int) -> Tensor:
    return _moments(probe, samples)[0].sum(dim=0)


def vargrad(probe: Probe, samples: int) -> Tensor:
    return _moments(probe, samples)[1].sum(dim=0)


def _moments(probe: Probe, samples: int) -> tuple[Tensor, Tensor]:
    """The mean of |g| and the variance of g: two of [3, height, width]."""
    if samples not in probe.noise_moments:
        image, draws = probe.image, probe.generator()
        noisy = (
            image + torch.randn(image.shape, generator=draws).to(image) for _ in range(samples)
        )
        sums = image.new_zeros(3, *image.shape, dtype=torch.float64)
        for gradient in map(Tensor.double, probe.gradients_of(noisy)):
            sums += torch.stack([gradient.abs(), gradient, gradient.square()])
        size, mean, square = sums / samples
        probe.noise_moments[samples] = size, (square - mean.square()).relu()
    return probe.noise_moments[samples]
