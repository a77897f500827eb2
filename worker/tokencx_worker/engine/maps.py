"""From concept activations to scores, heatmaps and saliency."""

from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import cosine_similarity, interpolate

EPSILON = 1e-8


def minmax(values: Tensor) -> Tensor:
    """Scale the last axis to [0, 1]. A flat map becomes zero."""
    low, high = values.aminmax(dim=-1, keepdim=True)
    return (values - low) / (high - low + EPSILON)


class ConceptMaps(NamedTuple):
    scores: Tensor  # [..., rank]
    shares: Tensor  # [..., rank]
    heatmaps: Tensor  # [..., rank, patches]
    saliency: Tensor  # [..., patches]
    explained_variance: Tensor  # [...]


def concept_maps(activations: Tensor, gram: Tensor, evidence: Tensor) -> ConceptMaps:
    """activations: [n, rank, patches]; gram: [n, rank, rank]; evidence: [n, patches, channels].

    At the least-squares optimum the residual is orthogonal to the fit, so the explained variance
    1 - |E - A B^T|^2 / |E|^2 equals |A B^T|^2 / |E|^2, which needs only the Gram matrix.
    """
    scores = activations.amax(dim=-1)
    totals = activations.sum(dim=-1)
    heatmaps = minmax(activations).sqrt()
    fitted = ((gram @ activations) * activations).sum(dim=(-2, -1))
    energy = evidence.norm(dim=-1).square().sum(dim=-1)
    return ConceptMaps(
        scores=scores,
        shares=totals / totals.sum(dim=-1, keepdim=True).clamp_min(EPSILON),
        heatmaps=heatmaps,
        saliency=minmax((scores[..., None] * heatmaps).sum(dim=-2)),
        explained_variance=(fitted / energy.clamp_min(EPSILON)).clamp(0, 1),
    )


def upsample(maps: Tensor, size: tuple[int, int]) -> Tensor:
    """[n, rows, columns] -> [n, height, width], bilinearly."""
    pixels: Tensor = interpolate(maps[:, None], size, mode="bilinear", align_corners=False)
    return pixels[:, 0]


def correlation(first: Tensor, second: Tensor) -> Tensor:
    """Pearson's, along the last axis. Two flat maps count as alike."""
    first, second = (x - x.mean(dim=-1, keepdim=True) for x in (first, second))
    both_flat = ~(first.any(dim=-1) | second.any(dim=-1))
    return cosine_similarity(first, second, dim=-1) + both_flat
