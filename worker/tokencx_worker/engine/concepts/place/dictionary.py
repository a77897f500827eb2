"""A fitted basis at work: tokens to codes, codes to tokens, and codes to maps."""

from torch import Tensor

from tokencx_worker.engine.concepts.place.tokens import join_signs, split_signs
from tokencx_worker.engine.concepts.scores import ConceptMaps
from tokencx_worker.engine.maps import EPSILON, minmax
from tokencx_worker.engine.solvers.nnls import Tables, prepare, solve_until_settled


class Dictionary:
    def __init__(self, rows: Tensor) -> None:
        """rows: W, [rank, 2 channels], each of unit length or zero."""
        self.rows = rows
        self._signed = join_signs(rows)
        self._tables = Tables(*(part.to(rows.device) for part in prepare(rows.T[None].cpu())))

    def encode(self, tokens: Tensor) -> Tensor:
        """min over u >= 0 of |a - u W| for each token: [..., channels] -> [..., rank]."""
        codes = solve_until_settled(split_signs(tokens).flatten(0, -2), self._tables).T
        return codes.reshape(*tokens.shape[:-1], -1)

    def decode(self, codes: Tensor) -> Tensor:
        return codes @ self._signed

    def explained_variance(self, tokens: Tensor, codes: Tensor) -> float:
        """1 - |Z - Z'|^2 / |Z|^2."""
        error = (tokens - self.decode(codes)).square().sum()
        return float((1 - error / tokens.square().sum().clamp_min(1e-30)).clamp(0, 1))

    def maps(self, patches: Tensor, importance: Tensor | None) -> ConceptMaps:
        """One photo's. patches: [patches, channels]; importance: [rank].

        The saliency sums the codes by importance, or else so that the highest scores count most.
        """
        codes = self.encode(patches)
        scores, totals = codes.amax(dim=0), codes.sum(dim=0)
        heatmaps = codes.T / scores[:, None].clamp_min(EPSILON)
        shares = totals / totals.sum().clamp_min(EPSILON)
        weights = scores.square() if importance is None else importance
        return ConceptMaps(
            scores=scores,
            shares=shares,
            heatmaps=heatmaps,
            saliency=minmax(codes @ (weights / weights.sum().clamp_min(1e-30))),
            explained_variance=codes.new_tensor(self.explained_variance(patches, codes)),
            region_evidence=codes.new_empty(len(scores), 0),
        )
