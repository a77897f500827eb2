"""Embeds a concept with SigLIP, from the patches where its exemplars peak."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_bank_store import Exemplar
from tokencx_bank_store.suggestions import Embeddings, from_int8, to_int8
from tokencx_worker.features.name.exemplar_views import ExemplarView, ExemplarViews
from tokencx_worker.features.name.siglip import Siglip

EXEMPLARS = 7  # of each concept
_SPREAD = 0.7  # of the window around a peak, in patches


def embed_class(views: ExemplarViews, siglip: Siglip, class_id: int) -> Embeddings | None:
    """Return the class's embeddings, or None if it has no pictures.

    One pass over each photo serves all concepts. The result is rounded as it will be stored, so
    that a later run with the same words gives the same names.
    """
    if not (shown := views.of(class_id, EXEMPLARS)):
        return None
    return embed_exemplars(shown, siglip, views.bank.rank, views.spec.grid)


def embed_exemplars(
    shown: Sequence[ExemplarView], siglip: Siglip, rank: int, grid: tuple[int, int]
) -> Embeddings:
    """Return one class's embeddings from its exemplars, whose peaks are patches of `grid`."""
    wholes, places, exemplars = [], [], []
    for image, found in shown:
        whole, tokens = siglip.photo(image)
        wholes.append(whole)
        places.append(_around(tokens, found, grid))
        exemplars += found
    weights = torch.zeros(rank, len(exemplars))
    for at, exemplar in enumerate(exemplars):
        weights[exemplar.concept, at] = exemplar.activation**2
    concepts = normalize(weights @ siglip.places(torch.cat(places)), eps=1e-30)
    parts = concepts, torch.stack(wholes).mean(dim=0)
    return Embeddings(*(from_int8(to_int8(part.numpy())) for part in parts))


def _around(tokens: Tensor, exemplars: Sequence[Exemplar], grid: tuple[int, int]) -> Tensor:
    """The mean of `tokens`, [rows, columns, width], under a window at each exemplar's peak.

    The peak is a patch of the explained model's `grid`, which covers the same view.
    """
    peaks = torch.tensor([divmod(exemplar.patch_id, grid[1]) for exemplar in exemplars])
    windows = []
    for axis, (theirs, ours) in enumerate(zip(grid, tokens.shape, strict=False)):
        scale = ours / theirs
        distance = torch.arange(ours) + 0.5 - (peaks[:, axis, None] + 0.5) * scale
        windows.append((-((distance / (_SPREAD * max(scale, 1))) ** 2) / 2).softmax(dim=1))
    return torch.einsum("er,ec,rcw->ew", *windows, tokens)
