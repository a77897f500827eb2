"""The bank whose concepts an audit examines, and their maps in the surveyed photos.

A bank only knows what its own photos showed, so an audit fits one to the audited photos unless the
user names another. That bank holds no pictures, and is never activated.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from tokencx_bank_store import BankConfig
from tokencx_bank_store.memory import ConceptBank, MemoryBank
from tokencx_core.recipes import DEFAULT_RECIPE
from tokencx_worker.engine.concepts.bases import load_tables
from tokencx_worker.engine.concepts.evidence import evidence_of_tokens
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.versus import NO_CLASS
from tokencx_worker.engine.maps import EPSILON
from tokencx_worker.engine.solvers.nnls import solve
from tokencx_worker.features.audit.stages import Stage
from tokencx_worker.features.audit.survey import Survey, Surveyed, evenly, network_of
from tokencx_worker.features.build.fitting import fit_class
from tokencx_worker.passes.cache import cache_key
from tokencx_worker.passes.checks import finite

MIN_PHOTOS = 3  # of a class, to show what recurs
_RANK = 6  # two more than usual, so that a mark need not share a concept with a part
_PER_CLASS = 60
_MIN_COVERAGE = 0.6  # of the variance that a class's basis explained in its own photos


@dataclass(frozen=True, eq=False)
class BankMaps:
    """Computes a bank's maps from the survey's tokens, when they are first asked for."""

    survey: Survey
    bank: ConceptBank
    _known: dict[tuple[Surveyed, int], Tensor] = field(default_factory=dict)

    @property
    def classes(self) -> list[int]:
        """The classes that have both photos and a basis."""
        return [at for at in self.survey.explained_for if self.bank.basis(at) is not None]

    def of(self, photos: Sequence[Surveyed], class_id: int) -> Tensor:
        """Return [photos, rank, rows, columns], as shares of each photo's strongest evidence.

        For a photo that was mistaken for this class, they explain the class over the true one.
        """
        if missing := [photo for photo in photos if (photo, class_id) not in self._known]:
            maps = self._solve(missing, class_id)[1].unflatten(2, self.survey.model.network.grid)
            self._known.update(((p, class_id), own) for p, own in zip(missing, maps, strict=True))
        return torch.stack([self._known[photo, class_id] for photo in photos])

    def blind_classes(self) -> list[int]:
        """Return the classes that the bank lacks, or whose evidence here it mostly cannot fit."""
        blind = []
        for class_id, photos in self.survey.explained_for.items():
            if len(photos) < MIN_PHOTOS:
                continue
            if (basis := self.bank.basis(class_id)) is None:
                blind.append(class_id)
                continue
            evidence, codes = self._solve(sample_of(self.survey, class_id), class_id)
            error = (evidence - codes.mT @ torch.tensor(basis).T).square().sum()
            explained = 1 - float(error / evidence.square().sum().clamp_min(EPSILON))
            usual = self.bank.diagnostics(class_id).get("explained_variance") or 0
            if explained < _MIN_COVERAGE * usual:
                blind.append(class_id)
        return blind

    def _solve(self, photos: Sequence[Surveyed], class_id: int) -> tuple[Tensor, Tensor]:
        evidence = _evidence(self.survey, photos, class_id, self.bank.recipe)
        evidence /= evidence.norm(dim=2).amax(dim=1).clamp_min(EPSILON)[:, None, None]
        return evidence, solve(evidence, load_tables(self.bank, [class_id] * len(photos)))


def sample_of(survey: Survey, class_id: int) -> list[Surveyed]:
    """Return the photos from which a class's concepts are taken.

    Photos that were mistaken for the class are among them, since no concept could otherwise show
    what misled the model.
    """
    return evenly(survey.explained_for[class_id], _PER_CLASS)


def fit_bank(survey: Survey, seed: int, stage: Stage) -> MemoryBank | None:
    """Fit a bank to the surveyed photos. Return None if none of them shows any evidence.

    Its name follows from its content, so that the same audit gives the same bank again.
    """
    model = survey.model
    config = BankConfig(
        model=model.spec.name,
        recipe=DEFAULT_RECIPE,
        rank=_RANK,
        block=survey.block,
        fingerprint=model.fingerprint,
        provenance={"source": "an audit", "per_class": _PER_CLASS, "seed": seed, "crops": False},
    )
    bank = MemoryBank(model.spec, "audit", config)
    classes = [at for at, photos in survey.explained_for.items() if len(photos) >= MIN_PHOTOS]
    classes = classes or [*survey.explained_for]
    for done, class_id in enumerate(classes, start=1):
        photos = sample_of(survey, class_id)
        evidence = _evidence(survey, photos, class_id, DEFAULT_RECIPE).to(model.network.device)
        if evidence.any():
            # The two sets may hold the same names.
            sources = [
                (replace(p.entry, relative="against/" * p.is_against + p.entry.relative), p.size)
                for p in photos
            ]
            fit = fit_class(evidence, sources, _RANK, seed, RECIPES[DEFAULT_RECIPE])
            bank.add_class(class_id, fit.basis, fit.strongest.exemplars(), fit.diagnostics)
        stage.reach(done / len(classes))
    if not bank.done:
        return None
    bank.name = f"audit-{bank.sha256[:8]}"
    return bank


def _evidence(survey: Survey, photos: Sequence[Surveyed], class_id: int, recipe: str) -> Tensor:
    """Return [photos, patches, channels] on the host. Only the blocks after the survey's run."""
    model, network = survey.model, network_of(survey.model)
    versus = [p.classes[0] if class_id not in p.classes else NO_CLASS for p in photos]
    keys = [
        cache_key(model.identity, "evidence", survey.block, recipe, class_id, other, photo.digest)
        for photo, other in zip(photos, versus, strict=True)
    ]
    found = {at: stored for at, key in enumerate(keys) if (stored := survey.cache.find(key))}
    missing = [at for at in range(len(photos)) if at not in found]

    def run(rows: slice) -> None:
        part, device = missing[rows], network.device
        tokens = torch.stack([survey.tokens(photos[at]) for at in part]).to(device, network.dtype)
        targets = torch.full((len(part), 1), class_id, device=device)
        others = torch.tensor([versus[at] for at in part], device=device)
        own = evidence_of_tokens(network, tokens, targets, survey.block, RECIPES[recipe], others)
        for at, evidence in zip(part, finite(own.evidence[:, 0]).half(), strict=True):
            found[at] = survey.cache.put(keys[at], {"evidence": evidence})

    list(model.in_batches(run, len(missing)))
    return torch.stack([found[at]["evidence"] for at in range(len(photos))]).float()
