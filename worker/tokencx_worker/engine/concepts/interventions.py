"""What a concept's pixels alone do to the logit, and what their removal does."""

from collections.abc import Callable

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.versus import Target, value_of
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.networks.split import SplitNetwork


def keep_and_drop(
    network: SplitNetwork,
    pixels: Tensor,
    heatmaps: Tensor,
    target: Target,
    batch: int,
    between_passes: Callable[[], None] = lambda: None,
) -> tuple[Tensor, Tensor]:
    """keep = relu(logit(x m) - logit(0)) and drop = relu(logit(x) - logit(x (1 - m))).

    pixels: uint8 [height, width, 3]; heatmaps: [rank, rows, columns] -> two of [rank].
    """
    image = network.normalise(pixels[None].to(network.device))
    maps = upsample(heatmaps.to(network.device), network.size)[:, None]
    masks = torch.cat([torch.zeros_like(maps[:1]), torch.ones_like(maps[:1]), maps, 1 - maps])

    def run(rows: slice) -> Tensor:
        parts = []
        for part in masks[rows].split(batch):
            between_passes()
            parts.append(network.logits(image * part))
        return torch.cat(parts)

    logits = value_of(torch.cat(halving(run, len(masks))), target).cpu()
    kept, dropped = logits[2:].chunk(2)
    return (kept - logits[0]).relu(), (logits[1] - dropped).relu()
