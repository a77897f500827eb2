"""Non-negative least squares: for each row e of the evidence, min over a >= 0 of |e - B a|.

With G = B^T B and c = B^T e, the optimum is the a >= 0 whose gradient g = G a - c is >= 0 and
zero wherever a is not. Writing a = |z| + z and g = r (|z| - z) meets those conditions for any z,
and leaves one equation (van Bokhoven's modulus form):

    z = M |z| + N c,    N = (r I + G)^-1,    M = N (r I - G)

For r = sqrt(lmin lmax), from G's extreme eigenvalues, that map shrinks every error by at least
q = (sqrt(lmax) - sqrt(lmin)) / (sqrt(lmax) + sqrt(lmin)). So the number of steps that takes the
error below float32's rounding depends on the basis alone, and the solver needs no branch on the
data: it is a short run of matrix products. A basis with nearly dependent columns has q near 1,
and is finished by an active-set method in float64.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tokencx_worker.engine.solvers.active_set import active_set

MAX_RANK = 128
_TOLERANCE = 2.0**-24
# Rounding in float32 reaches the answer magnified by about lmax / lmin.
_MAX_CONDITION = 100
_CHECK_EVERY, _MOST_CHECKS, _SETTLED = 10, 100, 1e-4


class Tables(NamedTuple):
    """What the solver needs of n bases. It depends on no image, so it can be kept."""

    columns: Tensor  # [n, rank, channels], each of unit length or zero
    exclusivity: Tensor  # [n]
    energy_form: Tensor  # Q: [n, rank, rank], with a^T Q a = |e|^2 - |e - B a|^2 at the optimum
    step: Tensor  # M: [n, rank, rank]
    drive: Tensor  # N: [n, rank, rank]
    steps: Tensor  # int32 [n]
    regular: Tensor  # bool [n]: `steps` steps in float32 reach the optimum

    def take(self, index: Tensor | slice) -> "Tables":
        return Tables(*(part[index] for part in self))

    @staticmethod
    def join(tables: Sequence["Tables"]) -> "Tables":
        return Tables(*(torch.cat(parts) for parts in zip(*tables, strict=True)))


def prepare(bases: Tensor, exclusivity: float = 0.0) -> Tables:
    """bases: [n, channels, rank]. Columns are scaled to unit length.

    Of columns that are equal, the first takes all of the activation. An `exclusivity` x adds
    x ((sum a)^2 - |B a|^2) to the objective, which is zero for one concept alone and grows as
    unlike concepts share a patch. That only moves G's off-diagonal entries towards 1.
    """
    rank = bases.shape[-1]
    if not 1 <= rank <= MAX_RANK:
        raise ValueError(f"The rank is {rank}; the solver takes 1 to {MAX_RANK}.")
    columns = bases.mT.double()
    columns = columns / columns.norm(dim=-1, keepdim=True).clamp_min(1e-300)
    repeated = (columns @ columns.mT > 1 - 1e-14).tril(-1).any(dim=-1, keepdim=True)
    columns = columns.masked_fill(repeated, 0).float().contiguous()
    gram = _gram(columns.double(), exclusivity)
    spectrum = torch.linalg.eigvalsh(gram)
    floor = spectrum[:, -1] / _MAX_CONDITION
    low, high = spectrum[:, 0].clamp_min(floor).sqrt(), spectrum[:, -1].sqrt()
    shift = (low * high)[:, None, None] * torch.eye(rank, device=bases.device)
    drive = torch.linalg.inv(shift + gram)
    shrink = ((high - low) / (high + low)).clamp_min(_TOLERANCE)
    return Tables(
        columns=columns,
        exclusivity=torch.full((len(bases),), exclusivity, device=bases.device),
        energy_form=(2 * gram - _gram(columns.double(), 0.0)).float(),
        step=(drive @ (shift - gram)).float().contiguous(),
        drive=drive.float().contiguous(),
        steps=(math.log(_TOLERANCE) / shrink.log()).ceil().int(),
        regular=spectrum[:, 0] >= floor,
    )


def solve(evidence: Tensor, tables: Tables) -> Tensor:
    """evidence: [n, patches, channels], each with its own basis -> [n, rank, patches]."""
    offset = tables.drive @ (tables.columns @ evidence.mT)
    state, spare = offset.clone(), torch.empty_like(offset)
    for _ in range(int(tables.steps.max())):
        state, spare = torch.baddbmm(offset, tables.step, state.abs_(), out=spare), state
    activations = state.relu_().mul_(2)
    for index in (~tables.regular).nonzero()[:, 0].tolist():
        columns = tables.columns[index].double()
        projected = evidence[index].double() @ columns.mT
        activations[index] = active_set(
            _gram(columns, float(tables.exclusivity[index])),
            projected,
            activations[index].mT.double(),
        ).mT
    return activations


def solve_until_settled(rows: Tensor, tables: Tables) -> Tensor:
    """rows: [patches, channels], for the one basis of `tables` -> [rank, patches].

    At high ranks no basis is regular, and the active-set method would cost more than the network.
    The same map still converges, so here it runs until ten steps change nothing that shows.
    """
    offset = tables.drive[0] @ (tables.columns[0] @ rows.T)
    state = offset
    for _ in range(_MOST_CHECKS):
        before = state
        for _ in range(_CHECK_EVERY):
            state = torch.addmm(offset, tables.step[0], state.abs())
        if (state - before).abs().max() <= _SETTLED * state.max():
            break
    return 2 * state.relu()


def _gram(columns: Tensor, exclusivity: float) -> Tensor:
    """A zero column gets 1 on the diagonal: its activation stays zero, and G stays invertible."""
    used = columns.any(dim=-1)
    pairs = (used[..., None] & used[..., None, :]).to(columns)
    return torch.lerp(columns @ columns.mT, pairs, exclusivity) + torch.diag_embed(~used)
