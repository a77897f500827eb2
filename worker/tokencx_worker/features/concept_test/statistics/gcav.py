"""Global concept activation vectors (He et al., arXiv 2508.21197): three stages, each then frozen.

Embeddings are [layers, runs, size]. They are small and the stages short, so that a test fits two
CPU cores. Every function draws from torch's global generator.
"""

from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, normalize

from tokencx_worker.features.concept_test.activations import ByLayer

_AUTOENCODER_STEPS, _ALIGNMENT_STEPS, _FUSION_STEPS = 100, 100, 90
_NOISE = 0.1  # of the standard deviation of a CAV's entries
_TEMPERATURE = 0.1
_KEEP_WEIGHT, VARIANCE_WEIGHT = 3.0, 3.0


class Autoencoders:
    """Stage 1: one for each layer, into a space of one size. Embeddings have unit length."""

    def __init__(self, cavs: ByLayer) -> None:
        self.size = 256 if max(layer.shape[1] for layer in cavs) > 128 else 64
        self._coders = [self._fit(layer) for layer in cavs]

    def encode(self, cavs: ByLayer) -> Tensor:
        pairs = zip(self._coders, cavs, strict=True)
        return normalize(torch.stack([encoder(layer) for (encoder, _), layer in pairs]), dim=-1)

    def decode(self, embeddings: Tensor) -> ByLayer:
        """One embedding for each run, [runs, size], is decoded in every layer."""
        pairs = zip(self._coders, embeddings.expand(len(self._coders), -1, -1), strict=True)
        return [normalize(decoder(layer), dim=-1) for (_, decoder), layer in pairs]

    def _fit(self, cavs: Tensor) -> tuple[nn.Module, nn.Module]:
        def coder(inputs: int, outputs: int) -> nn.Module:
            wide = 2 * self.size
            layers = nn.Linear(inputs, wide), nn.ReLU(), nn.Dropout(0.5), nn.Linear(wide, outputs)
            return nn.Sequential(nn.RMSNorm(inputs, elementwise_affine=False), *layers)

        encoder, decoder = coder(cavs.shape[1], self.size), coder(self.size, cavs.shape[1])
        both, noise = nn.Sequential(encoder, decoder), _NOISE * cavs.std(dim=1, keepdim=True)

        def loss(_: int) -> Tensor:
            noisy = cavs + noise * torch.randn_like(cavs)
            return 1 - cosine_similarity(both(noisy), noisy).mean()

        _train(both, loss, _AUTOENCODER_STEPS, rate=1e-3)
        return encoder, decoder


def align(concept: Tensor, random: Tensor) -> Tensor:
    """Stage 2: draws a concept's layers together, and away from the CAVs of random pairs."""
    _, runs, size = concept.shape
    wide = 2 * size

    def hidden(inputs: int) -> Iterable[nn.Module]:
        return nn.Linear(inputs, wide), nn.LayerNorm(wide), nn.GELU(), nn.Dropout(0.1)

    head = nn.Sequential(*hidden(size), *hidden(wide), last := nn.Linear(wide, size))
    for linear in head:
        if isinstance(linear, nn.Linear):
            nn.init.kaiming_normal_(linear.weight, mode="fan_out")
            nn.init.zeros_(linear.bias)
    nn.init.zeros_(last.weight)  # so that it starts from the embeddings, which have unit length

    def project(embeddings: Tensor) -> Tensor:
        return normalize(embeddings + head(embeddings) / size**0.5, dim=-1)

    def loss(_: int) -> Tensor:
        drawn = random[:, torch.randperm(random.shape[1])[:runs]]
        anchors, negatives = project(torch.stack([concept, drawn]))
        positives = anchors.flip(0)[:, torch.randperm(runs)]
        alike = torch.cat([(anchors * positives).sum(-1, keepdim=True), anchors @ negatives.mT], -1)
        contrast = -(alike / _TEMPERATURE).log_softmax(dim=-1)[..., 0].mean()
        # Each embedding is an anchor once and a positive once.
        keep = 2 * (1 - (anchors * concept).sum(dim=-1).mean())
        return contrast.add(keep, alpha=_KEEP_WEIGHT)

    _train(head, loss, _ALIGNMENT_STEPS, rate=1e-3, decay=0.01)
    return project(concept)


def fuse(
    aligned: Tensor, coders: Autoencoders, gradients: ByLayer, variance_weight: float
) -> Tensor:
    """Stage 3: one embedding for each run, [runs, size], whose scores agree across layers."""
    layers, runs, size = aligned.shape
    fusion = _Fusion(layers, size)
    wanted, slopes = coders.decode(aligned), [normalize(layer, dim=1) for layer in gradients]

    def loss(step: int) -> Tensor:
        batch = torch.randperm(runs)[:4]
        found = coders.decode(fusion(aligned[:, batch]))
        kept = torch.stack([(u * v[batch]).sum(dim=1) for u, v in zip(found, wanted, strict=True)])
        cosines = torch.stack([u @ slope.T for u, slope in zip(found, slopes, strict=True)])
        soft = (cosines * min(1.2**step, 1000)).sigmoid()
        scores = ((cosines > 0) + (soft - soft.detach())).mean(dim=-1)
        variance = scores.var(dim=0, correction=int(layers > 1)).mean()
        return variance_weight * variance + 1 - kept.mean()

    _train(fusion, loss, _FUSION_STEPS, rate=5e-4)
    fused: Tensor = fusion(aligned)
    return fused


class _Fusion(nn.Module):
    def __init__(self, layers: int, size: int) -> None:
        super().__init__()
        self.places = nn.Parameter(torch.randn(layers, 1, size))
        self.block = nn.TransformerEncoderLayer(size, 4, dim_feedforward=256, dropout=0.1)
        self.out = nn.Linear(size, size)

    def forward(self, aligned: Tensor) -> Tensor:
        # At unit length, the embeddings would drown in the places.
        tokens = aligned * aligned.shape[-1] ** 0.5 + self.places
        fused: Tensor = self.out(self.block(tokens).mean(dim=0))
        return fused


@torch.enable_grad()
def _train(
    module: nn.Module, loss: Callable[[int], Tensor], steps: int, rate: float, decay: float = 0
) -> None:
    optimiser = torch.optim.AdamW(module.parameters(), rate, weight_decay=decay, fused=True)
    for step in range(steps):
        loss(step).backward()
        optimiser.step()
        optimiser.zero_grad()
    module.eval().requires_grad_(False)
