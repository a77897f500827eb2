"""An audit's passes through the model, kept on disk by their pixels so that a run resumes."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from tokencx_bank_store import Bank
from tokencx_core.errors import TokencxError
from tokencx_core.tasks import Pixels
from tokencx_worker.engine.concepts.evidence import evidence_of_tokens
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.maps import EPSILON
from tokencx_worker.engine.memory import halving
from tokencx_worker.engine.networks.omission import logits_without
from tokencx_worker.features.audit.pasting import activations
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.resuming import TensorCache, Tensors, digest

_FORMAT_VERSION = 1
_STEPS = 16  # of int8, in one standard deviation of a token's channels


@dataclass(frozen=True)
class Passes:
    model: LoadedModel
    cache: TensorCache

    def logits(self, photos: Sequence[Pixels]) -> Tensor:
        """[photos, classes], on the host."""
        network, size = self.model.fast_network or self.model.network, self.model.batch

        def batch(part: Sequence[Pixels]) -> Tensor:
            def run(rows: slice) -> Tensor:
                return _finite(network.logits(network.normalise(self._stacked(part[rows]))))

            key = self._key("logits", part)
            return self.cache.get(key, lambda: {"": torch.cat(halving(run, len(part)))})[""]

        parts = [batch(photos[start : start + size]) for start in range(0, len(photos), size)]
        return torch.cat(parts) if parts else torch.empty(0, network.classes)

    def logits_without(self, photo: Pixels, left_out: Tensor) -> Tensor:
        """left_out: bool [n, patches] -> [n, classes]."""

        def run() -> Tensors:
            network = self.model.fast_network or self.model.network
            found = logits_without(network, torch.tensor(photo), left_out, self.model.batch)
            return {"": _finite(found)}

        return self.cache.get(self._key("without", [photo, left_out.numpy()]), run)[""]

    def look(
        self, bank: Bank, photos: Sequence[Pixels], labels: Sequence[tuple[int, ...]]
    ) -> list[tuple[str, Tensors]]:
        """For each of one batch of photos, its key in the cache, and:

        logits: [classes]; tokens: int8 [patches, channels]; maps: [1 or 2, rank, patches], of the
        predicted class and, for an error, then of the true one. The first of an error's explains
        the difference of the two logits.
        """
        keys = [
            self._key((bank.sha256, own), [photo])
            for photo, own in zip(photos, labels, strict=True)
        ]
        found = {at: stored for at, key in enumerate(keys) if (stored := self.cache.find(key))}
        if missing := [at for at in range(len(keys)) if at not in found]:

            def run(rows: slice) -> list[Tensors]:
                part = missing[rows]
                return self._look(bank, [photos[at] for at in part], [labels[at] for at in part])

            fresh = [one for part in halving(run, len(missing)) for one in part]
            for at, one in zip(missing, fresh, strict=True):
                found[at] = self.cache.put(keys[at], one)
        return [(key, found[at]) for at, key in enumerate(keys)]

    def _look(
        self, bank: Bank, photos: Sequence[Pixels], labels: Sequence[tuple[int, ...]]
    ) -> list[Tensors]:
        network = self.model.fast_network or self.model.network
        tokens = network.trunk(network.normalise(self._stacked(photos)), bank.block)

        def explain(
            rows: list[int], classes: list[int], versus: list[int] | None = None
        ) -> tuple[Tensor, Tensor]:
            targets = torch.tensor(classes, device=network.device)[:, None]
            others = None if versus is None else torch.tensor(versus, device=network.device)
            recipe = RECIPES[bank.recipe]
            found = evidence_of_tokens(network, tokens[rows], targets, bank.block, recipe, others)
            explained = found.targets[:, 0].tolist()
            return _finite(found.logits).cpu(), _maps(found.evidence[:, 0], bank, explained)

        logits, first = explain(list(range(len(photos))), [-1] * len(photos))
        predicted, maps = logits.argmax(dim=1).tolist(), list(first[:, None])
        if wrong := [at for at, own in enumerate(labels) if own and predicted[at] not in own]:
            true = [labels[at][0] for at in wrong]
            _, pulls = explain(wrong, [predicted[at] for at in wrong], true)
            for at, *both in zip(wrong, pulls, explain(wrong, true)[1], strict=True):
                maps[at] = torch.stack(both)
        patches = tokens[:, network.prefix :].float()
        small = (layer_norm(patches, patches.shape[-1:]) * _STEPS).round().clamp(-127, 127).char()
        return [
            {"logits": logits[at].clone(), "tokens": small[at].clone(), "maps": maps[at].half()}
            for at in range(len(photos))
        ]

    def _stacked(self, photos: Sequence[Pixels]) -> Tensor:
        return torch.from_numpy(np.stack(photos)).to(self.model.network.device)

    def _key(self, kind: object, arrays: Sequence[np.ndarray]) -> str:
        content = hashlib.sha256(b"".join(array.tobytes() for array in arrays)).hexdigest()
        model = self.model
        setup = model.fingerprint, model.precision, model.spec.mean, model.spec.std
        return digest(_FORMAT_VERSION, setup, kind, content)


def _maps(evidence: Tensor, bank: Bank, classes: list[int]) -> Tensor:
    """Activations, as shares of the photo's longest evidence. Zero for a class with no basis."""
    maps = torch.zeros(len(evidence), bank.rank, evidence.shape[1])
    if held := [at for at, class_id in enumerate(classes) if bank.basis(class_id) is not None]:
        own = _finite(evidence[held])
        own /= own.norm(dim=2).amax(dim=1).clamp_min(EPSILON)[:, None, None]
        maps[held] = activations(own, bank, [classes[at] for at in held])
    return maps


def _finite(values: Tensor) -> Tensor:
    if not values.isfinite().all():
        raise TokencxError("The model gave a number that is not finite; try the precision exact.")
    return values
