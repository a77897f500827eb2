"""Any timm classifier, as the methods see it."""

from typing import Any

import torch
from torch import Tensor, nn

from tokencx_worker.engine.methods.trace import Trace
from tokencx_worker.engine.vit import SplitViT


class Graph:
    """One forward pass of any network, kept so that every backward pass can start from it."""

    def __init__(self, network: Any, images: Tensor) -> None:
        self._channels_last = getattr(network, "output_fmt", None) == "NHWC"
        with torch.enable_grad():
            self._images = images.detach().requires_grad_()
            self._features = network.forward_features(self._images)
            self._logits = network.forward_head(self._features)
        self.logits: Tensor = self._logits.detach()

    def gradient(self, target: int) -> Tensor:
        """[images, 3, height, width]."""
        return self._by(self._images, target)

    def features(self, target: int) -> tuple[Tensor, Tensor]:
        """The first image's last feature map and its gradient: two of [channels, rows, columns]."""
        maps, gradient = self._features.detach()[0], self._by(self._features, target)[0]
        if self._channels_last:
            return maps.permute(2, 0, 1), gradient.permute(2, 0, 1)
        return maps, gradient

    def _by(self, source: Tensor, target: int) -> Tensor:
        chosen = torch.zeros_like(self.logits)
        chosen[:, target] = 1
        return torch.autograd.grad(self._logits, source, chosen, retain_graph=True)[0]


class Backbone:
    """A frozen float32 network. `batch` images at most go through it at once."""

    def __init__(
        self,
        network: nn.Module,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        *,
        plain_vit: bool,
    ) -> None:
        self.network = network
        self.mean, self.std = mean, std
        self.vit = SplitViT(network, mean, std) if plain_vit else None
        self.device = next(network.parameters()).device
        self.batch = 16 if self.device.type == "cuda" else 2

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] -> float32 [3, height, width], on the device."""
        mean, std = torch.tensor([self.mean, self.std], device=self.device)
        return pixels.to(self.device).div(255).sub_(mean).div_(std).permute(2, 0, 1).contiguous()

    @torch.no_grad()
    def logits(self, images: Tensor) -> Tensor:
        """Normalised images -> [images, classes]."""
        if self.vit:
            return self.vit.logits(images)
        logits: Tensor = self.network(images.contiguous(memory_format=torch.channels_last))
        return logits

    def record(self, images: Tensor) -> Graph | Trace:
        return Trace(self.vit, images) if self.vit else Graph(self.network, images)
