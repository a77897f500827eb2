"""The cost of `banks build` on ResNet-18, for 4 classes and for 40, with six photos each."""

import argparse
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

from benchmarks.costs import IN_PASSES, cost_of_command, in_passes
from benchmarks.storing import store
from tokencx_core.catalog import find_model
from tokencx_worker.models.loading import load_network

PHOTOS = 6


def sample(source: Path, target: Path, classes: int, photos: int) -> Path:
    """Copy the first photos of the first classes that have as many."""
    folders = [own for own in sorted(source.glob("n*")) if len([*own.iterdir()]) >= photos]
    for folder in folders[:classes]:
        (target / folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:photos]:
            shutil.copy(photo, target / folder.name)
    return target


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    data = parser.parse_args().data
    torch.set_num_threads(1)
    for classes in (4, 40):
        with tempfile.TemporaryDirectory() as scratch:
            home = Path(scratch, "home")
            folder = sample(data / "imagenet", Path(scratch, "photos"), classes, PHOTOS)
            words = "banks", "build", folder, "--model", "resnet18", "--name", "own", "--home", home
            network = load_network(home, find_model(home, "resnet18"))
            found = in_passes(network, partial(cost_of_command, words), classes * PHOTOS)
        print(classes, found)
        store("classes", {"method": IN_PASSES, f"{classes} classes": found})


if __name__ == "__main__":
    main()
