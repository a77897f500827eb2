"""PLACE's fit: min over U, W >= 0 of |A - U W|^2 + lambda * L, for one of two terms L.

    L_Gram = the sum over photos of |Z Z^T - Z' Z'^T|^2, where Z' is U W with its signs joined
    L_KL   = the sum over photos of KL(p | p'), the predictions from Z and from Z'

HALS solves the plain objective, and that is where the others start. They take Adam steps on U and
on W in turn, clamped at zero. A's products stay the same during a turn, so its steps are cheap.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Protocol

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.place.tokens import Tokens, join_signs, split_signs
from tokencx_worker.engine.networks.heads import divergence
from tokencx_worker.engine.solvers.nmf import warm_start

Logits = Callable[[Tensor, Tensor], Tensor]  # prefix and groups -> [photos, classes]
Gradient = Callable[[Tensor], Tensor]

WEIGHT = 0.1  # lambda * L at the start, as a share of |A - U W|^2
_HALS_EPOCHS = 50
_KL_PHOTOS = 4
_PEAK_PHOTOS = 10
_TINY = 1e-30


@dataclass(frozen=True)
class Fit:
    """Of tokens that were divided by `scale`, so that no step size depends on the backbone."""

    tokens: Tokens
    scale: Tensor
    matrix: Tensor  # A: [photos * groups, 2 channels]
    codes: Tensor  # U: [photos, groups, rank]
    rows: Tensor  # W: [rank, 2 channels]
    epochs: int

    def basis(self) -> Tensor:
        """W with rows of unit length or zero, those with the highest peaks in a few photos first.

        By their total, the first would be what all tokens share, which nobody can name.
        """
        lengths = self.rows.norm(dim=1)
        peaks = self.codes.amax(dim=1).topk(min(_PEAK_PHOTOS, len(self.codes)), dim=0).values
        strength = lengths * peaks.mean(dim=0)
        unit = self.rows / lengths[:, None].clamp_min(_TINY) * (strength > 0)[:, None]
        basis: Tensor = unit[strength.argsort(descending=True, stable=True)]
        return basis


class Term(Protocol):
    """Each gradient is for one turn, in which the other factor stands still."""

    schedule: tuple[int, int, float]  # epochs, steps in a turn, and Adam's first rate

    def loss(self, codes: Tensor, rows: Tensor) -> Tensor: ...

    def by_codes(self, rows: Tensor) -> Gradient: ...

    def by_rows(self, codes: Tensor) -> Gradient: ...


def fit_plain(tokens: Tokens, rank: int, seed: int) -> Fit:
    scale = tokens.groups.square().mean().sqrt().clamp_min(_TINY)
    matrix = split_signs(tokens.groups / scale).flatten(0, 1)
    codes, rows = warm_start(matrix, rank, _HALS_EPOCHS, seed)
    codes = codes.reshape(*tokens.groups.shape[:2], rank)
    return Fit(tokens, scale, matrix, codes, rows, _HALS_EPOCHS)


def refine(
    fit: Fit,
    objective: str,
    logits: Logits,
    seed: int,
    weight: float = WEIGHT,
    activation: str = "softmax",
) -> Fit:
    """From the plain fit to that of `objective`: plain, gram or kl."""
    if objective == "plain":
        return fit
    return _descend(
        fit, GramTerm(fit) if objective == "gram" else KlTerm(fit, logits, seed, activation), weight
    )


@torch.no_grad()
def _descend(fit: Fit, term: Term, weight: float) -> Fit:
    epochs, steps, rate = term.schedule
    matrix, codes, rows = fit.matrix, fit.codes.contiguous().clone(), fit.rows.clone()
    flat = codes.flatten(0, 1)
    # One rate must suit all concepts, so each steps in units of its own root mean square.
    move_codes = _Adam(codes, flat.square().mean(dim=0).sqrt())
    move_rows = _Adam(rows, rows.square().mean(dim=1, keepdim=True).sqrt())
    strength = 0.0
    for epoch in range(epochs):
        now = rate * (1 - epoch / epochs)
        gram, projected = rows @ rows.T, (rows @ matrix.T).T.reshape_as(codes)
        if epoch == 0:
            error = (
                matrix.norm(dim=1).square().sum() + (codes * (codes @ gram - 2 * projected)).sum()
            )
            first = term.loss(codes, rows).clamp_min(1e-6)
            strength = weight * float(error.clamp_min(0) / first) / 2
        extra = term.by_codes(rows)
        for _ in range(steps):
            move_codes((codes @ gram).sub_(projected).add_(extra(codes), alpha=strength), now)
        gram, projected, extra = flat.T @ flat, flat.T @ matrix, term.by_rows(codes)
        for _ in range(steps):
            move_rows((gram @ rows).sub_(projected).add_(extra(rows), alpha=strength), now)
    return replace(fit, codes=codes, rows=rows, epochs=fit.epochs + epochs)


class _Adam:
    """Adam (Kingma and Ba, 2015) in place, with a unit for each concept and a floor at zero."""

    _DECAYS = 0.8, 0.99

    def __init__(self, values: Tensor, units: Tensor) -> None:
        self._values, self._units, self._count = values, units, 0
        self._mean, self._square = torch.zeros_like(values), torch.zeros_like(values)

    def __call__(self, gradient: Tensor, rate: float) -> None:
        (first, second), self._count = self._DECAYS, self._count + 1
        self._mean.lerp_(gradient, 1 - first)
        self._square.lerp_(gradient.square(), 1 - second)
        rate *= (1 - second**self._count) ** 0.5 / (1 - first**self._count)
        step = self._mean / self._square.sqrt().add_(1e-12)
        self._values.addcmul_(step, self._units, value=-rate).clamp_(min=0)


class GramTerm:
    """Z' Z'^T = U M U^T with M = V V^T and V the signed rows, so no token is rebuilt."""

    schedule = 5, 3, 0.04

    def __init__(self, fit: Fit) -> None:
        self._products = fit.tokens.groups @ fit.tokens.groups.mT / fit.scale**2

    def loss(self, codes: Tensor, rows: Tensor) -> Tensor:
        return (codes @ _overlaps(rows) @ codes.mT - self._products).square().sum()

    def by_codes(self, rows: Tensor) -> Gradient:
        overlaps = _overlaps(rows)

        def gradient(codes: Tensor) -> Tensor:
            mixed = codes @ overlaps
            return ((mixed @ codes.mT).sub_(self._products) @ mixed).mul_(4)

        return gradient

    def by_rows(self, codes: Tensor) -> Gradient:
        own = codes.mT @ codes
        wanted = codes.flatten(0, 1).T @ (self._products @ codes).flatten(0, 1)

        def gradient(rows: Tensor) -> Tensor:
            signed = 4 * ((own @ _overlaps(rows) @ own).sum(dim=0) - wanted) @ join_signs(rows)
            return torch.cat([signed, -signed], dim=1)

        return gradient


class KlTerm:
    """An epoch takes a few photos, each in turn, since each costs a pass there and back."""

    schedule = 48, 1, 0.02

    def __init__(self, fit: Fit, logits: Logits, seed: int, activation: str = "softmax") -> None:
        self._fit, self._logits, self._activation = fit, logits, activation
        with torch.no_grad():
            self._wanted = torch.cat([logits(*part) for part in fit.tokens.parts(_KL_PHOTOS)])
        self._draws = torch.Generator().manual_seed(seed)
        self._waiting: list[Tensor] = []
        self._by_rows = torch.zeros_like(fit.rows)

    def loss(self, codes: Tensor, rows: Tensor) -> Tensor:
        parts = torch.arange(len(codes)).split(_KL_PHOTOS)
        return torch.stack([self._mean(at, codes, rows) * len(at) for at in parts]).sum()

    def by_codes(self, rows: Tensor) -> Gradient:
        @torch.enable_grad()
        def gradient(codes: Tensor) -> Tensor:
            if not self._waiting:
                self._waiting += torch.randperm(len(codes), generator=self._draws).split(_KL_PHOTOS)
            factors = codes.detach().requires_grad_(), rows.detach().requires_grad_()
            estimate = len(codes) * self._mean(self._waiting.pop(), *factors)
            by_codes, self._by_rows = torch.autograd.grad(estimate, factors)
            return by_codes

        return gradient

    def by_rows(self, codes: Tensor) -> Gradient:
        """That of the pass which the codes' turn has just made."""
        return lambda rows: self._by_rows

    def _mean(self, photos: Tensor, codes: Tensor, rows: Tensor) -> Tensor:
        groups = codes[photos] @ join_signs(rows) * self._fit.scale
        rebuilt = self._logits(self._fit.tokens.prefix[photos], groups)
        return divergence(self._wanted[photos], rebuilt, self._activation)


def _overlaps(rows: Tensor) -> Tensor:
    signed = join_signs(rows)
    return signed @ signed.T
