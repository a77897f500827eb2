"""Activations and gradients, computed once for each photo and kept on disk by its pixels."""

import hashlib
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tokencx_core.errors import TokencxError
from tokencx_core.tasks import Pixels
from tokencx_core.writes import write_atomically, writing
from tokencx_worker.explaining.layers import LOGITS

_FORMAT_VERSION = 1

ByLayer = list[Tensor]  # one tensor for each layer, whose last axis is that layer's channels
Named = dict[str, Tensor]


@dataclass(frozen=True)
class Seen:
    """A set of photos."""

    rows: ByLayer  # activations, or gradients: [photos, channels]
    logit: Tensor  # [photos]: the target's, less the mean of all classes', which decides nothing

    @classmethod
    def of(cls, found: Named, layers: Sequence[str], target: int) -> "Seen":
        logits = found[LOGITS]
        shared = logits.mean(dim=1) if logits.shape[1] > 1 else 0
        return cls([found[layer] for layer in layers], logits[:, target] - shared)

    def __len__(self) -> int:
        return len(self.logit)

    def __getitem__(self, photos: slice | Tensor) -> "Seen":
        return Seen([layer[photos] for layer in self.rows], self.logit[photos])


class Source(Protocol):
    @property
    def digest(self) -> str: ...

    def pixels(self) -> Pixels: ...


class Cache:
    """`setup` holds all that the figures depend on, besides the photo."""

    def __init__(self, folder: Path, setup: object, batch: int, advance: Callable[[], None]):
        self._folder, self._batch, self._advance = folder, batch, advance
        self._setup = repr((_FORMAT_VERSION, setup))

    def rows(self, kind: str, photos: Sequence[Source], run: Callable[[Tensor], Named]) -> Named:
        """What `run` gives for these photos' pixels, on the host. Each is [photos, ...]."""
        found: list[Named] = []
        for start in range(0, len(photos), self._batch):
            part = photos[start : start + self._batch]
            paths = [self._path(kind, photo) for photo in part]
            known = {at: stored for at, path in enumerate(paths) if (stored := _read(path))}
            if missing := [at for at in range(len(part)) if at not in known]:
                fresh = run(torch.from_numpy(np.stack([part[at].pixels() for at in missing])))
                if not all(values.isfinite().all() for values in fresh.values()):
                    raise TokencxError("The model gave a number that is not finite.")
                for row, at in enumerate(missing):
                    known[at] = {name: values[row].cpu().clone() for name, values in fresh.items()}
                    with writing(self._folder):
                        self._folder.mkdir(parents=True, exist_ok=True)
                        write_atomically(paths[at], save(known[at]))
            for at in range(len(part)):
                found.append(known[at])
                self._advance()
        return {name: torch.stack([row[name] for row in found]) for name in found[0]}

    def expire(self, retention: float) -> None:
        """Remove what no test has used for `retention` seconds."""
        for path in self._folder.glob("*"):
            with suppress(OSError):
                if time.time() > path.stat().st_mtime + retention:
                    path.unlink()

    def _path(self, kind: str, photo: Source) -> Path:
        key = hashlib.sha256(f"{self._setup}/{kind}/{photo.digest}".encode()).hexdigest()
        return self._folder / f"{key}.safetensors"


def _read(path: Path) -> Named | None:
    try:
        os.utime(path)
        return load(path.read_bytes())
    except (OSError, SafetensorError):
        return None
