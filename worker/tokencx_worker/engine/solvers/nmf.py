"""Non-negative matrix factorisation: min over A, B >= 0 of |X - A B^T|.

The start is NNDSVDa (Boutsidis and Gallopoulos, 2008). The updates are HALS (Cichocki and Phan,
2009), with each factor pushed on along its last move while that helps (Ang and Gillis, 2019).
Factors are stored one concept a row.
"""

from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

import torch
from torch import Tensor

_TINY = 1e-30
_MAX_EPOCHS = 500
_LEAST_GAIN = 1e-6  # of |X|^2, in one epoch
_STARTS = 4
_FAINT = 0.01  # at high ranks a full fill overshoots so far that the first sweep kills concepts
_ROWS_FOR_STARTS = 32  # up to here a pass is bound by reading X, so more starts cost little


class Factorisation(NamedTuple):
    basis: Tensor  # [channels, rank]: unit or zero columns, the strongest concept first
    initial_error: float  # |X - A B^T| / |X| at the NNDSVDa start
    epochs: int


class _Fit(NamedTuple):
    codes: Tensor  # [n, rank, rows]
    basis: Tensor  # [n, rank, channels]
    error: Tensor  # [n]: |X - A B^T|^2 / |X|^2


def factorise(matrix: Tensor, rank: int, seed: int = 0) -> Factorisation:
    """matrix: [rows, channels], non-negative. Runs until the error stops falling.

    NMF has local minima, so at low ranks a few random starts run beside NNDSVDa's, and the best
    is kept.
    """
    matrix = matrix[None]
    codes, basis = _nndsvda(matrix, rank, seed)
    others = max(0, min(_STARTS, _ROWS_FOR_STARTS // rank) - 1)
    noise = torch.rand(others, *basis.shape[1:], generator=torch.Generator().manual_seed(seed))
    basis = torch.cat([basis, noise.to(basis) * basis.mean(dim=1, keepdim=True)])
    fits = _epochs(matrix, codes.expand(len(basis), -1, -1), basis)
    first = fit = next(fits)
    epochs, gain = 0, 1.0
    while epochs < _MAX_EPOCHS and abs(gain) >= _LEAST_GAIN:
        previous, fit = fit, next(fits)
        best = int(fit.error.argmin())
        epochs, gain = epochs + 1, float(previous.error[best] - fit.error[best])
    return Factorisation(_columns(fit)[best], float(first.error[0].clamp_min(0).sqrt()), epochs)


def warm_start(matrix: Tensor, rank: int, epochs: int, seed: int) -> tuple[Tensor, Tensor]:
    """[rows, channels] -> codes [rows, rank] and basis [rank, channels], for another solver."""
    fits = _epochs(matrix[None], *_nndsvda(matrix[None], rank, seed, fill=_FAINT))
    fit = next(islice(fits, epochs, None))
    return fit.codes[0].T, fit.basis[0]


def factorise_each(matrices: Tensor, rank: int, epochs: int) -> Tensor:
    """[n, rows, channels] -> bases [n, channels, rank].

    The number of epochs is fixed, so that no result depends on the others in the batch.
    """
    fits = _epochs(matrices, *_nndsvda(matrices, rank, seed=0))
    return _columns(next(islice(fits, epochs, None)))


def _epochs(matrix: Tensor, codes: Tensor, basis: Tensor) -> Iterator[_Fit]:
    """The start, then each epoch's fit. `matrix` is one for each start, or one for all."""

    def times(factor: Tensor, other: Tensor) -> Tensor:
        product = factor.reshape(len(other), -1, factor.shape[-1]) @ other
        return product.view(*factor.shape[:2], -1)

    energy = matrix.norm(dim=-1).double().square().sum(dim=-1).clamp_min(_TINY)
    error = 1 - _explained(basis, codes @ codes.mT, times(codes, matrix)) / energy
    ahead, push = basis, torch.full_like(basis[:, :1, :1], 0.5)
    while True:
        yield _Fit(codes, basis, error)
        codes = _hals(codes, ahead @ ahead.mT, times(ahead, matrix.mT))
        gram, projected = codes @ codes.mT, times(codes, matrix)
        previous, basis = basis, _hals(ahead, gram, projected)
        before, error = error, 1 - _explained(basis, gram, projected) / energy
        helped = (error < before)[:, None, None]
        push = torch.where(helped, (push * 1.1).clamp_max(0.9), push / 1.5)
        ahead = (basis + helped * push * (basis - previous)).relu()


def _columns(fit: _Fit) -> Tensor:
    lengths = fit.basis.norm(dim=-1, keepdim=True)
    strength = lengths * fit.codes.norm(dim=-1, keepdim=True)
    basis: Tensor = fit.basis / lengths.clamp_min(_TINY) * (strength > 0)
    return basis.take_along_dim(strength.argsort(dim=1, descending=True, stable=True), 1).mT


def _hals(factor: Tensor, gram: Tensor, projected: Tensor, sweeps: int = 2) -> Tensor:
    """Minimise over each concept's row of `factor` [n, rank, length] in turn."""
    diagonal = gram.diagonal(dim1=1, dim2=2)[..., None].clamp_min(_TINY)
    others = gram / diagonal
    others.diagonal(dim1=1, dim2=2).zero_()
    factor = factor.clone()
    rows = list(zip(*(t.split(1, 1) for t in (factor, projected / diagonal, others)), strict=True))
    for row, goal, coupling in rows * sweeps:
        torch.clamp_min(torch.baddbmm(goal, coupling, factor, alpha=-1), 0, out=row)
    return factor


def _explained(basis: Tensor, gram: Tensor, projected: Tensor) -> Tensor:
    """|X|^2 - |X - A B^T|^2, from A^T A and A^T X."""
    basis = basis.double()
    return (basis * (2 * projected - gram.double() @ basis)).sum(dim=(1, 2))


def _nndsvda(matrix: Tensor, rank: int, seed: int, fill: float = 1) -> tuple[Tensor, Tensor]:
    """Each singular pair's larger same-signed part, with zeros set to `fill` times the mean."""
    left, values, right = _leading_singular(matrix, rank, seed)

    def mass(sign: int) -> Tensor:
        lengths: list[Tensor] = [(sign * side).relu().norm(dim=-1) for side in (left, right)]
        return lengths[0] * lengths[1]

    positive, negative = mass(1), mass(-1)
    sign = torch.where(positive >= negative, 1, -1)[..., None]
    scale = (values * torch.maximum(positive, negative)).sqrt()[..., None]
    mean = fill * matrix.mean(dim=(1, 2), keepdim=True)

    def factor(vectors: Tensor) -> Tensor:
        part = (sign * vectors).relu()
        part = part * scale / part.norm(dim=-1, keepdim=True).clamp_min(_TINY)
        part = torch.nn.functional.pad(part, (0, 0, 0, rank - part.shape[1]))
        return torch.where(part > 1e-6, part, mean).contiguous()

    return factor(left), factor(right)


def _leading_singular(matrix: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor, Tensor]:
    """Randomised subspace iteration (Halko and others, 2011), with a generator of its own."""
    width = min(rank + 10, *matrix.shape[1:])
    noise = torch.randn(matrix.shape[2], width, generator=torch.Generator().manual_seed(seed))
    span = noise.to(matrix).expand(len(matrix), -1, -1)
    for _ in range(4):
        span = torch.linalg.qr(((span.mT @ matrix.mT) @ matrix).mT).Q
    left, values, turn = torch.linalg.svd((span.mT @ matrix.mT).mT, full_matrices=False)
    return left.mT[:, :rank], values[:, :rank], (turn @ span.mT)[:, :rank]
