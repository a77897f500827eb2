"""The tokens that enter a model's last part. The rest stays as it is, so they are computed once."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from tokencx_core.errors import TokencxError
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.features.repair.counterfactuals import Case
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import PassCache, Tensors
from tokencx_worker.passes.resuming import digest

_FORMAT_VERSION = 1


@dataclass(frozen=True)
class CaseTokens:
    """They wait on disk, so that memory stays flat and a stopped repair goes on."""

    model: LoadedModel
    cache: PassCache

    @property
    def block(self) -> int:
        """The last one that is not tuned."""
        return self.model.network.depth - 1

    def of(self, case: Case) -> Tensor:
        """[versions, tokens, channels], on the host."""
        keys = self._keys.get(case)
        stored = [self.cache.find(key) for key in keys or ()]
        if not stored or None in stored:
            stored = [*self._compute(case)]
        return torch.stack([own["tokens"].float() for own in stored if own])

    def _compute(self, case: Case) -> list[Tensors]:
        versions = case.versions()
        keys = self._keys[case] = [self._key(pixels) for pixels in versions]
        found = {key: stored for key in keys if (stored := self.cache.find(key))}
        if missing := {
            k: pixels for k, pixels in zip(keys, versions, strict=True) if k not in found
        }:
            for key, tokens in zip(missing, self._run([*missing.values()]), strict=True):
                fits = tokens.half().isfinite().all()
                found[key] = self.cache.put(key, {"tokens": tokens.half() if fits else tokens})
        return [found[key] for key in keys]

    def _run(self, photos: Sequence[Pixels]) -> Tensor:
        tokens = self.model.tokens(photos, self.block)
        if not tokens.isfinite().all():
            raise TokencxError(
                "The model gave a number that is not finite; try the precision exact."
            )
        return tokens

    def _key(self, pixels: Pixels) -> str:
        return digest(self._setup, hashlib.sha256(pixels.tobytes()).hexdigest())

    @cached_property
    def _keys(self) -> dict[Case, list[str]]:
        return {}

    @cached_property
    def _setup(self) -> str:
        """It leaves out the last part's weights, so that a further repair finds its tokens."""
        vit, spec = self.model.network, self.model.spec
        trunk = fingerprint(vit.network, without=vit.tail_parameters(self.block))
        shape = spec.architecture, spec.architecture_args, spec.mean, spec.std
        return digest(_FORMAT_VERSION, trunk, shape, self.model.precision)
