"""How distinct each bank's concepts are, how much they explain, and where its saliency lies.

DATA holds `val/<synset>/*.jpg` and `val/boxes.csv`. The target is the true class.
"""

import argparse
from pathlib import Path

import torch
from torch import Tensor

from benchmarks.real import SPEC, box_mask, boxes_by_photo, pixels_of, real_vit
from tokencx_bank_store import BankStore
from tokencx_core.settings import load_settings
from tokencx_worker.engine.concepts.scores import ConceptMaps
from tokencx_worker.engine.maps import correlation, minmax, upsample
from tokencx_worker.engine.plain import Engine
from tokencx_worker.features.evaluate.formulas import energy, pointing

COLUMNS = ("pointing", "energy in boxes", "explained variance", "concept correlation")


def figures(maps: ConceptMaps, inside: Tensor) -> Tensor:
    """One photo's `COLUMNS`. A concept that is absent has no correlation, and is left out."""
    saliency = minmax(upsample(maps.saliency.view(1, *SPEC.grid), inside.shape).flatten())
    present = maps.heatmaps[0, maps.scores[0] > 0]
    first, second = present[torch.triu_indices(len(present), len(present), 1)]
    return torch.tensor([
        pointing(saliency, inside),
        energy(saliency, inside.flatten()),
        maps.explained_variance[0],
        correlation(first, second).mean(),
    ])  # fmt: skip


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("banks", nargs="+")
    options = parser.parse_args()
    store, engine = BankStore(load_settings().home), Engine(real_vit())
    for name in options.banks:
        bank, rows = store.open(SPEC, name), []
        for path, boxes in boxes_by_photo(options.data / "val").items():
            target = torch.tensor([[SPEC.classes.resolve(boxes[0].label).class_id]])
            maps = engine.explain(pixels_of([path]), target, bank, bank.block).maps
            rows.append(figures(maps, box_mask(boxes)))
        print(f"{name}, recipe {bank.recipe}: mean and standard error")
        for column, values in zip(COLUMNS, torch.stack(rows).T, strict=True):
            known = values[values.isfinite()]
            error = known.std() / len(known) ** 0.5
            print(f"  {column}: {known.mean():.3f} +- {error:.3f} on {len(known)}", flush=True)


if __name__ == "__main__":
    main()
