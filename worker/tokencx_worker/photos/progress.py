"""What long work tells its caller on the way."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.errors import MissingImage


@dataclass(frozen=True)
class Progress:
    label: str  # of the class in hand
    done: int  # photos, with those of classes that an earlier run finished
    total: int


@dataclass(frozen=True)
class Skipped:
    path: Path  # a photo, or a whole class folder
    reason: str
    code: str = MissingImage.code


Report = Callable[[Progress | Skipped], None]
