"""LIME (Ribeiro, Singh and Guestrin, arXiv 1602.04938), on square cells."""

from collections.abc import Callable
from math import ceil

import torch
from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate, softshrink

from tokencx_worker.engine.concepts.versus import value_of
from tokencx_worker.engine.methods.probe import Probe

_CELL = 16
_PENALTY = 0.01
_MOST_STEPS = 20_000


def lime(probe: Probe, samples: int) -> Tensor:
    """|coefficients| of a Lasso from the cells that were kept to the logit."""
    image = probe.image
    grid = [ceil(size / _CELL) for size in image.shape[1:]]
    kept = (torch.rand(samples, *grid, generator=probe.generator()) < 0.5).float()

    def shown(cells: Tensor) -> Tensor:
        mask: Tensor = interpolate(cells[None, None].to(image), image.shape[1:])
        return image * mask[0]

    logits = value_of(probe.logits_of(map(shown, kept)), probe.target).cpu()
    alike = []
    for cells in kept:
        probe.between_passes()
        alike.append(cosine_similarity(shown(cells).flatten(), image.flatten(), dim=0))
    weights = (-(1 - torch.stack(alike).cpu()).square() / 2).exp()
    return lasso(kept.flatten(1), logits, weights, _PENALTY, probe.between_passes).abs().view(grid)


def lasso(
    inputs: Tensor,
    outputs: Tensor,
    weights: Tensor,
    penalty: float,
    now_and_then: Callable[[], None] = lambda: None,
) -> Tensor:
    """argmin of the weighted mean of (y - X w - b)^2 / 2, plus penalty |w|_1, by restarted FISTA.

    inputs: [samples, features]; outputs and weights: [samples] -> [features].
    """
    share = weights.double() / weights.sum()
    inputs, outputs = (x - share @ x for x in (inputs.double(), outputs.double()))
    gram, pull = inputs.T * share @ inputs, inputs.T * share @ outputs
    step = 1 / max(float(torch.linalg.eigvalsh(gram)[-1]), 1e-12)
    best = ahead = torch.zeros_like(pull)
    run = 0
    for number in range(_MOST_STEPS):
        if number % 100 == 0:
            now_and_then()
        moved = softshrink(ahead - step * (gram @ ahead - pull), step * penalty)
        if not (moved - ahead).abs().max() > 1e-9:
            return moved
        run = 0 if (ahead - moved) @ (moved - best) > 0 else run + 1
        best, ahead = moved, moved + run / (run + 3) * (moved - best)
    return best
