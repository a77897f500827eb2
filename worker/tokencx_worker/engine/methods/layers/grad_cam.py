"""Grad-CAM (Selvaraju and others, arXiv 1610.02391)."""

from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def grad_cam(probe: Probe) -> Tensor:
    """relu(sum_k w_k A_k), with w_k the mean of df/dA_k."""
    maps, gradient = probe.forward.features(probe.target)
    return (gradient.mean(dim=(1, 2), keepdim=True) * maps).sum(dim=0).relu()
