"""What every long step shares: its settings, its progress and its seeds."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import torch

from tokencx_core.datasets import Entry, StoredImage
from tokencx_core.errors import TokencxError
from tokencx_core.images import Photo
from tokencx_core.settings import Settings
from tokencx_worker.models.device import choose_device
from tokencx_worker.passes.progress import Notice, OnProgress, ignore
from tokencx_worker.passes.reading import PhotoReader
from tokencx_worker.passes.resuming import digest


@dataclass(frozen=True)
class RunContext:
    settings: Settings
    on_progress: OnProgress = ignore

    @cached_property
    def device(self) -> torch.device:
        return choose_device(self.settings)

    def photo(self, photo: Entry | Path, at_least: int, bit_depth: int | None = None) -> Photo:
        """Decode a photo within the settings' limits. The error for a bad one names it."""
        entry = Entry(StoredImage(photo), photo.name) if isinstance(photo, Path) else photo
        try:
            return PhotoReader.of(self.settings).photo(entry, at_least, bit_depth)
        except TokencxError as error:
            raise type(error)(f"{entry.location}: {error.message}") from None

    def say(self, line: str) -> None:
        self.on_progress(Notice(line))


def seed_from(*parts: object) -> int:
    """Return a seed of 32 bits, since torch's CPU generator ignores any higher ones."""
    return int(digest(*parts), 16) % 2**32


def draws_from(*parts: object) -> torch.Generator:
    return torch.Generator().manual_seed(seed_from(*parts))
