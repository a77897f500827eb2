"""The events by which a long task reports its progress. Commands print them, jobs store them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from tokencx_core.errors import MissingImage, spell
from tokencx_core.text import printable

_MOST_NAMED = 10  # skipped photos in the warnings of one result


@dataclass(frozen=True)
class Progress:
    label: str  # the current class or step; it may be empty
    done: int  # in a build, this includes what an earlier run finished
    total: int
    unit: str = "photos"  # a change of unit starts a new count


@dataclass(frozen=True)
class Skipped:
    path: Path  # a photo, or a folder
    reason: str
    code: str = MissingImage.code


@dataclass(frozen=True)
class LeftOut(Skipped):
    """A whole class that was left out. It does not count as a skipped photo."""

    label: str = ""


@dataclass(frozen=True)
class Notice:
    text: str
    is_warning: bool = False  # it qualifies the result, so `RunLog` keeps it


Event = Progress | Skipped | Notice
OnProgress = Callable[[Event], None]  # an exception from it stops the work, and keeps what is done


def ignore(event: Event) -> None:
    pass


@dataclass
class RunLog:
    """Passes events on, and keeps the warnings and the skipped photos for the run's result.

    A photo that is skipped in several steps of a run is reported once.
    """

    on_progress: OnProgress = ignore
    notes: list[str] = field(default_factory=list)
    skipped: dict[Path, Skipped] = field(default_factory=dict)

    def __call__(self, event: Event) -> None:
        if isinstance(event, Skipped):
            if event.path in self.skipped:
                return
            self.skipped[event.path] = event
        elif isinstance(event, Notice) and event.is_warning:
            self.notes.append(spell(event.text, "http").removeprefix("note: "))
        self.on_progress(event)

    def warn(self, text: str) -> None:
        """Report a warning now, and keep it for the result."""
        self(Notice(text, is_warning=True))

    @property
    def warnings(self) -> list[str]:
        """The notes, then each class that was left out, then the skipped photos by name."""
        classes = [event.reason for event in self.skipped.values() if isinstance(event, LeftOut)]
        photos = [event for event in self.skipped.values() if not isinstance(event, LeftOut)]
        lines = [f"{event.path} was skipped. {event.reason}" for event in photos[:_MOST_NAMED]]
        if len(photos) > _MOST_NAMED:
            lines.append(f"{len(photos) - _MOST_NAMED} more photos were skipped.")
        return [*map(printable, dict.fromkeys([*self.notes, *classes, *lines]))]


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
