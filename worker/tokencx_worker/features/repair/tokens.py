"""The tokens that enter a model's last block. No remedy changes them, so they are cached."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from tokencx_worker.features.audit.pasting import Editable, as_input
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache, cache_key, input_digest
from tokencx_worker.passes.checks import finite


@dataclass(frozen=True)
class LastBlockInputs:
    model: LoadedModel
    cache: PassCache
    _keys: dict[Hashable, list[str]] = field(default_factory=dict)

    @property
    def block(self) -> int:
        """The last block that is not tuned."""
        return self.model.network.depth - 1

    def of(self, name: Hashable, images: Callable[[], Sequence[Editable]]) -> Tensor:
        """Return [images, tokens, channels] on the host. A known `name` calls no `images`."""
        stored = [self.cache.find(key) for key in self._keys.get(name, ())]
        if not stored or None in stored:
            inputs = [*map(as_input, images())]
            setup = self.model.identity, "last block"
            keys = self._keys[name] = [cache_key(setup, input_digest(own)) for own in inputs]
            stored = [*map(self.cache.find, keys)]
            if missing := [at for at, own in enumerate(stored) if own is None]:
                fresh = finite(self.model.tokens([inputs[at] for at in missing], self.block))
                for at, tokens in zip(missing, fresh, strict=True):
                    small = tokens.half() if tokens.abs().max() < 6e4 else tokens
                    stored[at] = self.cache.put(keys[at], {"tokens": small})
        return torch.stack([own["tokens"].float() for own in stored if own])
