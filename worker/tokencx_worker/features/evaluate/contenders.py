"""What is compared: methods with their banks or sample counts, and two maps that know nothing."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil

import torch
from torch import Tensor

from tokencx_bank_store import Bank, BankStore
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption
from tokencx_core.methods import METHODS, TOKEN_CX, find_method
from tokencx_worker.engine.concepts.scores import ConceptMaps
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods import attribute
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.engine.plain import Engine

BASELINES = ("random", "centre")
_MOST_SAMPLES = 100_000
_RANDOM_CELL = 16


@dataclass(frozen=True)
class Contender:
    label: str
    method: str
    samples: int | None = None
    bank: Bank | None = None
    fits: bool = True

    @property
    def setup(self) -> str:
        """What its maps depend on, beside its label."""
        return self.bank.sha256 if self.bank else str(self.samples or "")


def choose_contenders(names: Sequence[str], spec: ModelSpec, store: BankStore) -> list[Contender]:
    """With no name, the one-pass methods that fit. The baselines always come last."""
    quick = [m.name for m in METHODS.values() if m.samples is None and m.fits(spec)]
    names = [each for name in names or quick for each in (METHODS if name == "all" else [name])]
    chosen = [_contender(name, spec, store) for name in names if name not in BASELINES]
    chosen += [Contender(name, name) for name in BASELINES]
    return list({contender.label: contender for contender in chosen}.values())


def _contender(text: str, spec: ModelSpec, store: BankStore) -> Contender:
    name, _, detail = text.partition(":")
    method = find_method(name)
    if not method.fits(spec):
        return Contender(name, name, fits=False)
    if name == TOKEN_CX:
        bank_name = detail or store.active(spec.name)
        if bank_name is None:
            return Contender(name, name)
        bank = store.open(spec, bank_name)
        if bank.kind == "token_cx":
            return Contender(f"{name}:{bank_name}", name, bank=bank)
        if not detail:
            return Contender(name, name)
        raise InvalidOption(
            f"{bank_name!r} is a PLACE bank, which explains no logit; name a Token-CX bank, or "
            "score PLACE with `tokencx evaluate --kind place`."
        )
    if not detail:
        return Contender(name, name, method.samples)
    if method.samples is None:
        raise InvalidOption(f"{name} draws no samples; write it without {':' + detail[:40]!r}.")
    if not (detail.isdecimal() and len(detail) < 9 and 2 <= int(detail) <= _MOST_SAMPLES):
        raise InvalidOption(f"In {text[:80]!r}, give 2 to {_MOST_SAMPLES} samples after the colon.")
    samples = int(detail)
    return Contender(name if samples == method.samples else f"{name}:{samples}", name, samples)


class ContenderMapper:
    """Makes any contender's map on one network.

    With `narrow`, Token-CX and the curves run on it. The other methods and metrics stay in
    float32, since they read changes of a logit that are as small as its rounding there.
    """

    def __init__(
        self, spec: ModelSpec, backbone: Backbone, seed: int, narrow: SplitViT | None = None
    ) -> None:
        self.spec, self.backbone, self._seed = spec, backbone, seed
        self._engine = Engine(narrow or backbone.split) if backbone.split else None
        self.curve_logits = (narrow or backbone).logits

    def map(self, contender: Contender, probe: Probe) -> Tensor:
        """[rows, columns], on the host."""
        size = self.spec.size
        if contender.method == "random":
            # As smooth as the others: noise at single pixels wins deletion by itself.
            # Cut from a wider map, since upsampling leaves a border's peaks the highest.
            rows, columns = (ceil(side / _RANDOM_CELL) + 2 for side in size)
            grid = torch.rand(1, rows, columns, generator=probe.generator())
            wider = upsample(grid, (rows * _RANDOM_CELL, columns * _RANDOM_CELL))[0]
            return wider[_RANDOM_CELL:, _RANDOM_CELL:][: size[0], : size[1]]
        if contender.method == "centre":
            offsets = ((torch.arange(side) + 0.5) / side - 0.5 for side in size)
            down, across = ((-(offset / 0.25).square() / 2).exp() for offset in offsets)
            return down.outer(across)
        if contender.method != TOKEN_CX:
            return attribute(contender.method, probe, contender.samples)
        return self._token_cx(contender, probe).saliency[0]

    def concepts(self, contender: Contender, probe: Probe) -> Tensor:
        """How strong each of Token-CX's concepts is: [rank, rows, columns]."""
        maps = self._token_cx(contender, probe)
        return maps.scores[0, :, None, None] * maps.heatmaps[0]

    def _token_cx(self, contender: Contender, probe: Probe) -> ConceptMaps:
        assert self._engine
        bank = contender.bank
        block = self.spec.block if bank is None else bank.block
        found = self._engine.explain(
            probe.image[None].cpu(), torch.tensor([[probe.target]]), bank, block
        )
        maps, grid = found.maps, self._engine.vit.grid
        return maps._replace(
            saliency=maps.saliency.unflatten(-1, grid), heatmaps=maps.heatmaps.unflatten(-1, grid)
        )

    @cached_property
    def randomised(self) -> "ContenderMapper":
        """On a copy with every weight matrix shuffled: the same values, and nothing learned."""
        network = copy.deepcopy(self.backbone.network)
        draws = torch.Generator().manual_seed(self._seed)
        for weight in network.parameters():
            if weight.ndim > 1:
                order = torch.randperm(weight.numel(), generator=draws).to(weight.device)
                weight.copy_(weight.flatten()[order].view_as(weight))
        return ContenderMapper(self.spec, self.backbone.on(network), self._seed)
