"""Activations and gradients, computed once for each photo and kept on disk by its pixels."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokencx_core.errors import TokencxError
from tokencx_worker.engine.networks.heads import centred
from tokencx_worker.explainer.layers import LOGITS
from tokencx_worker.features.concept_test.photos import Example
from tokencx_worker.passes.resuming import TensorCache, Tensors

_FORMAT_VERSION = 1

ByLayer = list[Tensor]  # one tensor for each layer, whose last axis is that layer's channels


@dataclass(frozen=True)
class LayerReadings:
    """A set of photos."""

    rows: ByLayer  # activations, or gradients: [photos, channels]
    logit: Tensor  # [photos]: the target's, less what decides nothing

    @classmethod
    def of(
        cls, found: Tensors, layers: Sequence[str], target: int, activation: str = "softmax"
    ) -> "LayerReadings":
        logits = centred(found[LOGITS], activation)
        return cls([found[layer] for layer in layers], logits[:, target])

    def __len__(self) -> int:
        return len(self.logit)

    def __getitem__(self, photos: slice | Tensor) -> "LayerReadings":
        return LayerReadings([layer[photos] for layer in self.rows], self.logit[photos])


@dataclass(frozen=True)
class CachedPasses:
    cache: TensorCache
    setup: object  # all that the results depend on, besides the photo
    batch: int
    advance: Callable[[int], None]

    def rows(
        self, kind: str, photos: Sequence[Example], run: Callable[[Tensor], Tensors]
    ) -> Tensors:
        """What `run` gives for these photos' pixels, on the host. Each is [photos, ...]."""
        found: list[Tensors] = []
        for start in range(0, len(photos), self.batch):
            part = photos[start : start + self.batch]
            keys = [self._key(kind, photo) for photo in part]
            known = {at: stored for at, key in enumerate(keys) if (stored := self.cache.find(key))}
            if missing := [at for at in range(len(part)) if at not in known]:
                fresh = run(torch.from_numpy(np.stack([part[at].pixels() for at in missing])))
                if not all(values.isfinite().all() for values in fresh.values()):
                    raise TokencxError("The model gave a number that is not finite.")
                for row, at in enumerate(missing):
                    own = {name: values[row].clone() for name, values in fresh.items()}
                    known[at] = self.cache.put(keys[at], own)
            found += [known[at] for at in range(len(part))]
            self.advance(len(part))
        return {name: torch.stack([row[name] for row in found]) for name in found[0]}

    def _key(self, kind: str, photo: Example) -> str:
        origin = f"{(_FORMAT_VERSION, self.setup)!r}/{kind}/{photo.digest}"
        return hashlib.sha256(origin.encode()).hexdigest()
