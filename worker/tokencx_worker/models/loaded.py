"""A model that is ready to run. Every command, job and worker gets one from `load_model`."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from tokencx_bank_store.memory import ConceptBank
from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Entry
from tokencx_core.errors import InvalidBank
from tokencx_core.settings import Settings
from tokencx_worker.engine.concepts.evidence import Evidence, check_targets, compute_evidence
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.memory import halving, pass_size
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks import fingerprint
from tokencx_worker.engine.networks.heads import default_targets, give_both_sides
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.plain import Engine
from tokencx_worker.engine.solvers.nnls import MAX_RANK
from tokencx_worker.engine.tuned.checked import fast_vit
from tokencx_worker.engine.tuned.convolutions import packed_stages
from tokencx_worker.models.device import choose_device
from tokencx_worker.models.feature_maps import split_of
from tokencx_worker.models.loading import load_network, network_of
from tokencx_worker.passes.progress import OnProgress
from tokencx_worker.passes.reading import Decoded, Input, PhotoReader, batches

T = TypeVar("T")

Inputs = Tensor | Input | Sequence[Input]  # a batch of them; see `Input`


@dataclass(frozen=True)
class LoadedModel:
    spec: ModelSpec
    fingerprint: str  # of the weights, to which banks, saved concepts and caches are tied
    backbone: Backbone
    batch: int  # the most photos in one pass
    # A ViT in int8 or half precision, or a CNN with packed convolutions, which is still float32.
    fast_network: SplitNetwork | None = field(default=None, kw_only=True)
    tuned_engine: Engine | None = field(default=None, kw_only=True)  # a server's, checked and warm
    reader: PhotoReader = field(default_factory=PhotoReader, kw_only=True)

    @cached_property
    def engine(self) -> Engine | None:
        """The engine of Token-CX, or None for a model with no head or no feature map."""
        if self.tuned_engine or not (self.spec.has_concepts and self.spec.has_head):
            return self.tuned_engine
        return Engine(self.fast_network or self.network, batch=self.batch)

    @property
    def identity(self) -> tuple[object, ...]:
        """All that the model's outputs for an input depend on, for the keys of a cache."""
        spec = self.spec
        network = spec.architecture, spec.architecture_args, spec.sides
        return self.fingerprint, self.precision, spec.mean, spec.std, *network

    def read(self, entry: Entry) -> Decoded:
        """Return a photo as this model's input, or raise a `TokencxError` that says why not."""
        return self.reader.read(entry, self.spec)

    def batches(
        self, entries: Iterable[Entry], on_progress: OnProgress, most: int | None = None
    ) -> Iterator[list[Decoded]]:
        """Yield the first `most` readable photos in batches. The others are reported as skipped."""
        return batches(entries, self.read, self.batch, on_progress, most)

    def in_batches(self, run: Callable[[slice], T], count: int) -> Iterator[T]:
        """Yield `run` of each batch of `count` items. One that runs out of memory is halved."""
        for start in range(0, count, self.batch):
            yield from halving(run, min(start + self.batch, count), start)

    @property
    def precision(self) -> str:
        """Of `tokens` and `evidence`. `network` and `backbone` are always float32."""
        is_narrow = self.backbone.vit and self.fast_network not in (None, self.backbone.vit)
        return "fast" if is_narrow else "exact"

    @property
    def network(self) -> SplitNetwork:
        """The network as concepts need it, whether it is a ViT or not."""
        assert self.backbone.split, "The model has no concepts."
        return self.backbone.split

    def check_bank(self, bank: ConceptBank) -> None:
        """Raise unless the engine can read the bank on this model."""
        bank.check_weights(self.fingerprint)
        if bank.kind == "token_cx" and bank.recipe not in RECIPES:
            cause = f"uses the recipe {bank.recipe!r}, which this version of tokencx lacks"
        elif bank.block not in (offered := self.network.evidence_blocks):
            cause = f"reads block {bank.block}, and this model offers {offered[0]} to {offered[-1]}"
        elif bank.rank > MAX_RANK:
            cause = f"has rank {bank.rank}, and the limit is {MAX_RANK}"
        else:
            return
        raise InvalidBank(f"The bank {bank.name!r} {cause}; use another bank.")

    def tokens(self, photos: Inputs, block: int) -> Tensor:
        """Those that leave `block`: [photos, tokens, channels]."""

        network = self.fast_network or self.network

        def run(rows: slice) -> Tensor:
            return network.trunk(network.normalise(self._stacked(photos[rows])), block).float()

        return torch.cat(halving(run, len(photos)))

    def evidence(
        self, photos: Inputs, classes: Sequence[int | None], block: int, recipe: str
    ) -> Evidence:
        """For one class in each photo. None stands for the predicted class."""
        first = default_targets(self.spec.activation, 1)
        wanted = [first if class_id is None else (class_id,) for class_id in classes]
        network, targets = self.fast_network or self.network, torch.tensor(wanted)
        check_targets(targets, network.classes)
        targets = targets.to(network.device)

        def run(rows: slice) -> Evidence:
            pixels = self._stacked(photos[rows])
            return compute_evidence(network, pixels, targets[rows], block, RECIPES[recipe])

        return Evidence(*map(torch.cat, zip(*halving(run, len(photos)), strict=True)))

    def _stacked(self, photos: Inputs) -> Tensor:
        return stacked(photos).to(self.network.device)


def stacked(inputs: Inputs) -> Tensor:
    """Return a batch of inputs as one tensor."""
    if isinstance(inputs, Tensor):
        return inputs
    if isinstance(inputs, np.ndarray):
        return torch.from_numpy(inputs)
    exact = [getattr(each, "exact", None) for each in inputs]
    if all(each is None for each in exact):
        return torch.from_numpy(np.stack([*map(np.asarray, inputs)]))
    mean, std = np.array(
        next(each.levels for each in inputs if hasattr(each, "levels")), np.float32
    )
    floats = [
        ((pixels / np.float32(255) - mean) / std).transpose(2, 0, 1) if own is None else own
        for pixels, own in zip(inputs, exact, strict=True)
    ]
    return torch.from_numpy(np.stack([*map(np.asarray, floats)]))


def load_model(
    settings: Settings,
    spec: ModelSpec,
    *,
    may_be_fast: bool = False,
    weights: Mapping[str, Tensor] | None = None,
    device_lock: AbstractContextManager[object] | None = None,
) -> LoadedModel:
    """`weights` stand in for the stored ones. `device_lock` is held while the device is used.

    A caller that records the model's `precision` with its results says `may_be_fast`, and then
    follows `TOKENCX_PRECISION=fast`.
    """
    device = choose_device(settings)
    network = load_network(settings.home, spec) if weights is None else network_of(spec, weights)
    digest, most = fingerprint(network), pass_size(device)
    if spec.sides:
        give_both_sides(network, spec.sides)
    with device_lock or nullcontext():
        network = network.to(device)
        backbone = Backbone(
            network,
            spec.mean,
            spec.std,
            plain_vit=spec.plain_vit,
            activation=spec.activation,
            stages=split_of(spec, network),
        )
        fast: SplitNetwork | None = backbone.stages and packed_stages(backbone.stages)
        if may_be_fast and settings.precision == "fast" and backbone.vit:
            fast = fast_vit(backbone.vit, spec.block)
    batch, reader = min(settings.max_batch or most, most), PhotoReader.of(settings)
    return LoadedModel(spec, digest, backbone, batch, fast_network=fast, reader=reader)
