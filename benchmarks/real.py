"""The real model, photos and server that the measurements share."""

import csv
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
from tokencx_core.catalog import BUILT_IN
from tokencx_core.images import model_pixels, read_photo
from tokencx_core.settings import load_settings
from tokencx_worker.engine.vit import SplitViT
from tokencx_worker.loading import load_network

SPEC = BUILT_IN["vit_b16_orig"]


def real_vit() -> SplitViT:
    return SplitViT(load_network(load_settings().home, SPEC), SPEC.mean, SPEC.std)


def starter(name: str = "starter") -> Bank:
    return BankStore(load_settings().home).open(SPEC, name)


def pixels_of(paths: Sequence[Path]) -> Tensor:
    size = SPEC.input_size
    photos = (read_photo(path, max_pixels=10**9, max_bytes=10**9, at_least=size) for path in paths)
    return torch.from_numpy(np.stack([model_pixels(photo, size) for photo in photos]))


def boxes_by_photo(folder: Path) -> dict[Path, list[dict[str, str]]]:
    boxes: dict[Path, list[dict[str, str]]] = {}
    with (folder / "boxes.csv").open(newline="") as file:
        for row in csv.DictReader(file):
            boxes.setdefault(folder / row["file"], []).append(row)
    return boxes


def box_mask(boxes: list[dict[str, str]]) -> Tensor:
    """bool [size, size]: the pixels of the model's input whose centres lie in a box."""
    centres = (torch.arange(SPEC.input_size) + 0.5) / SPEC.input_size

    def within(box: dict[str, str], axis: str, side: str) -> Tensor:
        places = centres * int(box[side])
        return (int(box[f"{axis}0"]) <= places) & (places <= int(box[f"{axis}1"]))

    masks = [within(box, "y", "height")[:, None] & within(box, "x", "width") for box in boxes]
    return torch.stack(masks).any(dim=0)


@contextmanager
def server() -> Iterator[tuple[str, int]]:
    """`tokencx serve` with the real model on the CPU: its URL and its process id."""
    command = [sys.executable, "-m", "tokencx", "serve", "--port", "0", "--models", SPEC.name]
    with tempfile.TemporaryDirectory() as home:
        environment = os.environ | {"TOKENCX_HOME": home, "TOKENCX_DEVICE": "cpu"}
        with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as child:
            assert child.stderr is not None
            try:
                ready = next(line for line in child.stderr if "Ready" in line)
                threading.Thread(target=child.stderr.read, daemon=True).start()  # drains its log
                yield re.findall(r"http://[\d.:]+", ready)[0], child.pid
            finally:
                child.terminate()
                child.wait()
