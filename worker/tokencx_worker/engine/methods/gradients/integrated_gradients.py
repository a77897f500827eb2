"""Integrated Gradients (Sundararajan, Taly and Yan, arXiv 1703.01365), from a zero baseline."""

from collections.abc import Sequence

import torch
from numpy.polynomial.legendre import leggauss
from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def integrated_gradients(probe: Probe, samples: int) -> Tensor:
    """The integral over a from 0 to 1, at `samples` Gauss-Legendre nodes."""
    nodes, weights = leggauss(samples)
    return along_path(probe, ((nodes + 1) / 2).tolist(), (weights / 2).tolist())


def along_path(probe: Probe, places: Sequence[float], weights: Sequence[float]) -> Tensor:
    """|sum over channels of x * sum_i weight_i g(place_i x)|: [height, width]."""
    total = torch.zeros_like(probe.image)
    gradients = probe.gradients_of(probe.image * place for place in places)
    for gradient, weight in zip(gradients, weights, strict=True):
        total.add_(gradient, alpha=weight)
    return (probe.image * total).sum(dim=0).abs()
