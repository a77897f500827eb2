"""Concepts as parts of the object: the gradient says where, and the tokens say what.

In the published evidence one patch's length dwarfs its direction, so every concept's map repeats
the same envelope. Here a row's length is the patch's saliency, and its direction is how the patch
differs from the object's other patches.
"""

from torch import Tensor
from torch.nn.functional import layer_norm

from tokencx_worker.engine.concepts.recipes import published
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.maps import EPSILON, minmax
from tokencx_worker.engine.networks.rules import LIBRA


def evidence(tokens: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    saliency = saliency_of(tokens, gradient, weights)
    normed = layer_norm(tokens, tokens.shape[-1:])
    share = saliency / saliency.sum(dim=-1, keepdim=True).clamp_min(EPSILON)
    return with_lengths(normed.sub_(share[:, None] @ normed).relu_(), saliency)


def saliency_of(tokens: Tensor, gradient: Tensor, weights: Tensor) -> Tensor:
    """[n, patches], from 0 to 2."""
    lengths = published.evidence(tokens, gradient, weights).norm(dim=-1)
    # Gradients can be tiny, and must not drown in minmax's epsilon.
    strength = minmax(lengths / lengths.amax(dim=-1, keepdim=True).clamp_min(1e-30))
    # The root widens the peaks to the whole object, and the median keeps it off the background.
    median = strength.sort(dim=-1).values[:, strength.shape[-1] // 2, None]
    return strength + (strength - median).relu().sqrt()


def with_lengths(directions: Tensor, lengths: Tensor) -> Tensor:
    """Scales each row of [n, patches, channels], in place."""
    return directions.mul_((lengths / directions.norm(dim=-1).clamp_min(EPSILON))[..., None])


def maps(activations: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
    return minmax(activations), minmax(lengths)


PARTS = Recipe(LIBRA, evidence, maps, exclusivity=0.5)
