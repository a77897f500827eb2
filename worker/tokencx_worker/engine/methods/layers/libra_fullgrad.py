"""Libra FullGrad+ (Mehri, Baghshah and Pilehvar, arXiv 2411.16760). Signed.

A place scores each block's input times its gradient, plus each bias times the gradient at its
layer's output, all under the LibraGrad rules.
"""

from math import sqrt

import torch
from torch import Tensor

from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods.layers.libra_any import fullgrad_terms
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.methods.trace import Gradient
from tokencx_worker.engine.networks.rules import LIBRA


def libra_fullgrad(probe: Probe) -> Tensor:
    if probe.backbone.traceable:
        return _on_tokens(probe)
    terms = fullgrad_terms(probe.backbone.network, probe.image, probe.target)
    if (vit := probe.backbone.vit) is None:
        return _on_pixels(probe, terms.blocks + terms.biases)
    of_tokens = [
        term for term in terms.blocks + terms.biases if term.shape == terms.blocks[0].shape
    ]
    return torch.cat(of_tokens).sum(dim=0)[vit.prefix :].view(vit.grid)


def _on_tokens(probe: Probe) -> Tensor:
    terms = []
    for block, by_entering, by_output in probe.trace.backward(probe.target, Gradient(LIBRA)):
        terms.append((block.entering * by_entering).sum(dim=-1))
        terms += [gradient @ layer.bias for layer, gradient in by_output.items()]
    return probe.trace.on_grid(torch.cat(terms).sum(dim=0))


def _on_pixels(probe: Probe, terms: list[Tensor]) -> Tensor:
    """The stages' grids differ, so each cell spreads its score over its pixels.

    A bias inside attention windows has no grid of its own, and is left out.
    """
    total = torch.zeros_like(probe.image[0])
    height, width = total.shape
    for term in terms:
        rows = round(sqrt(term.numel() * height / width))
        columns = term.numel() // max(rows, 1)
        if (
            rows > 1
            and term.shape in ((1, rows, columns), (1, rows * columns))
            and (term.ndim == 3 or rows * width == columns * height)
        ):
            spread = upsample(term.reshape(1, rows, columns), (height, width))
            total += spread[0] * (term.numel() / total.numel())
    return total
