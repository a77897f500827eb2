"""GradientSHAP (Lundberg and Lee, arXiv 1705.07874), with a zero baseline and no added noise."""

import torch
from torch import Tensor

from tokencx_worker.engine.methods.gradients.integrated_gradients import along_path
from tokencx_worker.engine.methods.probe import Probe


def gradient_shap(probe: Probe, samples: int) -> Tensor:
    """The mean of x g(a x) over draws of a from U(0, 1)."""
    places = torch.rand(samples, generator=probe.generator())
    return along_path(probe, places.tolist(), [1 / samples] * samples)
