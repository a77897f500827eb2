"""Attention rollout (Abnar and Zuidema, arXiv 2005.00928). It is the same for every class."""

from torch import Tensor

from tokencx_worker.engine.methods.probe import Probe


def rollout(probe: Probe) -> Tensor:
    """The class token's row of M_L ... M_1, with M = (the heads' mean attention + I) / 2."""
    trace = probe.trace
    row = trace.leaving.new_zeros(trace.leaving.shape[1])
    row[0] = 1
    for block in reversed(trace.blocks):
        row = (row @ block.attention[0].mean(dim=0) + row) / 2
    return trace.on_grid(row)
