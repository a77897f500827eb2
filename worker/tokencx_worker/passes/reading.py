"""From a dataset's photos to batches of a model's inputs. A bad photo is reported and skipped."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Dataset, Entry, InMemory, prefetched
from tokencx_core.errors import BucketUnreachable, TokencxError
from tokencx_core.images import Photo, model_input
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_core.text import one_line
from tokencx_worker.passes.progress import Notice, OnProgress, Skipped

T = TypeVar("T")

# One input of a model. Pixels, uint8 [height, width, 3], are normalized on their way in. A float
# array [channels, height, width] reaches the network unchanged.
Input = NDArray[Any]


class PreparedInput(InMemory):
    """An image in memory whose `load` returns an `Input`, which is not preprocessed again."""


class RoundedPixels(np.ndarray[Any, Any]):
    """The nearest uint8 pixels to a float input, for drawing and editing.

    The network gets `exact`, the input itself. An array that is made from this one has none.
    """

    exact: Input | None = None
    levels: tuple[Sequence[float], Sequence[float]]  # the mean and the std


class Decoded(NamedTuple):
    """A photo that is ready for the model."""

    entry: Entry
    input: Input
    size: tuple[int, int]  # the width and height of the original, upright photo


@dataclass(frozen=True)
class PhotoReader:
    """Decodes photos within limits on their size."""

    max_pixels: int = Settings.model_fields["max_pixels"].default
    max_bytes: int = Settings.model_fields["max_image_bytes"].default

    @classmethod
    def of(cls, settings: Settings) -> "PhotoReader":
        """Return a reader with the limits of these settings."""
        return cls(settings.max_pixels, settings.max_image_bytes)

    def photo(self, entry: Entry, at_least: int, bit_depth: int | None = None) -> Photo:
        """Return the whole upright photo. A large one may be reduced, but not below `at_least`."""
        if isinstance(entry.source, InMemory) and isinstance(found := entry.source.load(), Photo):
            return found
        return entry.decode(
            max_pixels=self.max_pixels,
            max_bytes=self.max_bytes,
            at_least=at_least,
            bit_depth=bit_depth,
        )

    def read(self, entry: Entry, spec: ModelSpec) -> Decoded:
        """Return the photo as the model's input."""
        if isinstance(entry.source, PreparedInput):
            found = np.asarray(entry.source.load())
            return Decoded(entry, found, (spec.size[1], spec.size[0]))
        photo = self.photo(entry, spec.photo_side, spec.bit_depth)
        return Decoded(entry, model_input(photo, spec), (photo.width, photo.height))


def as_pixels(image: Input, spec: ModelSpec) -> Pixels:
    """Return an input as uint8 [height, width, 3], to be drawn or compared. Floats are rounded."""
    if image.dtype == np.uint8:
        return image
    levels = (image.transpose(1, 2, 0) * spec.std + spec.mean) * 255
    return np.asarray(levels.round().clip(0, 255), np.uint8)


def announce(dataset: Dataset, on_progress: OnProgress) -> None:
    """Report what the label reader assumed about a dataset, and what it could not read."""
    for note in dict.fromkeys(dataset.notes):
        on_progress(Notice(f"note: {one_line(note)}", is_warning=True))
    for path, error in dataset.unreadable.items():
        on_progress(Skipped(path, error.detail, error.code))


def readable(
    entries: Iterable[Entry],
    read: Callable[[Entry], T],
    on_progress: OnProgress,
    expected: int | None = None,
) -> Iterator[T]:
    """Yield `read(entry)` for each photo. One that cannot be read is reported and skipped.

    Photos in a bucket are fetched ahead, but only the `expected` first ones if that is given.
    """
    entries = iter(entries)
    for entry in chain(prefetched(islice(entries, expected)), entries):
        try:
            found = read(entry)
        except BucketUnreachable:
            raise
        except TokencxError as error:
            on_progress(Skipped(entry.path, error.detail, error.code))
        else:
            yield found


def batches(
    entries: Iterable[Entry],
    read: Callable[[Entry], T],
    size: int,
    on_progress: OnProgress,
    most: int | None = None,
) -> Iterator[list[T]]:
    """Yield the first `most` readable photos in lists of `size`, reading each list when asked."""
    photos = islice(readable(entries, read, on_progress, most), most)
    while batch := list(islice(photos, size)):
        yield batch
