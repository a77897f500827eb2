"""Fit concepts and explain 100 photos on ResNet-18, with tokencx and with Overcomplete."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Sequence
from pathlib import Path
from time import process_time

import numpy as np
import timm
import torch
from overcomplete.optimization import NMF
from PIL import Image
from torch import Tensor, nn

import tokencx
from benchmarks.real import boxes_by_photo
from benchmarks.storing import store
from benchmarks.timing import race
from tokencx_core.classes import imagenet_classes

SYNSETS = ("n01440764", "n02102040", "n03000684", "n03394916")
FITTED, RANK, SIDE = 50, 6, 224
METHOD = (
    f"CPU time on one thread, from the files on. Both fit {RANK} concepts to {FITTED} training "
    f"photos of each of {len(SYNSETS)} ImageNet classes, and explain 100 validation photos for "
    "their true class. Overcomplete runs its default NMF on the last feature map, and each of its "
    "concepts is weighted by the head's gradient. Pointing is the share of photos whose strongest "
    "cell has its centre in a true box."
)
PREPROCESSING = {"input_size": SIDE, "mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}

Photos = dict[str, list[Path]]


def with_tokencx(network: nn.Module, training: Path, photos: Photos) -> list[np.ndarray]:
    explainer = tokencx.Explainer(network, crop=1.0, **PREPROCESSING).fit(training, rank=RANK)
    answers = [explainer.explain(files, target=synset) for synset, files in photos.items()]
    return [np.array(answer.explanations[0].saliency) for own in answers for answer in own]


@torch.no_grad()
def with_overcomplete(network: nn.Module, training: Path, photos: Photos) -> list[np.ndarray]:
    transform = timm.data.create_transform(crop_pct=1.0, interpolation="bicubic", **PREPROCESSING)

    def features(files: Sequence[Path]) -> Tensor:
        images = torch.stack([transform(Image.open(file).convert("RGB")) for file in files])
        return torch.cat([*map(network.forward_features, images.split(8))]).permute(0, 2, 3, 1)

    maps = []
    for synset, files in photos.items():
        model = NMF(RANK)
        _, basis = model.fit(features(sorted((training / synset).iterdir())).flatten(0, 2))
        cells = features(files)
        codes = model.encode(cells.flatten(0, 2)).unflatten(0, cells.shape[:3])
        weights = network.get_classifier().weight[imagenet_classes().resolve(synset).class_id]
        maps += list((codes @ (basis @ weights)).numpy())
    return maps


def pointing(maps: list[np.ndarray], files: list[Path], folder: Path) -> float:
    boxes, hits = boxes_by_photo(folder), []
    for heat, file in zip(maps, files, strict=True):
        size = np.array(Image.open(file).size)
        cell = np.array(np.unravel_index(heat.argmax(), heat.shape))[::-1]
        x, y = size / 2 + ((cell + 0.5) / len(heat) - 0.5) * size.min()  # through the centre crop
        corners = [box.corners for box in boxes[file]]
        hits.append(any(x0 <= x <= x1 and y0 <= y <= y1 for x0, y0, x1, y1 in corners))
    return statistics.mean(map(float, hits))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(1)
    network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    photos = {synset: sorted((options.data / "val" / synset).iterdir()) for synset in SYNSETS}
    maps = {}
    with tempfile.TemporaryDirectory() as scratch:
        training = Path(scratch)
        for synset in SYNSETS:
            (training / synset).mkdir()
            for file in sorted((options.data / "train" / synset).iterdir())[:FITTED]:
                shutil.copy(file, training / synset)
        contenders = {
            "tokencx": lambda: maps.update(tokencx=with_tokencx(network, training, photos)),
            "Overcomplete": lambda: maps.update(
                Overcomplete=with_overcomplete(network, training, photos)
            ),
        }
        times = race(contenders, options.rounds, process_time)
    files = [file for own in photos.values() for file in own]
    figures = {
        name: {
            "cpu_seconds": round(statistics.median(times[name]) / 1000, 1),
            "pointing": pointing(maps[name], files, options.data / "val"),
        }
        for name in contenders
    }
    print(figures)
    store("concept_workflow", {"method": METHOD, **figures})


if __name__ == "__main__":
    main()
