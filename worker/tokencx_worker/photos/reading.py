"""From files to batches of a model's inputs."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import TokencxError
from tokencx_core.images import Photo, model_input, read_photo
from tokencx_core.roots import Roots
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.photos.progress import Report, Skipped


@dataclass(frozen=True)
class Sample:
    path: Path
    rel_path: str
    width: int
    height: int


def load_photo(settings: Settings, path: Path, at_least: int, roots: Roots = None) -> Photo:
    """Within the settings' limits, and only from under `roots` where there are any."""
    limits = {"max_pixels": settings.max_pixels, "max_bytes": settings.max_image_bytes}
    return read_photo(path, at_least=at_least, roots=roots, **limits)


@dataclass(frozen=True)
class Reader:
    settings: Settings
    spec: ModelSpec
    folder: Path  # where each `rel_path` starts
    batch: int
    roots: Roots = None

    def photo(self, path: Path, at_least: int) -> Photo:
        return load_photo(self.settings, path, at_least, self.roots)

    def readable(self, paths: Iterable[Path], report: Report) -> Iterator[tuple[Sample, Pixels]]:
        for path in paths:
            try:
                photo = self.photo(path, self.spec.photo_side)
            except TokencxError as error:
                report(Skipped(path, error.detail, error.code))
                continue
            name = path.relative_to(self.folder).as_posix()
            yield Sample(path, name, photo.width, photo.height), model_input(photo, self.spec)

    def batches(
        self, paths: Iterable[Path], report: Report, most: int | None = None
    ) -> Iterator[tuple[Sequence[Sample], Sequence[Pixels]]]:
        """The first `most` readable photos, as many at a time as go through the network."""
        photos = islice(self.readable(paths, report), most)
        while part := list(islice(photos, self.batch)):
            samples, pixels = zip(*part, strict=True)
            yield samples, pixels
