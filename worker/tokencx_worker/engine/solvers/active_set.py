"""Lawson and Hanson's active-set method for NNLS, on many rows that share one Gram matrix."""

import torch
from torch import Tensor

# Keeps every subsystem positive definite in float64, however the columns depend on each other.
_RIDGE = 1e-13
_TOLERANCE = 1e-12


def active_set(gram: Tensor, projected: Tensor, start: Tensor) -> Tensor:
    """gram: [rank, rank]; projected and start (>= 0): [rows, rank]; all float64 -> [rows, rank].

    Each round solves every open row on its support. A row whose solution leaves the orthant moves
    as far as it can and drops a column. Any other row takes the column of steepest descent, or is
    closed if there is none. No round raises the error.
    """
    rank = len(gram)
    identity = torch.eye(rank, dtype=gram.dtype, device=gram.device)
    gram = gram + _RIDGE * identity
    answer = start.clone()
    rows = torch.arange(len(start), device=gram.device)
    current, support = start, start > 0
    for _ in range(10 * rank + 10):  # rounding can make a row cycle at its optimum
        system = torch.where(support[:, :, None] & support[:, None, :], gram, identity)
        factor = torch.linalg.cholesky_ex(system).L
        free = torch.cholesky_solve((projected * support)[..., None], factor)[..., 0]
        blocked = support & (free <= 0)
        reach = torch.where(blocked, current / (current - free).clamp_min(1e-300), torch.inf)
        length = reach.amin(dim=1, keepdim=True).clamp_max(1)
        support = support & (reach > length)
        current = torch.lerp(current, free, length).clamp_min(0) * support
        answer[rows] = current

        descent, column = (projected - current @ gram).masked_fill(support, -1).max(dim=1)
        moved = blocked.any(dim=1)
        grows = ~moved & (descent > _TOLERANCE * projected.abs().amax(dim=1))
        support[grows, column[grows]] = True
        still_open = moved | grows
        if not still_open.any():
            break
        rows, projected = rows[still_open], projected[still_open]
        current, support = current[still_open], support[still_open]
    return answer
