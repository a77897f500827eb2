"""What long work tells its caller on the way. A command draws it, and a job stores it."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.errors import MissingImage


@dataclass(frozen=True)
class Progress:
    label: str  # of the class or the step in hand; it may be empty
    done: int  # in a build, with what an earlier run finished
    total: int
    unit: str = "photos"  # a new one starts a new count


@dataclass(frozen=True)
class Skipped:
    path: Path  # a photo, or a folder
    reason: str
    code: str = MissingImage.code


@dataclass(frozen=True)
class LeftOut(Skipped):
    """A whole class. It does not count as a photo."""

    label: str = ""


@dataclass(frozen=True)
class Notice:
    text: str


Event = Progress | Skipped | Notice
OnProgress = Callable[[Event], None]  # an exception from it stops the work, and keeps what is done


def ignore(event: Event) -> None:
    pass


@dataclass
class Steps:
    """Counts up to `total`, and reports each step."""

    on_progress: OnProgress
    total: int
    unit: str = "photos"
    label: str = ""
    done: int = 0

    def advance(self, count: int = 1) -> None:
        self.done += count
        self.on_progress(Progress(self.label, self.done, self.total, self.unit))
