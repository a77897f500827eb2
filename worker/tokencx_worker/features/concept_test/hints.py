"""The bank's concepts that lie closest to a tested one.

A bank's bases and a CAV live in different spaces, so their cosine would mean nothing. What both
give is a map, and two concepts are close if their maps rise and fall together on the same photos.
"""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import interpolate

from tokencx_bank_store import Bank
from tokencx_core.classes import EVERY_CLASS
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.networks.split import SplitNetwork
from tokencx_worker.engine.plain import Engine
from tokencx_worker.explainer.label_free import stored_concepts
from tokencx_worker.features.concept_test.statistics.results import NearbyConcept

_NEAREST = 3


def entry_for(bank: Bank, target: int) -> int | None:
    entry = EVERY_CLASS.class_id if bank.for_all else target
    return entry if entry in bank.class_ids else None


def bank_maps(vit: SplitNetwork, bank: Bank, entry: int, pixels: Tensor) -> Tensor:
    """The activations of the entry's concepts: [images, rank, rows, columns], on the host."""
    return torch.unflatten(_activations(vit, bank, entry, pixels), 2, vit.grid)


def _activations(vit: SplitNetwork, bank: Bank, entry: int, pixels: Tensor) -> Tensor:
    if bank.kind == "token_cx":
        maps = (
            Engine(vit).explain(pixels, torch.full((len(pixels), 1), entry), bank, bank.block).maps
        )
        return maps.scores[..., None] * maps.heatmaps
    stored = stored_concepts(bank, entry, vit.device)
    assert stored
    tokens = vit.trunk(vit.normalise(pixels.to(vit.device)), bank.block)[:, vit.prefix :]
    found = [stored.dictionary.maps(patches, None) for patches in tokens]
    return torch.stack([one.scores[:, None] * one.heatmaps for one in found]).cpu()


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
