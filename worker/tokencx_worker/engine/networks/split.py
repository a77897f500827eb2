"""What concepts need of a network, whatever its kind. Blocks count from 1.

    pixels -> trunk: blocks 1 to b, no gradient -> tail: the other blocks and the head -> logits

`vit.SplitViT` splits a plain ViT, and `stages.SplitStages` any other network with feature maps.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from tokencx_worker.engine.networks.rules import PLAIN, Rules
from tokencx_worker.engine.networks.variants import UnitLength


class SplitNetwork(ABC):
    """The *tokens* that leave a block are `prefix` class tokens, then a map's cells row by row."""

    size: tuple[int, int]  # of the input
    classes: int  # 0: no head
    depth: int
    # These three hold for the tokens that leave any of the `evidence_blocks`.
    prefix: int
    grid: tuple[int, int]
    channels: int
    evidence_blocks: Sequence[int]

    def __init__(self, network: Any, mean: tuple[float, ...], std: tuple[float, ...]) -> None:
        self.network = network  # `nn.Module` does not type a timm network's attributes
        self.has_sinks: bool = getattr(network, "has_sinks", False)  # see `sinks`
        self.compares_texts = any(isinstance(part, UnitLength) for part in network.modules())
        weight = next(network.parameters())
        self.device: torch.device = weight.device
        self.dtype: torch.dtype = weight.dtype
        self.mean, self.std = mean, std
        self._mean = torch.tensor(mean, device=self.device).view(-1, 1, 1)
        self._std = torch.tensor(std, device=self.device).view(-1, 1, 1)

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [images, height, width, 3] -> float32 [images, 3, height, width].

        Floats are taken to be the network's input already, and are returned unchanged.
        """
        if pixels.is_floating_point():
            return pixels
        return pixels.permute(0, 3, 1, 2).float().div(255).sub_(self._mean).div_(self._std)

    @abstractmethod
    def trunk(self, images: Tensor, block: int) -> Tensor:
        """Normalised images -> the tokens that leave `block`: [images, tokens, channels]."""

    @abstractmethod
    def tail(self, tokens: Tensor, block: int, rules: Rules = PLAIN) -> tuple[Tensor, Tensor]:
        """The tokens that leave `block` -> logits, and the late tokens that Grad-CAM reads.

        With no head, the pooled features stand in for the logits.
        """

    def forward_through(
        self, images: Tensor, block: int, rules: Rules = PLAIN
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run both halves, and return the tokens that leave `block` and the results of `tail`.

        The autograd graph reaches from those tokens to the logits.
        """
        tokens = self.trunk(images, block).requires_grad_()
        with torch.enable_grad():
            return tokens, *self.tail(tokens, block, rules)

    @abstractmethod
    def logits(self, images: Tensor) -> Tensor:
        """Normalised images -> [images, classes]."""

    @abstractmethod
    def evidence_terms(
        self, by_token: Tensor, late: Tensor, by_late: Tensor
    ) -> tuple[Tensor, Tensor]:
        """From the gradient at the tail's input, its late tokens and their gradient, to a recipe's
        G, [images, patches, channels], and w, [images, patches]."""

    @abstractmethod
    def tail_parameters(self, block: int) -> dict[str, nn.Parameter]:
        """Those of all layers after `block`, by their names in the network."""

    @abstractmethod
    def on(self, network: nn.Module) -> Self:
        """The same split of a copy of the network, whose tail passes gradients to its weights."""
