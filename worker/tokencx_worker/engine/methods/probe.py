"""One image and one class, with the passes that several methods share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import islice

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.versus import Target
from tokencx_worker.engine.methods.backbone import Backbone, Graph
from tokencx_worker.engine.methods.trace import Trace


@dataclass(eq=False)
class Probe:
    backbone: Backbone
    image: Tensor  # normalised: [3, height, width]
    target: Target
    seed: int = 0
    between_passes: Callable[[], None] = lambda: None  # may raise, to stop a long method
    noise_moments: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict, init=False)

    @cached_property
    def forward(self) -> Graph | Trace:
        return self.backbone.record(self.image[None])

    @property
    def trace(self) -> Trace:
        if not isinstance(self.forward, Trace):
            raise TypeError("This method is defined for a plain ViT alone.")
        return self.forward

    @cached_property
    def gradient(self) -> Tensor:
        """[3, height, width]."""
        return self.forward.gradient(self.target)[0]

    def aimed_at(self, target: Target) -> "Probe":
        """For another class, with this one's forward pass if it has made it."""
        other = replace(self, target=target)
        if "forward" in vars(self):
            other.forward = self.forward
        return other

    def generator(self) -> torch.Generator:
        """Fresh from the seed and on the host, so that draws depend on nothing else."""
        return torch.Generator().manual_seed(self.seed)

    def logits_of(self, images: Iterable[Tensor]) -> Tensor:
        """[images, classes]. The images are made as they are needed, so memory stays flat."""
        return torch.cat([self.backbone.logits(batch) for batch in self.batches(images)])

    def gradients_of(self, images: Iterable[Tensor]) -> Iterator[Tensor]:
        """One [3, height, width] for each image."""
        for batch in self.batches(images):
            yield from self.backbone.record(batch).gradient(self.target)

    def batches(self, images: Iterable[Tensor]) -> Iterator[Tensor]:
        remaining = iter(images)
        while batch := list(islice(remaining, self.backbone.batch)):
            self.between_passes()
            yield torch.stack(batch)
