"""The real model, photos and server that the measurements share."""

import os
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from tokencx_bank_store import Bank, BankStore
from tokencx_core.catalog import BUILT_IN, ModelSpec
from tokencx_core.datasets.boxes import Box, draw_boxes, read_boxes
from tokencx_core.images import model_input, read_photo
from tokencx_core.settings import load_settings
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.models.loading import load_network

SPEC = BUILT_IN["vit_b16_orig"]


def real_vit() -> SplitViT:
    return SplitViT(load_network(load_settings().home, SPEC), SPEC.mean, SPEC.std)


def starter(name: str = "starter") -> Bank:
    return BankStore(load_settings().home).open(SPEC, name)


def pixels_of(paths: Sequence[Path], spec: ModelSpec = SPEC) -> Tensor:
    side = spec.photo_side
    photos = (read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=side) for path in paths)
    return torch.from_numpy(np.stack([model_input(photo, spec) for photo in photos]))


def boxes_by_photo(folder: Path) -> dict[Path, list[Box]]:
    boxes: dict[Path, list[Box]] = {}
    for box in read_boxes(folder / "boxes.csv"):
        boxes.setdefault(folder / box.file, []).append(box)
    return boxes


def box_mask(boxes: list[Box]) -> Tensor:
    """bool [height, width], on the model's input. The boxes state their photo's size."""
    width, height = map(round, boxes[0].frame or ())
    return torch.from_numpy(draw_boxes(boxes, (width, height), SPEC))


@contextmanager
def server(**settings: object) -> Iterator[tuple[str, int]]:
    """Run `tokencx serve` on the CPU, and yield its URL and its process id.

    Unless `settings` say otherwise, it serves the default model from an empty home.
    """
    command = [sys.executable, "-m", "tokencx", "serve", "--port", "0"]
    with tempfile.TemporaryDirectory() as home:
        given = {"home": home, "device": "cpu", "models": SPEC.name} | settings
        environment = os.environ | {f"TOKENCX_{key.upper()}": str(given[key]) for key in given}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
            assert child.stderr is not None
            try:
                ready = next(line for line in child.stderr if "Ready" in line)
                threading.Thread(target=child.stderr.read, daemon=True).start()  # drains its log
                yield re.findall(r"http://[\d.:]+", ready)[0], child.pid
            finally:
                child.terminate()
                child.wait()
