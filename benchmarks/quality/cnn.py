"""Concepts on ResNet-50: their parts, their pointing and their cost.

DATA holds `birds/<species>/` with `keypoints.csv`, and `train/` and `val/` with `boxes.csv`. A
species' first 35 photos fit a head and a bank, and the rest are scored. WORK keeps what is made,
so a second run goes on from it.
"""

import argparse
import statistics
import time
from collections.abc import Mapping
from pathlib import Path

import torch
import transformers

from benchmarks.timing import Call
from tokencx.cli import main as command

SOURCE, TO_FIT = "microsoft/resnet-50", 35


def run(work: Path, *words: object, unless: str = "") -> None:
    if not (unless and (work / "home" / unless).exists()):
        assert command([*map(str, words), "--home", str(work / "home")]) == 0


def parts(data: Path, work: Path) -> None:
    for species in (folder for folder in (data / "birds").iterdir() if folder.is_dir()):
        for at, photo in enumerate(sorted(species.iterdir())):
            copy = work / ("fitted" if at < TO_FIT else "scored") / species.name / photo.name
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_bytes(photo.read_bytes())
    run(work, "models", "probe", "cnn", work / "fitted", "--name", "birds", unless="models/birds")
    own = "--model", "birds"
    build = "banks", "build", work / "fitted", "--name", "own", "--rank", 4, "--activate"
    run(work, *build, *own, unless="banks/birds/own")
    points = (
        "--keypoints",
        data / "birds" / "keypoints.csv",
        "--metric",
        "keypoints",
        "--method",
        "token_cx",
    )
    run(
        work,
        "evaluate",
        work / "scored",
        *own,
        *points,
        "--target",
        "true",
        "--out",
        work / "parts",
    )


def pointing(data: Path, work: Path) -> None:
    own, boxes = ("--model", "cnn"), ("--boxes", data / "val" / "boxes.csv")
    build = "banks", "build", data / "train", "--name", "own", "--per-class", 5, "--activate"
    run(work, *build, *own, unless="banks/cnn/own")  # the saliency does not depend on the bank
    asked = "--method", "token_cx", "--method", "grad_cam", "--metric", "boxes", "--target", "true"
    run(work, "evaluate", data / "val", *own, *boxes, *asked, "--out", work / "pointing")


def cost(data: Path, work: Path) -> None:
    from tokencx_core.catalog import find_model
    from tokencx_core.images import decode, model_input
    from tokencx_core.settings import Settings
    from tokencx_core.tasks import Task
    from tokencx_worker.explainer.batches import BatchExplainer

    worker = BatchExplainer(settings := Settings(home=work / "home", models=("cnn",)))
    worker.models.load()
    photo = decode(_photo(data).read_bytes(), max_pixels=settings.max_pixels)
    task = Task(model_input(photo, find_model(settings.home, "cnn")), "cnn", targets=(0,))
    theirs = transformers.AutoModelForImageClassification.from_pretrained(SOURCE)
    image, forward = torch.randn(1, 3, 224, 224), torch.inference_mode()(theirs)
    backbone = worker.models.get("cnn").backbone
    _compare(
        {
            "transformers' forward pass": lambda: forward(image),
            "our own forward pass": lambda: backbone.logits(image),
            "an explanation": lambda: worker.run([task]),
        },
        rounds=15,
    )


def _photo(data: Path) -> Path:
    return min((data / "val").glob("*/*"))


def _compare(contenders: Mapping[str, Call], rounds: int) -> None:
    """CPU time, in turns, after a first call of each."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, call in [*contenders.items()] * (rounds + 1):
        start = time.process_time()
        call()
        times[name].append(time.process_time() - start)
    first = next(iter(times.values()))[1:]
    for name, (cold, *warm) in times.items():
        ratio = statistics.median(own / base for own, base in zip(warm, first, strict=True))
        print(f"{name}: {statistics.median(warm):.3f} s, {ratio:.2f} times; at first {cold:.1f} s")


def main() -> None:
    steps = {step.__name__: step for step in (parts, pointing, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--only", nargs="+", choices=steps, default=steps)
    options = parser.parse_args()
    run(options.work, "models", "add", "cnn", "--from", SOURCE, unless="models/cnn")
    for name in options.only:
        steps[name](options.data, options.work)


if __name__ == "__main__":
    main()
