"""The folders of a test: which photos it takes, and whether they can carry one."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets import Entry, list_photos, photo_seed, shuffled
from tokencx_core.errors import InvalidOption
from tokencx_core.images import model_input
from tokencx_core.roots import Roots
from tokencx_core.settings import Settings
from tokencx_core.tasks import Pixels
from tokencx_worker.passes.progress import OnProgress, Skipped
from tokencx_worker.passes.reading import announce, load_photo, readable

# The fewest photos that a test needs, and the most that it takes.
IMAGES, EXAMPLES, RANDOM = (10, 100), (10, 100), (20, 500)
_THUMBNAIL = 32, 32


@dataclass(frozen=True, eq=False)
class Example:
    path: Path
    digest: str  # of the model's input
    thumbnail: np.ndarray = field(repr=False)  # int16
    pixels: Callable[[], Pixels] = field(repr=False)  # decoded anew, so that memory stays flat

    @classmethod
    def of(cls, path: Path, read: Callable[[], Pixels]) -> "Example":
        pixels = read()
        small = Image.fromarray(pixels).resize(_THUMBNAIL, Image.Resampling.BOX)
        digest = hashlib.sha256(pixels.tobytes()).hexdigest()
        return cls(path, digest, np.array(small, np.int16), read)


@dataclass(frozen=True)
class Photos:
    images: list[Example]
    concepts: dict[str, list[Example]]
    random: list[Example]
    warnings: list[str]

    @property
    def count(self) -> int:
        return sum(map(len, (self.images, self.random, *self.concepts.values())))


@dataclass(frozen=True)
class ExampleReader:
    """Reads folders for one model."""

    settings: Settings
    spec: ModelSpec
    roots: Roots
    seed: int
    on_progress: OnProgress

    def gather(self, images: Path, concepts: Mapping[str, Path], random: Path) -> Photos:
        examples = {
            name: self.take(folder, f"the concept {name!r}", *EXAMPLES)
            for name, folder in concepts.items()
        }
        photos = Photos(
            self.take(images, "the class", *IMAGES),
            examples,
            self.take(random, "the random side", *RANDOM),
            [],
        )
        for name, own in examples.items():
            if both := _shared(own, photos.random):
                raise InvalidOption(
                    f"The same photos are on both sides: the random photos hold {len(both)} of the "
                    f"{len(own)} examples of {name!r} ({both[0][0]} is {both[0][1]}); "
                    "remove them from one side."
                )
            if both := _shared(own, photos.images):
                photos.warnings.append(
                    f"{len(both)} of the {len(own)} examples of “{name}” are also photos of "
                    "the class, so the test cannot tell the concept from the class itself."
                )
        return photos

    def take(self, folder: Path, subject: str, least: int, most: int) -> list[Example]:
        """A seeded sample of different, readable photos, in an order that ignores their names."""
        try:
            dataset = list_photos(folder, self.roots)
        except InvalidOption as error:
            raise InvalidOption(f"There are no examples for {subject}. {error.detail}") from None
        announce(dataset, self.on_progress)
        entries = shuffled(dataset.entries, self.seed)
        taken: list[Example] = []
        for example in readable(entries, self._example, self.on_progress):
            if twin := find_twin(example, taken):
                reason = f"It shows the same picture as {twin.path.name}."
                self.on_progress(Skipped(example.path, reason, InvalidOption.code))
            else:
                taken.append(example)
            if len(taken) == most:
                break
        if len(taken) < least:
            files = f" among its {len(entries)} files" if len(entries) > len(taken) else ""
            raise InvalidOption(
                f"Too few examples for {subject}: {folder} has {len(taken)} different, readable "
                f"photos{files}, and a test needs at least {least}; add more."
            )
        return sorted(taken, key=lambda example: photo_seed(self.seed, example.digest))

    def _example(self, entry: Entry) -> Example:
        return Example.of(entry.path, partial(self._pixels, entry.path))

    def _pixels(self, path: Path) -> Pixels:
        photo = load_photo(self.settings, path, self.spec.photo_side, self.roots)
        return model_input(photo, self.spec)


def find_twin(photo: Example, others: Sequence[Example]) -> Example | None:
    """The same picture, also after it was saved anew or resized.

    No part may differ, so a photo and its copy with a small mark are two pictures.
    """
    tolerance = 0.15 * photo.thumbnail.std(axis=(0, 1)).mean()  # flat pictures are all alike
    for other in others:
        gap = np.abs(photo.thumbnail - other.thumbnail)
        if other.digest == photo.digest or (gap.max() <= 12 and gap.mean() < tolerance):
            return other
    return None


def _shared(photos: Sequence[Example], others: Sequence[Example]) -> list[tuple[Path, Path]]:
    return [(photo.path, twin.path) for photo in photos if (twin := find_twin(photo, others))]
