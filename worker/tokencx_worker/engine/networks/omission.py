"""A network's logits with patches left out at the input.

A plain ViT loses their tokens, and nothing is painted in their place. Any other network needs its
whole grid, so there their pixels become the mean colour of training: zero, like its own padding.
"""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.networks import vit_checks as anatomy
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.networks.vit import SplitViT


@torch.no_grad()
def logits_without(
    network: SplitNetwork,
    pixels: Tensor,
    left_out: Tensor,
    batch: int,
    between_passes: Callable[[], None] = lambda: None,
) -> Tensor:
    """pixels: uint8 [height, width, 3]; left_out: bool [n, patches] -> [n, classes]. On the host.

    `between_passes` may raise, to stop the work.
    """
    image = network.normalise(pixels[None].to(network.device))
    logits_of = (
        _without_tokens(network, image, left_out)
        if isinstance(network, SplitViT)
        else _without_pixels(network, image, left_out)
    )
    # Sequences of like length share a pass, which is only as long as the longest of them.
    order = left_out.sum(dim=1).argsort(stable=True)

    def run(rows: slice) -> Tensor:
        parts = []
        for group in order[rows].split(batch):
            between_passes()
            parts.append(logits_of(group))
        return torch.cat(parts)

    return torch.cat(halving(run, len(order))).cpu()[order.argsort()]


def _without_pixels(
    network: SplitNetwork, image: Tensor, left_out: Tensor
) -> Callable[[Tensor], Tensor]:
    kept = (~left_out).view(-1, 1, *network.grid).to(image)
    return lambda rows: network.logits(
        image * interpolate(kept[rows], network.size, mode="nearest-exact")
    )


def _without_tokens(vit: SplitViT, image: Tensor, left_out: Tensor) -> Callable[[Tensor], Tensor]:
    """A head that pools the patches cannot do with none, so one blank patch stands for none."""
    tokens = vit.embed(image)[0]
    kept = torch.cat([left_out.new_ones(len(left_out), vit.prefix), ~left_out], dim=1)
    if not anatomy.reads_prefix(vit.network):
        tokens = torch.cat([tokens, vit.embed(torch.zeros_like(image))[0, -1:]])
        kept = torch.cat([kept, left_out.all(dim=1, keepdim=True)], dim=1)
    return lambda rows: _logits_of(vit, tokens, kept[rows])


def _logits_of(vit: SplitViT, tokens: Tensor, kept: Tensor) -> Tensor:
    """tokens: [tokens, channels]; kept: bool [n, tokens] -> [n, classes]."""
    lengths = kept.sum(dim=1).tolist()
    # Each row's kept tokens come first, in their order. Others pad it, and attention ignores them.
    places = (~kept).byte().argsort(dim=1, stable=True)[:, : max(lengths)]
    mask = kept.gather(1, places).log().to(tokens)[:, None, None]
    rows = tokens[places.to(vit.device)]
    for layer in vit.network.blocks[:-1]:
        rows = vit.block(layer, rows, mask=mask)
    ends = (row[None, :length] for row, length in zip(rows, lengths, strict=True))
    return torch.cat([vit.tail(row, vit.depth - 1)[0] for row in ends])
