"""From files to batches of a model's inputs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry
from tokencx_core.errors import TokencxError
from tokencx_core.images import Photo, model_input, read_photo
from tokencx_core.roots import Roots
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_core.text import one_line
from tokencx_worker.photos.progress import Report, Skipped

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Sample:
    path: Path
    rel_path: str
    width: int
    height: int


def announce(dataset: Dataset, report: Report) -> None:
    """Tell what was assumed in reading a data set, and what was left out."""
    for note in dataset.notes:
        log.warning("note: %s", one_line(note))
    for path, error in dataset.unreadable.items():
        report(Skipped(path, error.detail, error.code))


def load_photo(settings: Settings, path: Path, at_least: int, roots: Roots = None) -> Photo:
    """Within the settings' limits, and only from under `roots` where there are any."""
    limits = {"max_pixels": settings.max_pixels, "max_bytes": settings.max_image_bytes}
    return read_photo(path, at_least=at_least, roots=roots, **limits)


@dataclass(frozen=True)
class Reader:
    settings: Settings
    spec: ModelSpec
    batch: int
    roots: Roots = None

    def photo(self, path: Path, at_least: int) -> Photo:
        return load_photo(self.settings, path, at_least, self.roots)

    def readable(self, entries: Iterable[Entry], report: Report) -> Iterator[tuple[Sample, Pixels]]:
        for entry in entries:
            try:
                photo = self.photo(entry.path, self.spec.photo_side)
            except TokencxError as error:
                report(Skipped(entry.path, error.detail, error.code))
                continue
            sample = Sample(entry.path, entry.name, photo.width, photo.height)
            yield sample, model_input(photo, self.spec)

    def batches(
        self, entries: Iterable[Entry], report: Report, most: int | None = None
    ) -> Iterator[tuple[Sequence[Sample], Sequence[Pixels]]]:
        """The first `most` readable photos, as many at a time as go through the network."""
        photos = islice(self.readable(entries, report), most)
        while part := list(islice(photos, self.batch)):
            samples, pixels = zip(*part, strict=True)
            yield samples, pixels
