"""How well regions fit true masks and boxes with each value of `refine`, and what that costs.

    python -m benchmarks quality.outlines DATA LEDGER.jsonl [--sets masks pets] [--refine sam]

Each photo is explained for its true class. The outlines were tuned on every other photo of
`masks/` (`--sets tuning`), and `masks` stands for the rest. A second run resumes from the ledger.
"""

import argparse
import csv
import json
import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from benchmarks.real import SPEC, boxes_by_photo
from tokencx_core import images
from tokencx_core.answers import build_answer
from tokencx_core.preparing import prepare_photo, task_maker, with_photo
from tokencx_core.regions import Region, find_regions
from tokencx_core.schemas.answer import Timings
from tokencx_core.schemas.options import ModelOptions, RegionOptions
from tokencx_core.settings import load_settings
from tokencx_core.tasks import Outcome
from tokencx_worker.explainer.batches import BatchExplainer
from tokencx_worker.explainer.outlines import add_outlines
from tokencx_worker.models.sam import Sam

Bitmap = NDArray[np.bool_]
BAND = 0.02  # of the diagonal
NO_TIMINGS = Timings(decode=0, queue=0, compute=0)


def overlap(first: Bitmap, second: Bitmap) -> float:
    return float((first & second).sum() / max((first | second).sum(), 1))


def band(mask: Bitmap) -> Bitmap:
    """Cheng and others' boundary: the mask's pixels near its edge, or near the photo's."""
    depth = ndimage.distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    return mask & (depth <= BAND * np.hypot(*mask.shape))


def filled_box(mask: Bitmap) -> Bitmap:
    box = np.zeros_like(mask)
    for place in ndimage.find_objects(mask.view(np.uint8)):
        box[place] = True
    return box


def true_mask(path: Path, is_trimap: bool) -> Bitmap:
    """A trimap's edge band goes to the animal or the background, whichever is nearer."""
    if not is_trimap:
        return np.asarray(Image.open(path).convert("L")) > 127
    trimap = np.asarray(Image.open(path))
    nearest = ndimage.distance_transform_edt(trimap == 3, None, False, True)
    return trimap[tuple(nearest)] == 1


def cases(data: Path, name: str) -> Iterator[tuple[Path, str, Any]]:
    """Each photo, its synset, and its mask's file or its boxes."""
    if name == "val":
        for path, boxes in boxes_by_photo(data / "val").items():
            yield path, path.parent.name, boxes
        return
    folder = data / ("pets" if name == "pets" else "masks")
    with (folder / "masks.csv").open(encoding="utf-8") as file:
        rows = sorted(csv.DictReader(file), key=lambda row: row["file"])
    for row in {"tuning": rows[0::2], "masks": rows[1::2], "pets": rows}[name]:
        yield folder / row["file"], row["synset"], folder / row["mask"]


def scores(regions: list[Region], truth: Any) -> dict[str, float]:
    if isinstance(truth, list):
        if not regions:
            return {"centre": 0}
        x0, y0, x1, y1 = max((region.mask for region in regions), key=lambda m: m.area).box
        x, y = (x0 + x1) / 2, (y0 + y1) / 2
        corners = (box.corners for box in truth)
        return {"centre": any(a <= x <= c and b <= y <= d for a, b, c, d in corners)}
    found = np.any([np.zeros_like(truth), *(r.mask.to_array() for r in regions)], axis=0)
    return {
        "IoU": overlap(found, truth),
        "boundary IoU": overlap(band(found), band(truth)),
        "box IoU": overlap(filled_box(found), filled_box(truth)),
    }


class Trial:
    """The model runs once for a photo, and each outline is then added as a request would."""

    def __init__(self) -> None:
        settings = load_settings(models=SPEC.name)
        self.explainer = BatchExplainer(settings)
        self.explainer.models.load()
        self.model = self.explainer.models.get(SPEC.name)
        self.sam = Sam(settings, self.explainer.models.device)

    def run(self, path: Path, synset: str, truth: Any, ways: list[str]) -> Iterator[dict[str, Any]]:
        make_task = task_maker(SPEC, ModelOptions(target=[synset]))
        prepared = prepare_photo(path.read_bytes(), SPEC, make_task, 10**9)
        photo = images.decode(path.read_bytes(), max_pixels=10**9, at_least=SPEC.photo_side)
        (plain,) = self.explainer.run([prepared.task])
        assert isinstance(plain, Outcome), plain
        for way in ways:
            start, outcome = time.process_time(), plain
            if way != "none":
                task = with_photo(replace(prepared.task, refine=way), photo, SPEC)
                outcome = add_outlines(self.model, self.sam, task, plain, lambda: None)
            answer = build_answer(
                SPEC, "token_cx", outcome, prepared.size, (), NO_TIMINGS, lambda *_: {}
            )
            regions = find_regions(answer, RegionOptions(min_probability=0))
            seconds = time.process_time() - start
            yield {"refine": way, "seconds": seconds, **scores(regions, truth)}

    @torch.no_grad()
    def forward_seconds(self) -> float:
        """Of timm's own float32 pass."""
        image, start = torch.zeros(1, 3, *SPEC.size), time.process_time()
        self.model.backbone.network(image)
        return time.process_time() - start


def report(rows: list[dict[str, Any]]) -> None:
    for name, way in dict.fromkeys((row["set"], row["refine"]) for row in rows):
        own = [row for row in rows if (row["set"], row["refine"]) == (name, way)]
        print(f"{name:7}{way:6}{len(own):4} photos", end="")
        for key in (key for key in own[0] if "IoU" in key or key == "centre"):
            values = np.array([row[key] for row in own], float)
            print(f"  {key} {values.mean():.3f} +- {values.std() / len(own) ** 0.5:.3f}", end="")
        seconds = np.median([row["seconds"] for row in own])
        passes = np.median([row["seconds"] / row["forward"] for row in own])
        print(f"  {seconds:.3f} s of CPU, {passes:.2f} forward passes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("ledger", type=Path)
    parser.add_argument("--sets", nargs="+", default=["masks", "pets", "val"])
    parser.add_argument("--refine", nargs="+", default=["none", "edges", "sam"])
    given = parser.parse_args()
    given.ledger.touch()
    rows = [json.loads(line) for line in given.ledger.read_text("utf-8").splitlines()]
    done, trial = {(row["set"], row["photo"], row["refine"]) for row in rows}, Trial()
    trial.forward_seconds()  # cold
    for name in given.sets:
        left = [
            (path, synset, truth, ways)
            for path, synset, truth in cases(given.data, name)
            if (ways := [way for way in given.refine if (name, path.name, way) not in done])
        ]
        for at, (path, synset, truth, ways) in enumerate(left):
            if at % 20 == 0:  # the machine's pace changes
                forward = trial.forward_seconds()
            truth = truth if name == "val" else true_mask(truth, name == "pets")
            for found in trial.run(path, synset, truth, ways):
                rows.append({"set": name, "photo": path.name, "forward": forward, **found})
                with given.ledger.open("a", encoding="utf-8") as file:
                    print(json.dumps(rows[-1]), file=file)
    report(rows)


if __name__ == "__main__":
    main()
