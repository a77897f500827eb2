"""Concept activation vectors and their scores (Kim et al., ICML 2018).

A `ByLayer` of directions holds [runs, channels] for each layer; one of activations or gradients
holds [photos, channels].
"""

from collections.abc import Sequence

import torch
from scipy.stats import rankdata
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_worker.features.concept_test.activations import ByLayer

L2 = 0.1  # the loss is the mean logistic loss, with balanced classes, plus L2 / 2 * |w|^2
_MOST_STEPS = 50


def fit_cavs(sides: Sequence[tuple[ByLayer, ByLayer]]) -> ByLayer:
    """Fit one CAV for each pair of concept photos and other photos. All pairs have one size."""
    concept, other = (zip(*side, strict=True) for side in zip(*sides, strict=True))
    return [_normals(torch.stack(a), torch.stack(b)) for a, b in zip(concept, other, strict=True)]


def _normals(concept: Tensor, other: Tensor) -> Tensor:
    """Two of [runs, photos, channels] -> logistic regressions' unit normals: [runs, channels].

    Newton's method on all runs at once, since a test has hundreds of these small problems. The
    normal is a weighted sum of the photos, so the unknowns are those weights and the bias.
    """
    rows = torch.cat([concept, other], dim=1).double()
    rows -= rows.mean(dim=1, keepdim=True)
    runs, count, _ = rows.shape
    gram, is_concept = rows @ rows.mT, (torch.arange(count) < concept.shape[1]).double()
    balance = (is_concept / concept.shape[1] + (1 - is_concept) / other.shape[1]) / 2
    logits = rows.new_zeros(runs, count)
    for _ in range(_MOST_STEPS):
        chance = logits.sigmoid()
        curvature = balance * (chance * (1 - chance)).clamp_min(1e-12)
        wanted = logits + balance * (is_concept - chance) / curvature
        sides = torch.stack([wanted, torch.ones_like(wanted)], dim=-1)
        free, by_bias = torch.linalg.solve(gram + (L2 / curvature).diag_embed(), sides).unbind(-1)
        bias = free.sum(dim=1, keepdim=True) / by_bias.sum(dim=1, keepdim=True)
        weights = (free - bias * by_bias)[:, None]
        before, logits = logits, (weights @ gram)[:, 0] + bias
        if (logits - before).abs().max() < 1e-4:
            break
    return normalize((weights @ rows)[:, 0], dim=1, eps=1e-30).float()


def tcav_scores(gradients: ByLayer, directions: ByLayer) -> Tensor:
    """Return the share of photos whose logit rises along each direction: [layers, runs]."""
    rises = [slopes @ along.T > 0 for slopes, along in zip(gradients, directions, strict=True)]
    return torch.stack(rises).double().mean(dim=1)


def cosines(activations: ByLayer, centres: ByLayer, directions: ByLayer) -> Tensor:
    """Return cos(h - centre, direction) for each photo: [layers, runs, photos]."""
    return torch.stack(
        [
            normalize(along, dim=1) @ normalize(rows - centre, dim=1).T
            for rows, centre, along in zip(activations, centres, directions, strict=True)
        ]
    )


def auc(concept: Tensor, other: Tensor) -> Tensor:
    """Return the chance that a concept photo ranks above another photo. Ties count as half."""
    count = concept.shape[-1]
    ranks = torch.from_numpy(rankdata(torch.cat([concept, other], dim=-1).numpy(), axis=-1))
    return (ranks[..., :count].double().mean(dim=-1) - (count + 1) / 2) / other.shape[-1]
