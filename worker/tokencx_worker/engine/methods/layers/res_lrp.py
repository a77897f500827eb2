"""ResLRP (Berend and others, arXiv 2609.17152): AttnLRP with a rule for residual sums. Signed.

Where a block's branch cancels the residual stream, the ordinary rule gives both a large relevance
of opposite signs, which shows as noise in the map. ResLRP favours the term that has the sum's sign.
"""

from torch import Tensor

from tokencx_worker.engine.methods.layers.attn_lrp import AttnLrp, relevance_map
from tokencx_worker.engine.methods.probe import Probe


def res_lrp(probe: Probe) -> Tensor:
    return relevance_map(probe, ResLrp())


def residual_rule(stream: Tensor, branch: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Share the relevance of c = a + b in proportion to w a and w b, entry by entry.

    A term's weight w is 2 where it has the sign of c, and 1 elsewhere. Returns the gradients at a
    and b, each of which times its term is that term's relevance.
    """
    total = stream + branch
    first, second = (1 + (term * total > 0) for term in (stream, branch))
    # The denominator has the sign of c and is at least as large, so only 0 / 0 can occur.
    scaled = gradient * (total / (first * stream + second * branch)).nan_to_num_(0)
    return first * scaled, second * scaled


class ResLrp(AttnLrp):
    residual = staticmethod(residual_rule)
