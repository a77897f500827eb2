"""What is compared: methods with their banks or sample counts, and two maps that know nothing."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil

import torch
from torch import Tensor

from tokencx_bank_store.memory import ConceptBank
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption, option
from tokencx_core.methods import METHODS, TOKEN_CX, find_method
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.methods import attribute
from tokencx_worker.engine.methods.probe import Probe
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.explainer.outcomes import ClassMaps
from tokencx_worker.models.loaded import LoadedModel

BASELINES = ("random", "centre")
_MOST_SAMPLES = 100_000
_RANDOM_CELL = 16

FindBank = Callable[[str | None], ConceptBank | None]  # by name; None asks for the default one


@dataclass(frozen=True)
class Contender:
    label: str
    method: str
    samples: int | None = None
    bank: ConceptBank | None = None
    fits: bool = True

    @property
    def setup(self) -> str:
        """What its maps depend on, beside its label."""
        return self.bank.sha256 if self.bank else str(self.samples or "")


def choose_contenders(
    names: Sequence[str], spec: ModelSpec, find_bank: FindBank
) -> list[Contender]:
    """Return the named methods, or else the one-pass methods that fit, and then the baselines."""
    quick = [m.name for m in METHODS.values() if m.samples is None and m.fits(spec)]
    names = [each for name in names or quick for each in (METHODS if name == "all" else [name])]
    chosen = [_contender(name, spec, find_bank) for name in names if name not in BASELINES]
    chosen += [Contender(name, name) for name in BASELINES]
    return list({contender.label: contender for contender in chosen}.values())


def _contender(text: str, spec: ModelSpec, find_bank: FindBank) -> Contender:
    name, _, detail = text.partition(":")
    method = find_method(name)
    if not method.fits(spec):
        return Contender(name, name, fits=False)
    if name == TOKEN_CX:
        bank = find_bank(detail or None)
        if bank and bank.kind == "token_cx":
            return Contender(f"{name}:{bank.name}", name, bank=bank)
        if not detail:
            return Contender(name, name)
        raise InvalidOption(
            f"{detail!r} is no Token-CX bank, so it explains no logit; name one that is, or "
            f"score PLACE with {option('kind', 'place')}."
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

    In fast precision, Token-CX and the curves run on the fast network. The other methods and
    metrics stay in float32, since they read changes of a logit that are as small as its rounding.
    """

    def __init__(self, model: LoadedModel, seed: int) -> None:
        self.model, self.spec, self.backbone, self._seed = model, model.spec, model.backbone, seed
        self.curve_logits = (model.fast_network or model.backbone).logits

    def map(self, contender: Contender, probe: Probe) -> Tensor:
        """Return the contender's saliency map, [rows, columns], on the host."""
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
        return torch.from_numpy(self._token_cx(contender, probe).saliency)

    def concepts(self, contender: Contender, probe: Probe) -> Tensor:
        """Return how strong each of Token-CX's concepts is: [rank, rows, columns]."""
        found = self._token_cx(contender, probe).concepts
        assert found is not None
        return torch.from_numpy(found.scores[:, None, None] * found.heatmaps)

    def _token_cx(self, contender: Contender, probe: Probe) -> ClassMaps:
        explainer = ModelExplainer(self.model, contender.bank)
        return explainer.maps(probe.image[None].cpu(), torch.tensor([probe.target]))[0].classes[0]

    @cached_property
    @torch.no_grad()
    def randomised(self) -> "ContenderMapper":
        """A mapper on a copy with each weight matrix shuffled, which leaves nothing learned."""
        network = copy.deepcopy(self.backbone.network)
        draws = torch.Generator().manual_seed(self._seed)
        for weight in network.parameters():
            if weight.ndim > 1:
                order = torch.randperm(weight.numel(), generator=draws).to(weight.device)
                weight.copy_(weight.flatten()[order].view_as(weight))
        backbone = self.backbone.on(network)
        model = replace(self.model, backbone=backbone, fast_network=None, tuned_engine=None)
        return ContenderMapper(model, self._seed)
