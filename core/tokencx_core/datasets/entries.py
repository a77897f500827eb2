"""A data set's photos, and what is known of each."""

from dataclasses import dataclass, field
from pathlib import Path

from tokencx_core.datasets.boxes import Box
from tokencx_core.datasets.keypoints import Keypoint
from tokencx_core.datasets.splits import Split
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.text import printable


@dataclass(eq=False, slots=True)
class Entry:
    path: Path
    relative: str  # from the data set's folder, with slashes; of several, it starts with that one
    labels: tuple[str, ...] = ()  # its classes, as the user's folders or tables spell them
    class_ids: tuple[int, ...] = ()  # in a model's list, where `read_dataset` was given one
    split: Split | None = None
    class_folder: Path | None = None  # if its label is a folder's name
    boxes: list[Box] = field(default_factory=list)
    mask: Path | None = None
    keypoints: tuple[Keypoint, ...] = ()

    @property
    def name(self) -> str:
        """`relative`, fit for JSON."""
        return printable(self.relative)

    @property
    def class_id(self) -> int | None:
        return self.class_ids[0] if self.class_ids else None


@dataclass
class Dataset:
    sources: tuple[Path, ...]  # what the user named
    folder: Path  # where each `relative` starts; of several sources, the first one's
    entries: list[Entry]  # by path, or as a list has them
    unreadable: dict[Path, TokencxError] = field(default_factory=dict)  # subfolders, listed photos
    notes: list[str] = field(default_factory=list)  # what was assumed or left out, for the user
    tables: list[Path] = field(default_factory=list)  # that lie among the photos

    def __str__(self) -> str:
        return ", ".join(map(str, self.sources))

    def refusal(self, cause: str) -> InvalidOption:
        """The notes come along, since they often tell why."""
        return InvalidOption(" ".join([cause, *self.notes]))
