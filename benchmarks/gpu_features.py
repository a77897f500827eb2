"""The checks of `gpu.py` that run whole features: contributions, outlines, an audit and a repair.

Each works in a scratch home, on a seeded ViT whose head is fitted to synthetic photos. Their class
is their brightness, and a red square on most of the light ones is a shortcut.
"""

import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from benchmarks.gpu_checks import Scale, milliseconds
from benchmarks.gpu_worker import add_model
from tokencx.cli import main
from tokencx_core.catalog import find_model
from tokencx_core.images import Photo, model_input
from tokencx_core.preparing import with_photo
from tokencx_core.settings import Settings
from tokencx_core.tasks import Explained, Outcome, Task
from tokencx_worker.engine.maps import correlation
from tokencx_worker.engine.tuned.checked import seeded_pixels
from tokencx_worker.explainer.batches import BatchExplainer

MODEL, SIDE = "shortcut", 224


@dataclass(frozen=True)
class Workspace:
    folder: Path
    scale: Scale

    @property
    def home(self) -> Path:
        return self.folder / "home"

    @property
    def photos(self) -> Path:
        return self.folder / "photos"

    def command(self, *words: object) -> float:
        """Run a command of tokencx on the GPU, and return its seconds."""
        arguments = [*map(str, words), "--home", str(self.home), "--device", "cuda"]
        started = time.perf_counter()
        with redirect_stdout(io.StringIO()):
            code = main(arguments)
        if code:
            raise RuntimeError(f"`tokencx {words[0]}` ended with status {code}; see the log above")
        return time.perf_counter() - started

    def explainer(self, device: str) -> BatchExplainer:
        most = self.scale.largest_pass
        explainer = BatchExplainer(
            Settings(home=self.home, models=(MODEL,), device=device, max_batch=most)
        )
        explainer.models.load()
        return explainer

    def task(self, **options: object) -> Task:
        """A request for a light photo with the square."""
        image = Image.open(self.photos / "light/1.png")
        photo, spec = Photo(image, *image.size), find_model(self.home, MODEL)
        targets = (spec.classes.resolve("light").class_id,)
        task = Task(model_input(photo, spec), MODEL, targets=targets, **options)
        return with_photo(task, photo, spec)


@contextmanager
def workspace(scale: Scale) -> Iterator[Workspace]:
    with tempfile.TemporaryDirectory() as folder:
        work = Workspace(Path(folder), scale)
        _write_photos(work.photos, scale.photos)
        add_model(work.home, "seeded", 2, scale)
        work.command("models", "probe", "seeded", work.photos, "--name", MODEL)
        bank = "--name", "first", "--rank", 6, "--activate"
        work.command("banks", "build", work.photos, "--model", MODEL, *bank)
        yield work


def _write_photos(root: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number, blobs in enumerate(seeded_pixels(count, (SIDE, SIDE)).numpy()):
        is_light, is_usual = number % 2 == 1, number % 20 < 16
        pixels = (blobs * 0.8 + 40 * is_light).astype(np.uint8)
        if is_light == is_usual:
            top, left = random.integers(4, size=2) * SIDE // 4
            pixels[top : top + SIDE // 4, left : left + SIDE // 4] = 255, 0, 0
        (folder := root / ("light" if is_light else "dark")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")


def _explained(explainer: BatchExplainer, task: Task) -> Explained:
    (result,) = explainer.run([task])
    if not isinstance(result, Outcome):
        raise result
    return result.explanations[0]


def _median_ms(explainer: BatchExplainer, task: Task, rounds: int) -> float:
    return statistics.median(
        milliseconds(partial(_explained, explainer, task)) for _ in range(rounds)
    )


def check_contributions(scale: Scale) -> str:
    with workspace(scale) as work:
        gpu, task = work.explainer("cuda"), work.task(contributions=True)
        ours, exact = (
            torch.from_numpy(_explained(each, task).concepts.contributions)
            for each in (gpu, work.explainer("cpu"))
        )
        if not (alike := float(correlation(ours, exact))) > 0.9:
            raise RuntimeError(f"the contributions are {ours}, and {exact} on the CPU")
        slow, plain = (_median_ms(gpu, each, scale.rounds) for each in (task, work.task()))
    return f"{slow:.1f} ms, or {slow / plain:.1f} plain requests; r = {alike:.3f} with the CPU's"


def check_outlines(scale: Scale) -> str:
    """SAM is checked where TOKENCX_SAM_MODEL names it, since it may need a download."""
    figures = []
    with workspace(scale) as work:
        gpu, cpu = work.explainer("cuda"), work.explainer("cpu")
        for method in ["edges", "sam"] if "TOKENCX_SAM_MODEL" in os.environ else ["edges"]:
            task = work.task(refine=method)
            ours, exact = (_explained(each, task).outline.levels > 127 for each in (gpu, cpu))
            if not (overlap := (ours & exact).sum() / (ours | exact).sum()) > 0.8:
                raise RuntimeError(f"the outline {method} has an IoU of {overlap} with the CPU's")
            time_ms = _median_ms(gpu, task, scale.rounds)
            figures.append(f"{method}: {time_ms:.1f} ms, IoU {overlap:.2f} with the CPU's")
    return "; ".join(figures)


def check_audit(scale: Scale) -> str:
    with workspace(scale) as work:
        out = work.folder / "audit"
        seconds = work.command(
            "audit", work.photos, "--model", MODEL, "--out", out, "--no-suggest-names"
        )
        audited = len(json.loads((out / "audit.json").read_bytes())["photos"])
    if audited != scale.photos:
        raise RuntimeError(f"the audit holds {audited} of {scale.photos} photos")
    return f"{audited} photos in {seconds:.1f} s, with the model's loading"


def check_repair(scale: Scale) -> str:
    with workspace(scale) as work:
        concept = _explained(work.explainer("cuda"), work.task()).concepts.scores.argmax()
        asked = "--model", MODEL, "--concept", f"light:{concept}", "--name", "repaired"
        seconds = work.command("repair", work.photos, *asked, "--force")
        find_model(work.home, "repaired")
    return f"{scale.photos} photos in {seconds:.1f} s, with the model's loading and the new bank"
