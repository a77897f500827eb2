"""What concepts do to a logit: total Sobol indices, and accuracy as concepts go and come."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.place.tokens import Split

_AT_ONCE = 16

# A photo's number, and a scale for each of its concepts' codes, [n, rank] -> logits [n, classes].
Dimmed = Callable[[int, Tensor], Tensor]


def dimmed(
    split: Split, prefix: Tensor, codes: Tensor, decode: Callable[[Tensor], Tensor]
) -> Dimmed:
    """codes: [photos, groups, rank]. All photos get the one `prefix`, [tokens, channels].

    A photo's own class token already holds the answer, and would hide what its concepts do.
    """

    @torch.no_grad()
    def logits(photo: int, scales: Tensor) -> Tensor:
        # Scales that differ only in concepts that the photo lacks give the same tokens.
        scales = scales.to(codes) * codes[photo].any(dim=0)
        distinct, places = scales.unique(dim=0, return_inverse=True)
        parts = (decode(codes[photo] * part[:, None]) for part in distinct.split(_AT_ONCE))
        return torch.cat([split.logits(prefix[None], part) for part in parts])[places]

    return logits


def total_sobol(output: Callable[[int, Tensor], Tensor], designs: Tensor) -> Tensor:
    """Jansen's estimator (1999): S_k = mean (y(P) - y(P with column k from Q))^2 / (2 Var y).

    designs: P and Q, [photos, 2, n, rank]; output: a photo and [m, rank] -> [m]. Both sides of the
    fraction are summed over the photos, so that each needs only a few rows of its own.
    """
    _, _, rows, rank = designs.shape
    swapped = torch.eye(rank, dtype=torch.bool)[:, None]
    effects, variance = torch.zeros(rank, dtype=torch.float64), 0.0
    for photo, (first, second) in enumerate(designs):
        points = torch.cat([first[None], torch.where(swapped, second, first)])
        values = output(photo, points.flatten(0, 1)).cpu().double().view(rank + 1, rows)
        effects += (values[1:] - values[0]).square().mean(dim=1) / 2
        variance += float(values[0].var())
    return effects / (variance or 1)


def deletion_and_insertion(
    logits: Dimmed, targets: Tensor, importance: Tensor
) -> tuple[float, float]:
    """C-Del and C-Ins: the accuracy lost as concepts go, and gained as they come, by importance."""
    rank = len(importance)
    places = importance.argsort(descending=True, stable=True).argsort()
    restored = (places < torch.arange(rank + 1)[:, None]).float()
    hits = [
        logits(photo, torch.cat([1 - restored, restored])).argmax(dim=1).cpu() == target
        for photo, target in enumerate(targets.tolist())
    ]
    deleted, inserted = torch.stack(hits).double().mean(dim=0).chunk(2)
    lost = deleted[0] - deleted
    return float(torch.trapezoid(lost)) / rank, float(torch.trapezoid(inserted)) / rank
