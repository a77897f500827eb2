"""How sparse concepts are, and how alike two sets of them. A basis has one concept a row."""

from collections.abc import Sequence
from itertools import combinations

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from sklearn.linear_model import Lasso
from torch import Tensor
from torch.nn.functional import normalize

_ALPHA, _FOLDS = 0.1, 5


def stability(bases: Sequence[Tensor]) -> float:
    """W-Stab: the mean cosine of the best one-to-one matching, over all pairs of bases."""
    pairs = (_cosines(*pair).numpy() for pair in combinations(bases, 2))
    return float(np.mean([c[linear_sum_assignment(c, maximize=True)].mean() for c in pairs]))


def max_cosine(reference: Tensor, tested: Tensor) -> float:
    """MCS: each reference concept's best cosine with any tested one, averaged."""
    return float(_cosines(reference, tested).amax(dim=1).mean())


def code_agreement(reference: Tensor, tested: Tensor) -> float:
    """CMCS: how well a Lasso on the tested codes predicts each reference concept's, by Pearson's r.

    Both are [photos, groups, rank]. Each photo is predicted by a fit that has not seen it.
    """
    wanted, given = (_standardised(side.cpu().double()).numpy() for side in (reference, tested))
    folds = np.arange(len(reference)).repeat(reference.shape[1]) % _FOLDS
    predicted = np.zeros_like(wanted)
    for fold in set(folds):
        lasso = Lasso(_ALPHA, precompute=True).fit(given[folds != fold], wanted[folds != fold])
        predicted[folds == fold] = lasso.predict(given[folds == fold]).reshape(-1, wanted.shape[1])
    correlations = (_standardised(torch.from_numpy(predicted)).numpy() * wanted).mean(axis=0)
    return float(correlations.sum() / max(wanted.any(axis=0).sum(), 1))  # of those that fire


def _standardised(codes: Tensor) -> Tensor:
    rows = codes.flatten(0, -2)
    return (rows - rows.mean(dim=0)) / rows.std(dim=0, correction=0).clamp_min(1e-12)


def _cosines(first: Tensor, second: Tensor) -> Tensor:
    return (normalize(first, dim=1) @ normalize(second, dim=1).T).cpu()
