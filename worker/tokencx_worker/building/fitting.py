"""One class's basis, exemplars and diagnostics, from its photos' evidence."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Any

from torch import Tensor

from tokencx_bank_store import Exemplar
from tokencx_core.tasks import Floats
from tokencx_worker.engine.recipes.recipe import Recipe
from tokencx_worker.engine.solvers.nmf import factorise
from tokencx_worker.engine.solvers.nnls import prepare, solve

EXEMPLARS = 10


@dataclass(frozen=True)
class Sample:
    rel_path: str
    width: int
    height: int


@dataclass(frozen=True)
class FittedClass:
    basis: Floats  # [channels, rank]
    exemplars: list[Exemplar]
    diagnostics: dict[str, Any]


def fit_class(
    evidence: Tensor, samples: Sequence[Sample], rank: int, seed: int, recipe: Recipe
) -> FittedClass:
    """evidence: [photos, patches, channels], not all zero.

    Exemplars and errors come from the exact NNLS on the final basis, as an explanation's do.
    """
    rows = evidence.flatten(0, 1)
    fitted = factorise(rows[rows.any(dim=1)], rank, seed)  # zero rows change nothing
    tables = prepare(fitted.basis[None], recipe.exclusivity)
    activations = [solve(photo[None], tables)[0] for photo in evidence]
    energy = error = 0.0
    for photo, codes in zip(evidence, activations, strict=True):
        energy += float(photo.square().sum())
        error += float((photo - codes.mT @ tables.columns[0]).square().sum())
    diagnostics = {
        "photos": len(samples),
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
    return FittedClass(basis, _exemplars(activations, samples), diagnostics)


def _exemplars(activations: Sequence[Tensor], samples: Sequence[Sample]) -> list[Exemplar]:
    """For each concept, the photos where it fires most, each with its strongest patch."""
    peaks = [[part.tolist() for part in codes.max(dim=1)] for codes in activations]
    exemplars = []
    for concept in range(len(activations[0])):
        firing = [
            (values[concept], patches[concept], sample)
            for (values, patches), sample in zip(peaks, samples, strict=True)
            if values[concept] > 0
        ]
        best = sorted(firing, key=lambda entry: -entry[0])[:EXEMPLARS]
        for place, (activation, patch, sample) in enumerate(best, start=1):
            path = os.fsencode(sample.rel_path).decode(errors="replace")  # parquet holds UTF-8
            exemplars.append(
                Exemplar(
                    concept=concept,
                    rank=place,
                    image_id=PurePosixPath(path).stem,
                    rel_path=path,
                    width=sample.width,
                    height=sample.height,
                    patch_id=patch,
                    activation=activation,
                )
            )
    return exemplars
