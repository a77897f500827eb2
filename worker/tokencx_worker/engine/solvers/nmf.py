"""Non-negative matrix factorisation: min over A, B >= 0 of |X - A B^T|.

The start is NNDSVDa (Boutsidis and Gallopoulos, 2008). The updates are HALS (Cichocki and Phan,
2009), with each factor pushed on along its last move while that helps (Ang and Gillis, 2019).
Everything is batched over independent matrices, and factors are stored one concept a row.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_TINY = 1e-30


class Factorisation(NamedTuple):
    basis: Tensor  # [n, channels, rank]: unit or zero columns, the strongest concept first
    initial_error: Tensor  # [n]: |X - A B^T| / |X| at the start
    epochs: int


def factorise(
    matrix: Tensor, rank: int, *, seed: int = 0, epochs: int = 500, tolerance: float | None = 1e-6
) -> Factorisation:
    """matrix: [n, rows, channels], non-negative.

    Stops when an epoch explains less than `tolerance` more of |X|^2. With None it runs all the
    epochs, so that no matrix's result depends on the others in the batch.
    """
    codes, basis = _nndsvda(matrix, rank, seed)
    energy = matrix.norm(dim=-1).double().square().sum(dim=-1).clamp_min(_TINY)
    initial = error = 1 - _explained(basis, codes @ codes.mT, codes @ matrix) / energy
    ahead, push = basis, torch.full_like(basis[:, :1, :1], 0.5)
    epoch = 0
    while epoch < epochs:
        epoch += 1
        codes = _hals(codes, ahead @ ahead.mT, ahead @ matrix.mT)
        gram, projected = codes @ codes.mT, codes @ matrix
        previous, basis = basis, _hals(ahead, gram, projected)
        gain = error - (1 - _explained(basis, gram, projected) / energy)
        error = error - gain
        if tolerance is not None and bool((gain.abs() < tolerance).all()):
            break
        helped = (gain > 0)[:, None, None]
        push = torch.where(helped, (push * 1.1).clamp_max(0.9), push / 1.5)
        ahead = (basis + helped * push * (basis - previous)).relu()
    lengths = basis.norm(dim=-1, keepdim=True)
    strength = lengths * codes.norm(dim=-1, keepdim=True)
    basis = basis / lengths.clamp_min(_TINY) * (strength > 0)
    order = strength.argsort(dim=1, descending=True, stable=True)
    return Factorisation(basis.take_along_dim(order, 1).mT, initial.clamp_min(0).sqrt(), epoch)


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


def _nndsvda(matrix: Tensor, rank: int, seed: int) -> tuple[Tensor, Tensor]:
    """Each singular pair's larger same-signed part, with zeros filled by the matrix's mean."""
    left, values, right = _leading_singular(matrix, rank, seed)

    def mass(sign: int) -> Tensor:
        return (sign * left).relu().norm(dim=-1) * (sign * right).relu().norm(dim=-1)

    positive, negative = mass(1), mass(-1)
    sign = torch.where(positive >= negative, 1, -1)[..., None]
    scale = (values * torch.maximum(positive, negative)).sqrt()[..., None]
    mean = matrix.mean(dim=(1, 2), keepdim=True)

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
