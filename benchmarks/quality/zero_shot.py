"""A zero-shot model's accuracy on DATA/val, and where its saliency for the true class lies.

MODEL was added with `--labels`, one for each class of that folder. Each line gives the means so
far, and holds as many photos of one class as of another.
"""

import argparse
from itertools import islice
from pathlib import Path

import torch

from benchmarks.quality.paper import mean_with_interval, rate_with_interval
from benchmarks.real import boxes_by_photo
from benchmarks.storing import store
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.datasets.boxes import Box, draw_boxes
from tokencx_core.images import model_input, read_photo
from tokencx_core.settings import load_settings
from tokencx_worker.engine.maps import minmax, upsample
from tokencx_worker.engine.plain import Engine
from tokencx_worker.features.evaluate.formulas import energy, pointing
from tokencx_worker.models.loaded import load_model


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("--bank")
    parser.add_argument("--per-class", type=int)
    options, settings = parser.parse_args(), load_settings()
    spec = find_model(settings.home, options.model)
    bank = BankStore(settings.home).open(spec, options.bank) if options.bank else None
    engine, rows = Engine(load_model(settings, spec).network), []
    by_class: dict[int, list[tuple[Path, list[Box]]]] = {}
    for path, boxes in sorted(boxes_by_photo(options.data / "val").items()):
        target = spec.classes.of_folder(boxes[0].label).class_id
        by_class.setdefault(target, []).append((path, boxes))
    for photos in islice(zip(*by_class.values(), strict=False), options.per_class):
        for target, (path, boxes) in zip(by_class, photos, strict=True):
            photo = read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=spec.photo_side)
            pixels = torch.from_numpy(model_input(photo, spec))[None]
            found = engine.explain(pixels, torch.tensor([[target]]), bank, spec.block)
            inside = torch.from_numpy(draw_boxes(boxes, (photo.width, photo.height), spec))
            cells = found.maps.saliency.view(1, *spec.grid)
            saliency = minmax(upsample(cells, inside.shape).flatten())
            is_right = float(found.logits.argmax() == target)
            rows.append([is_right, pointing(saliency, inside), energy(saliency, inside.flatten())])
        means = torch.tensor(rows).nan_to_num().mean(dim=0).tolist()
        line = "{} photos: accuracy {:.3f}, pointing {:.3f}, energy {:.3f}"
        print(line.format(len(rows), *means), flush=True)
    is_right, hits, energies = torch.tensor(rows).nan_to_num().T
    figures = {
        "method": (
            f"{spec.source}, zero-shot on {len(by_class)} labels, with "
            f"{f'a {bank.recipe} bank' if bank else 'no bank'}, for the true class, on ImageNet "
            "validation photos with boxes. Intervals are 95 %."
        ),
        "accuracy": rate_with_interval(is_right.tolist()),
        "pointing": rate_with_interval(hits.tolist()),
        "energy": mean_with_interval(energies),
    }
    store("zero_shot", {"with a bank" if bank else "with no bank": figures})


if __name__ == "__main__":
    main()
