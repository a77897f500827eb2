"""Chooses the default threshold on half of the pets, and reports its overlap on the other half.

    tokencx explain PETS/images --bank NAME > pets.jsonl
    python -m benchmarks quality.threshold PETS pets.jsonl

PETS holds `masks.csv` (columns `file` and `mask`) and Oxford-IIIT Pet trimaps. The overlap is the
mean intersection over union with the animal; the trimap's edge band counts for neither side.
"""

import argparse
import csv
import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokencx_core.regions import find_regions
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import OBJECT_THRESHOLD, RegionOptions

ANIMAL, EDGE = 1, 3
Pet = tuple[ExplainAnswer, NDArray[np.uint8]]


def load(folder: Path, answers: Path) -> list[Pet]:
    records = [json.loads(line) for line in answers.read_text("utf-8").splitlines()]
    by_name = {Path(record["path"]).name: ExplainAnswer(**record) for record in records}
    with (folder / "masks.csv").open(encoding="utf-8-sig") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file"])
    return [(by_name[Path(r["file"]).name], np.array(Image.open(folder / r["mask"]))) for r in rows]


def overlap(found: NDArray[np.bool_], trimap: NDArray[np.uint8]) -> float:
    found, animal = found & (trimap != EDGE), trimap == ANIMAL
    return float((found & animal).sum() / max((found | animal).sum(), 1))


def overlaps(pets: Sequence[Pet], threshold: float) -> NDArray[np.float64]:
    options = RegionOptions(threshold=threshold)
    found = [(find_regions(answer, options), trimap) for answer, trimap in pets]
    return np.array([overlap(r[0].mask.to_array(), trimap) if r else 0 for r, trimap in found])


def report(name: str, values: NDArray[np.float64]) -> None:
    error = values.std(ddof=1) / len(values) ** 0.5
    print(f"{name:32} {values.mean():.3f} +- {error:.3f}   lowest {values.min():.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pets", type=Path)
    parser.add_argument("answers", type=Path)
    arguments = parser.parse_args()
    pets = load(arguments.pets, arguments.answers)
    first = [(answer.model, answer.method, answer.explanations[0].bank) for answer, _ in pets]
    print(dict(Counter(f"{m} {how} {b.name if b else 'no bank'}" for m, how, b in first)))
    choosing, held_out = pets[0::2], pets[1::2]

    curve = {step / 20: overlaps(choosing, step / 20).mean() for step in range(1, 19)}
    print(f"Choosing on {len(choosing)}:", *(f"{t:.2f}: {v:.3f} " for t, v in curve.items()))
    best = max(curve, key=lambda threshold: curve[threshold])
    print(f"Held out, {len(held_out)} photos (mean, standard error):")
    report(f"chosen threshold, {best}", overlaps(held_out, best))
    report(f"current default, {OBJECT_THRESHOLD}", overlaps(held_out, OBJECT_THRESHOLD))
    report("the whole photo", np.array([overlap(t > 0, t) for _, t in held_out]))
    radius = max(np.arange(0.2, 0.7, 0.025), key=lambda r: ellipses(choosing, r).mean())
    report("a centred ellipse, fitted alike", ellipses(held_out, radius))


def ellipses(pets: Sequence[Pet], radius: float) -> NDArray[np.float64]:
    """What is reached without looking at the photo."""
    values = []
    for _, trimap in pets:
        y, x = (np.linspace(-0.5, 0.5, side) for side in trimap.shape)
        values.append(overlap(np.hypot(y[:, None], x) < radius, trimap))
    return np.array(values)


if __name__ == "__main__":
    main()
