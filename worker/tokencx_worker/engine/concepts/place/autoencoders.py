"""Sparse autoencoders, the baselines that PLACE is compared with.

The plain one is a ReLU encoder under an L1 penalty (Bricken and others, 2023). The gated one
decides which codes are on apart from how large they are (Rajamanoharan and others, 2024).
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from tokencx_worker.engine.concepts.place.tokens import split_signs

_STEPS, _BATCH, _RATE = 600, 256, 3e-3
_PENALTY = 0.05  # on the codes' sum, where centred tokens have a mean squared length of 1


class Autoencoder(nn.Module):
    def __init__(self, rows: Tensor, rank: int, gated: bool, draws: torch.Generator) -> None:
        super().__init__()
        self._gated = gated
        self._mean = rows.mean(dim=0)
        self._scale = float((rows - self._mean).square().sum(dim=1).mean().sqrt()) or 1.0
        chosen = rows[torch.randint(len(rows), (rank,), generator=draws)]
        start = normalize(chosen - self._mean, dim=1)
        self.encoder, self.decoder = nn.Parameter(start / 2), nn.Parameter(start)
        self.centre = nn.Parameter(torch.zeros_like(self._mean))
        self.bias, self.size_bias, self.size_gain = (
            nn.Parameter(rows.new_zeros(rank)) for _ in range(3)
        )

    @property
    def rows(self) -> Tensor:
        """The concepts as a PLACE bank would hold them: [rank, 2 channels]."""
        return split_signs(normalize(self.decoder.detach(), dim=1))

    def encode(self, tokens: Tensor) -> Tensor:
        return self._gates_and_codes(tokens)[1]

    def decode(self, codes: Tensor) -> Tensor:
        return (codes @ normalize(self.decoder, dim=1) + self.centre) * self._scale + self._mean

    def loss(self, tokens: Tensor) -> Tensor:
        gates, codes = self._gates_and_codes(tokens)
        error = ((self.decode(codes) - tokens) / self._scale).square().sum()
        if self._gated:  # the gates learn by reconstructing through a frozen decoder
            rebuilt = gates @ normalize(self.decoder.detach(), dim=1) + self.centre.detach()
            error = error + (rebuilt - (tokens - self._mean) / self._scale).square().sum()
        return (error + _PENALTY * gates.sum()) / len(tokens)

    def _gates_and_codes(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        projected = ((tokens - self._mean) / self._scale - self.centre) @ self.encoder.T
        gates = (projected + self.bias).relu()
        if not self._gated:
            return gates, gates
        return gates, (gates > 0) * (projected * self.size_gain.exp() + self.size_bias).relu()


@torch.enable_grad()
def train_autoencoder(tokens: Tensor, rank: int, seed: int, *, gated: bool) -> Autoencoder:
    """tokens: [photos, groups, channels]."""
    rows, draws = tokens.flatten(0, 1), torch.Generator().manual_seed(seed)
    model = Autoencoder(rows, rank, gated, draws)
    adam = torch.optim.Adam(model.parameters(), _RATE, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(adam, _STEPS)
    for batch in torch.randint(len(rows), (_STEPS, _BATCH), generator=draws):
        adam.zero_grad()
        model.loss(rows[batch]).backward()
        adam.step()
        schedule.step()
    return model.requires_grad_(False)
