"""The bank's concepts that lie closest to a tested one.

A bank's bases and a CAV live in different spaces, so their cosine would mean nothing. What both
give is a map, and two concepts are close if their maps rise and fall together on the same photos.
"""

from collections.abc import Mapping

from torch import Tensor
from torch.nn.functional import interpolate

from tokencx_bank_store import Bank
from tokencx_core.classes import EVERY_CLASS
from tokencx_worker.engine.maps import correlation
from tokencx_worker.explainer import ModelExplainer
from tokencx_worker.features.concept_test.statistics.results import NearbyConcept

_NEAREST = 3


def entry_for(bank: Bank, target: int) -> int | None:
    entry = EVERY_CLASS.class_id if bank.for_all else target
    return entry if entry in bank.class_ids else None


def bank_maps(explainer: ModelExplainer, entry: int, pixels: Tensor) -> Tensor:
    return explainer.activations(pixels, [entry] * len(pixels)).values[:, 0]


def nearest(
    cells: Tensor, maps: Tensor, entry: int, names: Mapping[int, str]
) -> list[NearbyConcept]:
    """cells: [images, rows, columns]; maps: of `bank_maps`. Over all cells at once."""
    maps = interpolate(maps, cells.shape[1:], mode="bilinear")
    alike = correlation(maps.transpose(0, 1).flatten(1), cells.flatten()[None])
    best = alike.topk(min(_NEAREST, len(alike)))
    return [
        NearbyConcept(class_id=entry, concept=k, name=names.get(k), correlation=r)
        for k, r in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        if r > 0
    ]
