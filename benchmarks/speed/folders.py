"""CPU time and peak memory of `tokencx explain FOLDER` and `banks build`, at two sizes.

It needs Linux, and a model in the home with ImageNet's classes, such as ResNet-18. Each command
runs on one thread in a forked process, so loading the model is counted and imports are not.
"""

import argparse
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from benchmarks.storing import store
from tokencx.cli import main as command
from tokencx_core.catalog import find_model
from tokencx_core.settings import load_settings
from tokencx_worker.models.loading import load_network

METHOD = (
    "CPU time of the whole command on one thread, with loading the model and without imports, "
    "divided by the photos and by the model's plain float32 forward pass, timed before and after "
    "it: for one photo at a time, and for each photo of a channels-last batch of four."
)


def sample(source: Path, target: Path, classes: int, photos: int) -> Path:
    """Copy the first photos of the first classes that have as many."""
    folders = [own for own in sorted(source.glob("n*")) if len([*own.iterdir()]) >= photos]
    for folder in folders[:classes]:
        (target / folder.name).mkdir(parents=True)
        for photo in sorted(folder.iterdir())[:photos]:
            shutil.copy(photo, target / folder.name)
    return target


def cost_of(words: Sequence[object]) -> tuple[float, float]:
    """Return the CPU seconds and the peak megabytes of a command and its child processes."""
    if not (child := os.fork()):
        for stream in (sys.stdout, sys.stderr):
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        os._exit(command([*map(str, words)]))
    _, status, usage = os.wait4(child, 0)
    if status:
        raise SystemExit(f"tokencx {' '.join(map(str, words))} failed.")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


@torch.no_grad()
def forward_seconds(network: torch.nn.Module, images: torch.Tensor) -> list[float]:
    times = []
    for _ in range(4):
        started = time.process_time()
        network(images)
        times.append((time.process_time() - started) / len(images))
    return times[1:]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--data", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", nargs="+", help="Run only the cases of these names.")
    parser.add_argument("--no-store", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    own_home = load_settings().home
    spec = find_model(own_home, options.model)
    network, one = load_network(own_home, spec), torch.randn(1, 3, *spec.size)
    batches = one, one.repeat(4, 1, 1, 1).contiguous(memory_format=torch.channels_last)
    figures: dict[str, object] = {"method": METHOD, "model": spec.architecture}
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        shutil.copytree(own_home / "models" / spec.name, work / "home" / "models" / spec.name)
        common = "--model", spec.name, "--home", work / "home", "--device", "cpu"
        cases = {  # the builds come first, since the last one's bank explains the folders
            "build_4_classes": ("imagenet", 4, 6),
            "build_40_classes": ("imagenet", 40, 6),
            "build_20_photos": ("train", 2, 10),
            "build_200_photos": ("train", 2, 100),
            "folder_20_photos": ("train", 2, 10),
            "folder_200_photos": ("train", 2, 100),
            "sheets_100_photos": ("train", 2, 50),  # the folder again, with a PNG for each photo
        }
        for name in options.only or cases:
            source, classes, photos = cases[name]
            folder = sample(options.data / source, work / name, classes, photos)
            output = "png" if name.startswith("sheets") else "json"
            words = ["explain", folder, "--out", work / f"{name}-out", "--format", output]
            if name.startswith("build"):
                words = ["banks", "build", folder, "--name", name, "--activate"]
            before = [forward_seconds(network, images) for images in batches]
            seconds, megabytes = cost_of([*words, *common])
            alone, batched = (
                statistics.median(earlier + forward_seconds(network, images))
                for earlier, images in zip(before, batches, strict=True)
            )
            each = seconds / (classes * photos)
            figures[name] = {
                "cpu_seconds": round(seconds, 2),
                "passes_per_photo": round(each / alone, 2),
                "batched_passes_per_photo": round(each / batched, 2),
                "peak_megabytes": round(megabytes),
            }
            print(name, figures[name], flush=True)
    if not options.no_store:
        store("folders", figures)


if __name__ == "__main__":
    main()
