"""Input x Gradient (Shrikumar and others, arXiv 1605.01713): |sum over channels of x g|."""

from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def input_x_gradient(probe: Probe) -> Tensor:
    return (probe.image * probe.gradient).sum(dim=0).abs()
