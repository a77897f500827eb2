"""From files to batches of a model's inputs."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import TokencxError
from tokencx_core.images import Photo, model_input, read_photo
from tokencx_core.roots import Roots
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_core.text import one_line
from tokencx_worker.passes.progress import Notice, OnProgress, Skipped

T = TypeVar("T")


@dataclass(frozen=True)
class Sample:
    path: Path
    rel_path: str
    width: int
    height: int


def announce(dataset: Dataset, on_progress: OnProgress) -> None:
    """Tell what was assumed in reading a data set, and what was left out."""
    for note in dataset.notes:
        on_progress(Notice(f"note: {one_line(note)}"))
    for path, error in dataset.unreadable.items():
        on_progress(Skipped(path, error.detail, error.code))


def load_photo(settings: Settings, path: Path, at_least: int, roots: Roots = None) -> Photo:
    """Within the settings' limits, and only from under `roots` where there are any."""
    limits = {"max_pixels": settings.max_pixels, "max_bytes": settings.max_image_bytes}
    return read_photo(path, at_least=at_least, roots=roots, **limits)


def readable(
    entries: Iterable[Entry], read: Callable[[Entry], T], on_progress: OnProgress
) -> Iterator[T]:
    """What `read` makes of each photo, when asked. One that it refuses is reported and left out."""
    for entry in entries:
        try:
            found = read(entry)
        except TokencxError as error:
            on_progress(Skipped(entry.path, error.detail, error.code))
        else:
            yield found


@dataclass(frozen=True)
class Reader:
    settings: Settings
    spec: ModelSpec
    batch: int
    roots: Roots = None

    def photo(self, path: Path, at_least: int) -> Photo:
        return load_photo(self.settings, path, at_least, self.roots)

    def sample(self, entry: Entry) -> tuple[Sample, Pixels]:
        photo = self.photo(entry.path, self.spec.photo_side)
        return Sample(entry.path, entry.name, photo.width, photo.height), model_input(
            photo, self.spec
        )

    def batches(
        self, entries: Iterable[Entry], on_progress: OnProgress, most: int | None = None
    ) -> Iterator[tuple[Sequence[Sample], Sequence[Pixels]]]:
        """The first `most` readable photos, as many at a time as go through the network."""
        photos = islice(readable(entries, self.sample, on_progress), most)
        while part := list(islice(photos, self.batch)):
            samples, pixels = zip(*part, strict=True)
            yield samples, pixels
