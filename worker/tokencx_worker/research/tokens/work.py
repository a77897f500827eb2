"""What every long step shares: its settings, its progress, and results kept for a resume."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tokencx_core.settings import Settings
from tokencx_core.writes import write_atomically
from tokencx_worker.models.device import choose_device
from tokencx_worker.research.evaluation.ledger import digest

Tensors = dict[str, Tensor]
# From a total and its unit to the function that is called after each one.
Progress = Callable[[int, str], AbstractContextManager[Callable[[], None]]]


@dataclass(frozen=True)
class Work:
    settings: Settings
    progress: Progress = lambda total, unit: nullcontext(lambda: None)
    say: Callable[[str], None] = lambda line: None

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.settings)


@dataclass(frozen=True)
class Stash:
    """Finished pieces of work, each under a digest of all that it depends on."""

    folder: Path

    def find(self, key: object) -> Tensors | None:
        with suppress(FileNotFoundError, SafetensorError):
            return load(self._path(key).read_bytes())
        return None

    def get(self, key: object, compute: Callable[[], Tensors]) -> Tensors:
        if (found := self.find(key)) is None:
            found = {name: tensor.cpu() for name, tensor in compute().items()}
            write_tensors(self._path(key), found)
        return found

    def _path(self, key: object) -> Path:
        return self.folder / f"{digest(key)}.safetensors"


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    write_atomically(path, save(stored, metadata))


def seed_from(*parts: object) -> int:
    """32 bits, since torch's host generator drops the others."""
    return int(digest(*parts), 16) % 2**32


def draws_from(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_from(*parts))
