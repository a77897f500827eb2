"""Patch tokens, pooled into groups and made non-negative, and the rest of the network on them."""

from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.networks.vit import SplitViT

_LONGEST = 1.5  # times the photo's median length


class Tokens(NamedTuple):
    """What leaves a block, for some photos."""

    prefix: Tensor  # [photos, class and register tokens, channels]
    groups: Tensor  # Z: [photos, groups, channels]

    def take(self, index: Tensor | slice) -> "Tokens":
        return Tokens(self.prefix[index], self.groups[index])

    def parts(self, size: int) -> list["Tokens"]:
        return [self.take(slice(at, at + size)) for at in range(0, len(self.groups), size)]


def patches_of(network: SplitNetwork, tokens: Tensor) -> Tensor:
    """[photos, prefix + patches, channels] -> the patch tokens, without the overlong ones.

    Many ViTs keep notes in a few tokens that are up to thirty times as long as the rest, and
    say little of their patch (Darcet and others, 2024). They would make up nearly all of the loss,
    and be every map's peak, so each is replaced by a mean of the ordinary tokens nearest to it.
    """
    patches = tokens[:, network.prefix :]
    lengths = patches.norm(dim=-1)
    overlong = lengths > _LONGEST * lengths.median(dim=1, keepdim=True).values
    if not overlong.any():
        return patches
    patches = patches.clone()
    places = torch.cartesian_prod(*map(torch.arange, network.grid)).to(patches)
    for own, odd in zip(patches, overlong, strict=True):
        distances = (places[odd, None] - places[~odd]).square().sum(dim=-1)
        own[odd] = (-distances).softmax(dim=1) @ own[~odd]
    return patches


def split_signs(tokens: Tensor) -> Tensor:
    """A = [max(Z, 0), max(-Z, 0)]: [..., channels] -> [..., 2 channels]."""
    return torch.cat([tokens, -tokens], dim=-1).relu_()


def join_signs(halves: Tensor) -> Tensor:
    """The inverse of `split_signs`."""
    positive, negative = halves.chunk(2, dim=-1)
    return positive - negative


class Split:
    """A network cut after `block`, with its patches in squares of `group` a side.

    Where that does not divide the grid, the last row and column of groups are narrower.
    """

    def __init__(
        self, network: SplitNetwork, block: int, group: int, activation: str = "softmax"
    ) -> None:
        self.network, self.block, self.activation = network, block, activation
        rows, columns = (
            torch.arange(side, device=network.device) // group for side in network.grid
        )
        self.group_of = (rows[:, None] * (columns[-1] + 1) + columns).flatten()  # [patches]
        self._sizes = self.group_of.bincount().float()

    def pool(self, tokens: Tensor) -> Tokens:
        """tokens: [photos, prefix + patches, channels], as `trunk` gives them."""
        members = torch.nn.functional.one_hot(self.group_of).T / self._sizes[:, None]
        return Tokens(
            tokens[:, : self.network.prefix].clone(), members @ patches_of(self.network, tokens)
        )

    def logits(self, prefix: Tensor, groups: Tensor) -> Tensor:
        """The logits with each group's vector copied to its patches. Gradients pass.

        In a plain ViT, copies stay equal through every block, and n equal keys act as one whose
        score is raised by log n. So its blocks run on the groups, at a fraction of the cost.
        """
        network, count = self.network, self.network.prefix
        tokens = torch.cat([prefix.expand(len(groups), -1, -1), groups], dim=1)
        if not isinstance(network, SplitViT):
            return network.tail(self._copied(tokens), self.block)[0]
        # Where only the class token is read, the tail spares most of the last block.
        last = network.depth - (network.network.global_pool == "token")
        raised = torch.nn.functional.pad(self._sizes.log(), (count, 0)).view(1, 1, 1, -1)
        for layer in network.network.blocks[self.block : last]:
            tokens = layer(tokens, attn_mask=raised)
        copied = self._copied(tokens)
        if last < network.depth:
            return network.tail(copied, last)[0]
        logits: Tensor = network.network.forward_head(network.network.norm(copied))
        return logits

    def _copied(self, tokens: Tensor) -> Tensor:
        count = self.network.prefix
        return torch.cat([tokens[:, :count], tokens[:, count:][:, self.group_of]], dim=1)
