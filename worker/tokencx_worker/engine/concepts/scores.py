"""From concept activations to scores, heatmaps and saliency."""

from typing import NamedTuple

from torch import Tensor

from tokencx_worker.engine.concepts.recipes.published import PUBLISHED
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.maps import EPSILON


class ConceptMaps(NamedTuple):
    scores: Tensor  # [..., rank]
    shares: Tensor  # [..., rank]
    heatmaps: Tensor  # [..., rank, patches]
    saliency: Tensor  # [..., patches]
    explained_variance: Tensor  # [...]
    # [..., rank, channels]: the evidence under each squared heatmap. PLACE's has no channels.
    region_evidence: Tensor


def concept_maps(
    activations: Tensor, energy_form: Tensor, evidence: Tensor, recipe: Recipe = PUBLISHED
) -> ConceptMaps:
    """activations: [n, rank, patches]; evidence: [n, patches, channels]; and see `Tables`."""
    lengths, totals = evidence.norm(dim=-1), activations.sum(dim=-1)
    heatmaps, saliency = recipe.maps(activations, lengths)
    explained = ((energy_form @ activations) * activations).sum(dim=(-2, -1))
    energy = lengths.square().sum(dim=-1)
    return ConceptMaps(
        scores=activations.amax(dim=-1),
        shares=totals / totals.sum(dim=-1, keepdim=True).clamp_min(EPSILON),
        heatmaps=heatmaps,
        saliency=saliency,
        explained_variance=(explained / energy.clamp_min(EPSILON)).clamp(0, 1),
        region_evidence=heatmaps.square() @ evidence,
    )
