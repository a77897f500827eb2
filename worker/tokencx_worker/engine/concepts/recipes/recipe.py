"""What a recipe decides. A bank is built with one, and is always read with the same."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from tokencx_worker.engine.networks.rules import Rules


@dataclass(frozen=True)
class Recipe:
    # How the gradients pass the blocks above the evidence block.
    rules: Rules
    # T and G [n, patches, channels], and w [n, patches] -> E, at any scale.
    evidence: Callable[..., Tensor]
    # Activations [n, rank, patches], and the lengths of E's rows [n, patches]
    # -> heatmaps and saliency.
    maps: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]
    # From 0 to below 1: the price of two concepts in one patch. See `nnls.prepare`.
    exclusivity: float = 0.0
    # Whether `evidence` also takes the patches' rows and columns.
    reads_grid: bool = False

    def evidence_on(
        self, grid: tuple[int, int], tokens: Tensor, gradient: Tensor, weights: Tensor
    ) -> Tensor:
        return self.evidence(tokens, gradient, weights, *([grid] if self.reads_grid else []))
