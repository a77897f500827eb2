"""Saliency (Simonyan, Vedaldi and Zisserman, arXiv 1312.6034): |g|, summed over the channels."""

from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def saliency(probe: Probe) -> Tensor:
    return probe.gradient.abs().sum(dim=0)
