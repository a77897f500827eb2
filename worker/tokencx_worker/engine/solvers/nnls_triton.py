"""`nnls.solve` for regular bases as one Triton kernel: the projection, then the steps on chip.

The evidence is read once, and nothing but the activations is written.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from tokencx_worker.engine.solvers.nnls import Tables

_PATCHES_A_PROGRAM = 32
# One compiled kernel serves all ranks up to each of these. The next would take many seconds to
# compile, and the one after that more shared memory than a T4 has.
KERNEL_RANKS = (16, 32)


@triton.jit(do_not_specialize=["RANK"])  # type: ignore[untyped-decorator]
def nnls_kernel(
    evidence: tl.tensor,
    slots: tl.tensor,
    columns: tl.tensor,
    step: tl.tensor,
    drive: tl.tensor,
    steps: tl.tensor,
    activations: tl.tensor,
    PATCHES: tl.constexpr,
    CHANNELS: tl.constexpr,
    RANK: int,
    TILE_PATCHES: tl.constexpr,
    TILE_CHANNELS: tl.constexpr,
    TILE_RANK: tl.constexpr,
) -> None:
    image = tl.program_id(0).to(tl.int64)
    slot = tl.load(slots + image).to(tl.int64)
    patch = tl.program_id(1) * TILE_PATCHES + tl.arange(0, TILE_PATCHES)[:, None]
    concept = tl.arange(0, TILE_RANK)[None, :]

    # "ieee" throughout: the default, TF32, keeps three digits.
    projected = tl.zeros((TILE_PATCHES, TILE_RANK), tl.float32)
    for first in range(0, CHANNELS, TILE_CHANNELS):
        across = first + tl.arange(0, TILE_CHANNELS)[None, :]
        down = first + tl.arange(0, TILE_CHANNELS)[:, None]
        rows = tl.load(
            evidence + (image * PATCHES + patch) * CHANNELS + across,
            mask=(patch < PATCHES) & (across < CHANNELS),
            other=0.0,
        )
        basis = tl.load(
            columns + (slot * RANK + concept) * CHANNELS + down,
            mask=(concept < RANK) & (down < CHANNELS),
            other=0.0,
        )
        projected += tl.dot(rows, basis, input_precision="ieee")

    source = tl.arange(0, TILE_RANK)[:, None]
    transposed = (slot * RANK + concept) * RANK + source
    inside = (concept < RANK) & (source < RANK)
    offset = tl.dot(projected, tl.load(drive + transposed, inside, 0.0), input_precision="ieee")
    matrix = tl.load(step + transposed, inside, 0.0)
    state = offset
    left = tl.load(steps + slot)
    while left > 0:
        state = tl.dot(tl.abs(state), matrix, offset, input_precision="ieee")
        left -= 1
    tl.store(
        activations + (image * RANK + concept) * PATCHES + patch,
        2 * tl.maximum(state, 0.0),
        mask=(patch < PATCHES) & (concept < RANK),
    )


def kernel_sizes(patches: int, channels: int, rank: int) -> dict[str, int]:
    return {
        "PATCHES": patches,
        "CHANNELS": channels,
        "RANK": rank,
        "TILE_PATCHES": _PATCHES_A_PROGRAM,
        "TILE_CHANNELS": 32,
        "TILE_RANK": max(16, triton.next_power_of_2(rank)),  # `tl.dot` takes no less than 16
    }


def solve_fused(evidence: Tensor, tables: Tables, slots: Tensor) -> Tensor:
    """evidence: [n, patches, channels]; slots: [n], each one's place in `tables`.

    Gives [n, rank, patches], exact wherever the slot is `regular`.
    """
    count, patches, channels = evidence.shape
    rank = tables.step.shape[-1]
    activations = torch.empty(count, rank, patches, device=evidence.device)
    parts = evidence, slots, tables.columns, tables.step, tables.drive, tables.steps
    nnls_kernel[count, triton.cdiv(patches, _PATCHES_A_PROGRAM)](
        *(part.contiguous() for part in parts), activations, **kernel_sizes(patches, channels, rank)
    )
    return activations
