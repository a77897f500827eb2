"""One class's Token-CX basis, exemplars and diagnostics, from its photos' evidence."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, Protocol

import torch
from torch import Tensor

from tokencx_core.datasets import ClassPhotos
from tokencx_core.recipes import DEFAULT_RECIPE
from tokencx_core.schemas.build import BuildOptions
from tokencx_core.tasks import Floats
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.solvers.nmf import factorise
from tokencx_worker.engine.solvers.nnls import prepare, solve
from tokencx_worker.features.build.borrowing import FEW_PHOTOS, Loan
from tokencx_worker.features.build.exemplars import Sized, Strongest
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.reading import Input

_RANK, PER_CLASS = 4, 100


@dataclass(frozen=True)
class FittedClass:
    basis: Floats  # as the bank stores it
    strongest: Strongest
    diagnostics: dict[str, Any]


class Fitter(Protocol):
    """How one kind of bank is fitted. It is made from the model, the classes and the options."""

    format_version: Literal[1, 2]  # of the bank's config
    recipe: str
    rank: int
    per_class: int  # the most photos of one class
    seed: int
    borrows: bool  # whether a class with few photos waits for the others; see `borrowing`
    provenance: dict[str, Any]

    def read(self, class_id: int, inputs: Sequence[Input]) -> Tensor:
        """Return what is factorized of each photo in one batch: [photos, tokens, channels]."""

    def fit(
        self, class_id: int, rows: Tensor, photos: Sequence[Sized], stage: Callable[[str], None]
    ) -> FittedClass:
        """Fit one class to all that `read` gave. `stage` is told the name of each slow step."""


class TokenCxFitter:
    """Factorizes each class's evidence."""

    def __init__(
        self, model: LoadedModel, groups: Sequence[ClassPhotos], options: BuildOptions
    ) -> None:
        self._model, self.seed = model, options.seed
        self.format_version: Literal[1, 2] = 1
        self.recipe: str = options.recipe or DEFAULT_RECIPE
        self.rank, self.per_class = options.rank or _RANK, options.per_class or PER_CLASS
        fewest = min(self.per_class, *(len(group.entries) for group in groups))
        may_borrow = self.recipe == DEFAULT_RECIPE if options.borrow is None else options.borrow
        self.borrows = may_borrow and len(groups) > 1 and fewest < FEW_PHOTOS
        self.provenance: dict[str, Any] = {"borrow": True} if self.borrows else {}

    def read(self, class_id: int, inputs: Sequence[Input]) -> Tensor:
        targets, block = [class_id] * len(inputs), self._model.spec.block
        return self._model.evidence(inputs, targets, block, self.recipe).evidence[:, 0]

    def fit(
        self, class_id: int, rows: Tensor, photos: Sequence[Sized], stage: Callable[[str], None]
    ) -> FittedClass:
        return self.fit_with(None, rows, photos)

    def fit_with(self, loan: Loan | None, rows: Tensor, photos: Sequence[Sized]) -> FittedClass:
        """Fit one class, with the rows that it borrowed from others."""
        evidence = rows.to(self._model.network.device)
        return fit_class(evidence, photos, self.rank, self.seed, RECIPES[self.recipe], loan)


def fit_class(
    evidence: Tensor,
    photos: Sequence[Sized],
    rank: int,
    seed: int,
    recipe: Recipe,
    loan: Loan | None = None,
) -> FittedClass:
    """Factorize one class's evidence, [photos, patches, channels], which is not all zero.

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
        "photos": len(photos),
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
    for source, codes in zip(photos, activations, strict=True):
        strongest.add(source, codes)
    return FittedClass(basis, strongest, diagnostics)
