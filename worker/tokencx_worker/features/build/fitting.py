"""One class's Token-CX basis, exemplars and diagnostics, from its photos' evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tokencx_core.tasks import Floats, Pixels
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.solvers.nmf import factorise
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.features.build.borrowing import Loan
from tokencx_worker.features.build.exemplars import Strongest
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.reading import Sample


@dataclass(frozen=True)
class FittedClass:
    basis: Floats  # as the bank stores it
    strongest: Strongest
    diagnostics: dict[str, Any]


@dataclass(frozen=True)
class TokenCxFitter:
    model: LoadedModel
    rank: int
    seed: int
    recipe: str
    borrows: bool = False

    @property
    def provenance(self) -> dict[str, Any]:
        return {"borrow": True} if self.borrows else {}

    def read(self, class_id: int, photos: Sequence[Pixels]) -> Tensor:
        targets, block = [class_id] * len(photos), self.model.spec.block
        return self.model.evidence(photos, targets, block, self.recipe).evidence[:, 0]

    def fit(
        self, class_id: int, rows: Tensor, samples: Sequence[Sample], stage: Callable[[str], None]
    ) -> FittedClass:
        return self.fit_with(None, rows, samples)

    def fit_with(self, loan: Loan | None, rows: Tensor, samples: Sequence[Sample]) -> FittedClass:
        evidence = rows.to(self.model.network.device)
        return fit_class(evidence, samples, self.rank, self.seed, RECIPES[self.recipe], loan)


def fit_class(
    evidence: Tensor,
    samples: Sequence[Sample],
    rank: int,
    seed: int,
    recipe: Recipe,
    loan: Loan | None = None,
) -> FittedClass:
    """evidence: [photos, patches, channels], not all zero.

    Exemplars and errors come from the exact NNLS on the final basis, as an explanation's do.
    """
    rows = evidence.flatten(0, 1)
    if loan is not None:
        rows = torch.cat([rows, loan.rows.to(rows)])
    fitted = factorise(rows[rows.any(dim=1)], rank, seed)  # zero rows change nothing
    tables = prepare(fitted.basis[None], recipe.exclusivity)
    activations = [solve(photo[None], tables)[0] for photo in evidence]
    energy = error = 0.0
    for photo, codes in zip(evidence, activations, strict=True):
        energy += float(photo.square().sum())
        error += float((photo - codes.mT @ tables.columns[0]).square().sum())
    diagnostics = {
        "photos": len(samples),
        "borrowed_from": [] if loan is None else loan.lenders,
        "relative_error": (error / energy) ** 0.5,
        "initial_relative_error": fitted.initial_error,
        "explained_variance": 1 - error / energy,
        "reconstruction_squared_error": error,
        "input_squared_norm": energy,
        "nmf_epochs": fitted.epochs,
        "nmf_solver": "hals",
        "nmf_init": "nndsvda",
    }
    basis = tables.columns[0].mT.contiguous().cpu().numpy()
    strongest = Strongest()
    for sample, codes in zip(samples, activations, strict=True):
        strongest.add(sample, codes)
    return FittedClass(basis, strongest, diagnostics)
