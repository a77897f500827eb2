"""`parts`, with concepts that keep to the same part from photo to photo.

The saliency is that of `parts`. A row's direction differs in three ways: every channel gets the
same spread over the object, so that no few dominate; a patch is mixed with its neighbours, since a
part is wider than a patch; and only the channels that stand out are kept.
"""

from torch import Tensor
from torch.nn.functional import layer_norm

from tokencx_worker.engine.concepts.recipes import parts
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.maps import EPSILON, blur
from tokencx_worker.engine.networks.rules import LIBRA

_NEIGHBOUR = 0.25  # its weight against the patch's own, along each axis
_BACKGROUND = 0.5  # the weight in that mix of a patch with no saliency; the peak's is 2.5
_STANDS_OUT = 0.5  # standard deviations above the row's mean


def evidence(tokens: Tensor, gradient: Tensor, weights: Tensor, grid: tuple[int, int]) -> Tensor:
    saliency, channels = parts.saliency_of(tokens, gradient, weights), tokens.shape[-1:]
    share = saliency.square()[:, None]
    share /= share.sum(dim=-1, keepdim=True).clamp_min(EPSILON)
    centred = layer_norm(tokens, channels)
    centred -= share @ centred
    # The floor holds where all of the saliency lies in one patch.
    standard = centred.div_((share @ centred.square()).add_(1e-4).sqrt_())
    mixed = blur(standard.mul_(saliency[..., None] + _BACKGROUND), grid, _NEIGHBOUR)
    return parts.with_lengths(layer_norm(mixed, channels).sub_(_STANDS_OUT).relu_(), saliency)


SMOOTH_PARTS = Recipe(LIBRA, evidence, parts.maps, exclusivity=0.5, reads_grid=True)
