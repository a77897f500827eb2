"""Libra FullGrad+ (Mehri, Baghshah and Pilehvar, arXiv 2411.16760). Signed.

A place scores each block's input times its gradient, plus each bias times the gradient at its
layer's output, all under the LibraGrad rules.
"""

from math import isqrt

import torch
from torch import Tensor

from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods.layers.libra import Libra
from tokencx_worker.engine.methods.layers.libra_any import fullgrad_terms
from tokencx_worker.engine.methods.probe import Probe


def libra_fullgrad(probe: Probe) -> Tensor:
    return _on_tokens(probe) if probe.backbone.vit else _on_pixels(probe)


def _on_tokens(probe: Probe) -> Tensor:
    terms = []
    for block, by_entering, by_output in probe.trace.backward(probe.target, Libra()):
        terms.append((block.entering * by_entering).sum(dim=-1))
        terms += [gradient @ layer.bias for layer, gradient in by_output.items()]
    return probe.trace.on_grid(torch.cat(terms).sum(dim=0))


def _on_pixels(probe: Probe) -> Tensor:
    """The stages' grids differ, so each cell spreads its score over its pixels.

    A bias inside attention windows has no square grid of its own, and is left out.
    """
    terms = fullgrad_terms(probe.backbone.network, probe.image, probe.target)
    total = torch.zeros_like(probe.image[0])
    for term in terms.blocks + terms.biases:
        side = isqrt(term.numel())
        if side > 1 and term.shape in ((1, side, side), (1, side * side)):
            spread = upsample(term.reshape(1, side, side), (total.shape[0], total.shape[1]))
            total += spread[0] * (term.numel() / total.numel())
    return total
