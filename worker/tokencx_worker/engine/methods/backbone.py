"""Any classifier, as the methods see it."""

from typing import Any

import torch
from torch import Tensor, nn

from tokencx_worker.engine.concepts.versus import Target, gradient_of
from tokencx_worker.engine.memory import pass_size
from tokencx_worker.engine.methods.trace import Trace
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.networks.stages import SplitStages
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.networks.vit_checks import is_plain


class Graph:
    """One forward pass of any network, kept so that every backward pass can start from it."""

    def __init__(self, network: Any, images: Tensor) -> None:
        self._channels_last = getattr(network, "output_fmt", None) == "NHWC"
        with torch.enable_grad():
            self._images = images.detach().requires_grad_()
            self._features = network.forward_features(self._images)
            self._logits = network.forward_head(self._features)
        self.logits: Tensor = self._logits.detach()

    def gradient(self, target: Target) -> Tensor:
        """[images, 3, height, width]."""
        return self._by(self._images, target)

    def features(self, target: Target) -> tuple[Tensor, Tensor]:
        """The first image's last feature map and its gradient: two of [channels, rows, columns]."""
        maps, gradient = self._features.detach()[0], self._by(self._features, target)[0]
        if self._channels_last:
            return maps.permute(2, 0, 1), gradient.permute(2, 0, 1)
        return maps, gradient

    def _by(self, source: Tensor, target: Target) -> Tensor:
        chosen = gradient_of(self.logits, target)
        return torch.autograd.grad(self._logits, source, chosen, retain_graph=True)[0]


class TokenGraph(Graph):
    """Of a ViT that `Trace` does not know. Its feature map is the one that `Trace` gives."""

    def __init__(self, vit: SplitViT, images: Tensor) -> None:
        # The tuned products would copy each weight that passes a gradient.
        self._vit = vit = vit.on(vit.network)
        with torch.enable_grad():
            self._images = images.detach().requires_grad_()
            self._logits, self._features = vit.tail(vit.embed(self._images), 0)
        self.logits = self._logits.detach()

    def features(self, target: Target) -> tuple[Tensor, Tensor]:
        maps, gradient = (
            tokens[self._vit.prefix :].T.unflatten(1, self._vit.grid)
            for tokens in (self._features.detach()[0], self._by(self._features, target)[0])
        )
        return maps, gradient


class StageGraph(Graph):
    """Of a network that does not hand out its last feature map as timm's convolutional ones do."""

    def __init__(self, stages: SplitStages, images: Tensor) -> None:
        self._stages = stages
        with torch.enable_grad():
            self._images = images.detach().requires_grad_()
            self._logits, self._features = stages.tail(self._images, 0)
        self.logits = self._logits.detach()

    def features(self, target: Target) -> tuple[Tensor, Tensor]:
        maps, gradient = self._features.detach(), self._by(self._features, target)
        return self._stages.last_map(maps)[0], self._stages.last_map(gradient)[0]


class Backbone:
    """A frozen float32 network. `batch` images at most go through it at once."""

    def __init__(
        self,
        network: nn.Module,
        mean: tuple[float, ...],
        std: tuple[float, ...],
        *,
        plain_vit: bool,
        activation: str = "softmax",
        stages: SplitStages | None = None,
    ) -> None:
        self.network, self.activation = network, activation
        self.mean, self.std = mean, std
        self.vit = SplitViT(network, mean, std) if plain_vit else None
        self.stages = stages
        self.split: SplitNetwork | None = self.vit or stages  # None: it has no concepts
        self.traceable = plain_vit and is_plain(network)
        self.device = next(network.parameters()).device
        self.batch = pass_size(self.device, whole_graph=True)

    def on(self, network: nn.Module) -> "Backbone":
        """The same for a copy of the network."""
        return Backbone(
            network,
            self.mean,
            self.std,
            plain_vit=self.vit is not None,
            activation=self.activation,
            stages=self.stages and self.stages.on(network),
        )

    def normalise(self, pixels: Tensor) -> Tensor:
        """uint8 [height, width, 3] -> float32 [3, height, width], on the device.

        Floats are taken to be the network's input already, and are only moved.
        """
        if pixels.is_floating_point():
            return pixels.to(self.device)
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
        if self.stages and not self.stages.has_own_features:
            return StageGraph(self.stages, images)
        if self.vit is None:
            return Graph(self.network, images)
        return Trace(self.vit, images) if self.traceable else TokenGraph(self.vit, images)
