"""Evidence in a ViT with *sinks*: a few patches of the background with very long tokens.

CLIP and SigLIP gather what they know of the whole photo there (Darcet and others, arXiv
2309.16588). Such a token says nothing of its own place, and would outshine all the others.
"""

from torch import Tensor

from tokencx_worker.engine.maps import minmax

_SINK = 2  # times the median length. Other tokens stay below it, and sinks reach 15.


def terms_without_sinks(tokens: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """T and G, [images, patches, channels] -> a recipe's G, which is 0 at sinks, and its w.

    The last block of such a network no longer tells places apart, so w is not its Grad-CAM, but
    each patch's own part of the logit: relu(T . G).
    """
    lengths = tokens.norm(dim=-1, keepdim=True)
    median = lengths.sort(dim=1).values[:, lengths.shape[1] // 2, None]
    gradient = gradient * (lengths <= _SINK * median)
    parts = (tokens * gradient).sum(dim=-1).relu()
    return gradient, minmax(parts / parts.amax(dim=-1, keepdim=True).clamp_min(1e-30))
