"""A zero-shot model's accuracy on DATA/val, and where its saliency for the true class lies.

MODEL was added with `--labels`, one for each class of that folder. It is scored with BANK, and
without a bank.
"""

import argparse
from pathlib import Path

import torch

from benchmarks.real import boxes_by_photo
from tokencx_bank_store import BankStore
from tokencx_core.catalog import find_model
from tokencx_core.datasets.boxes import draw_boxes
from tokencx_core.images import model_input, read_photo
from tokencx_core.settings import load_settings
from tokencx_worker.engine.bases import recipe_of
from tokencx_worker.engine.evidence import evidence_of_tokens
from tokencx_worker.engine.maps import minmax, upsample
from tokencx_worker.engine.plain import Engine
from tokencx_worker.models.loaded import load_model
from tokencx_worker.research.evaluation.formulas import energy, pointing


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("model")
    parser.add_argument("bank")
    options, settings = parser.parse_args(), load_settings()
    spec = find_model(settings.home, options.model)
    model, bank = load_model(settings, spec), BankStore(settings.home).open(spec, options.bank)
    engine, scores = Engine(model.vit), dict[str, list[float]]()
    for path, boxes in boxes_by_photo(options.data / "val").items():
        target = spec.classes.of_folder(boxes[0].label).class_id
        width, height = map(round, boxes[0].frame or ())
        inside = torch.from_numpy(draw_boxes(boxes, (width, height), spec))
        photo = read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=spec.photo_side)
        tokens, row = model.tokens([model_input(photo, spec)], bank.block), {}
        for name, own in (bank.name, bank), ("no bank", None):
            wanted = torch.tensor([[target]])
            found = evidence_of_tokens(model.vit, tokens, wanted, bank.block, recipe_of(own))
            cells = engine.project(found.evidence[0], [target], own).saliency.view(1, *spec.grid)
            saliency = minmax(upsample(cells, inside.shape).flatten())
            row["accuracy"] = found.logits.argmax() == target
            row[f"pointing, {name}"] = pointing(saliency, inside)
            row[f"energy, {name}"] = energy(saliency, inside.flatten())
        for name, value in row.items():
            scores.setdefault(name, []).append(float(value))
    for name, listed in scores.items():
        values = torch.tensor(listed).nan_to_num()  # a flat map is a miss
        error = values.std() / len(values) ** 0.5
        print(f"{name}: {values.mean():.3f} +- {error:.3f} on {len(values)}")


if __name__ == "__main__":
    main()
