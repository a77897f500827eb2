"""Grad-CAM++ (Chattopadhay and others, arXiv 1710.11063)."""

from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def grad_cam_pp(probe: Probe) -> Tensor:
    """Grad-CAM with w_k = sum of a relu(G), where a = G^2 / (2 G^2 + G^3 sum(A_k) + 1e-7)."""
    maps, gradient = probe.forward.features(probe.target)
    totals = maps.sum(dim=(1, 2), keepdim=True)
    shares = gradient**2 / (2 * gradient**2 + gradient**3 * totals + 1e-7)
    weights = (shares * gradient).where(gradient > 0, 0).sum(dim=(1, 2), keepdim=True)
    return (weights * maps).sum(dim=0).relu()
