"""Token-CX as published (github.com/VuTrinhNguyenHoang/Token-CX)."""

from torch import Tensor

from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.maps import minmax
from tokencx_worker.engine.networks.rules import PLAIN


def evidence(tokens: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """E = relu(T G) w."""
    return (tokens * gradient).relu_().mul_(weights[..., None])


def maps(activations: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    """Heatmaps are sqrt(minmax(A)), and saliency is their sum, weighted by score."""
    heatmaps = minmax(activations).sqrt()
    return heatmaps, minmax((activations.amax(dim=-1, keepdim=True) * heatmaps).sum(dim=-2))


PUBLISHED = Recipe(PLAIN, evidence, maps)
