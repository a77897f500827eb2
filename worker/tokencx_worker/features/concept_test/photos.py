"""The photos of a concept test: which of them it takes, and whether they are enough."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
from PIL import Image

from tokencx_core.datasets import Dataset, Entry, list_photos, photo_seed, shuffled
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots
from tokencx_worker.models.loaded import LoadedModel
from tokencx_worker.passes.cache import input_digest
from tokencx_worker.passes.progress import RunLog, Skipped
from tokencx_worker.passes.reading import announce, as_pixels, readable

# The fewest photos that a test needs, and the most that it takes.
IMAGES, EXAMPLES, RANDOM = (10, 100), (10, 100), (20, 500)
_THUMBNAIL = 32, 32
_CLASS, _RANDOM_SIDE = "the class", "the random side"


@dataclass(frozen=True)
class ConceptTestPhotos:
    """All the photos that a test may take."""

    images: Dataset  # of the tested class
    concepts: Mapping[str, Dataset]  # examples, by names that `concept_names` has checked
    random: Dataset

    @classmethod
    def read(
        cls, images: Path, concepts: Mapping[str, Path], random: Path, roots: Roots = None
    ) -> Self:
        """List the photos in these folders."""

        def listed(folder: Path, subject: str) -> Dataset:
            try:
                return list_photos(folder, roots)
            except InvalidOption as error:
                cause = f"There are no examples for {subject}. {error.message}"
                raise InvalidOption(cause) from None

        examples = {name: listed(folder, _concept(name)) for name, folder in concepts.items()}
        return cls(listed(images, _CLASS), examples, listed(random, _RANDOM_SIDE))


@dataclass(frozen=True)
class Sample:
    """The photos that a test takes."""

    images: list[Entry]
    concepts: dict[str, list[Entry]]
    random: list[Entry]

    @property
    def count(self) -> int:
        return sum(map(len, (self.images, self.random, *self.concepts.values())))


class _Signature(NamedTuple):
    """What identifies a picture, also after it was saved again or resized."""

    digest: str  # of the model's input
    thumbnail: np.ndarray  # int16


def sample_photos(model: LoadedModel, photos: ConceptTestPhotos, seed: int, log: RunLog) -> Sample:
    """Take a seeded sample of each set, and check that no example is among the random photos."""
    examples = {
        name: take(model, dataset, _concept(name), EXAMPLES, seed, log)
        for name, dataset in photos.concepts.items()
    }
    images = take(model, photos.images, _CLASS, IMAGES, seed, log)
    random = take(model, photos.random, _RANDOM_SIDE, RANDOM, seed, log)
    for name, own in examples.items():
        if both := _shared(own, random):
            raise InvalidOption(
                f"The same photos are on both sides: the random photos hold {len(both)} of the "
                f"{len(own)} examples of {name!r} ({both[0][0].location} is "
                f"{both[0][1].location}); remove them from one side."
            )
        if both := _shared(own, images):
            log.warn(
                f"{len(both)} of the {len(own)} examples of “{name}” are also photos of "
                "the class, so the test cannot tell the concept from the class itself."
            )
    return Sample([*images], {name: [*own] for name, own in examples.items()}, [*random])


def take(
    model: LoadedModel,
    dataset: Dataset,
    subject: str,
    limits: tuple[int, int],
    seed: int,
    log: RunLog,
) -> dict[Entry, _Signature]:
    """Return a seeded sample of different, readable photos, in an order that ignores names."""
    announce(dataset, log)
    (least, most), taken = limits, dict[Entry, _Signature]()
    for entry, pixels, _ in readable(shuffled(dataset.entries, seed), model.read, log):
        small = Image.fromarray(as_pixels(pixels, model.spec)).resize(
            _THUMBNAIL, Image.Resampling.BOX
        )
        signature = _Signature(input_digest(pixels), np.array(small, np.int16))
        if copy := _find_copy(signature, taken):
            reason = f"It shows the same picture as {copy.path.name}."
            log(Skipped(entry.path, reason, InvalidOption.code))
        else:
            taken[entry] = signature
        if len(taken) == most:
            break
    if len(taken) < least:
        count = len(dataset.entries)
        files = f" among its {count} files" if count > len(taken) else ""
        raise InvalidOption(
            f"Too few examples for {subject}: {dataset} has {len(taken)} different, readable "
            f"photos{files}, and a test needs at least {least}; add more."
        )
    return dict(sorted(taken.items(), key=lambda item: photo_seed(seed, item[1].digest)))


def _find_copy(photo: _Signature, others: Mapping[Entry, _Signature]) -> Entry | None:
    """Return a photo that shows the same picture. A copy with a small mark counts as different."""
    tolerance = 0.15 * photo.thumbnail.std(axis=(0, 1)).mean()  # flat pictures are all alike
    for entry, other in others.items():
        gap = np.abs(photo.thumbnail - other.thumbnail)
        if other.digest == photo.digest or (gap.max() <= 12 and gap.mean() < tolerance):
            return entry
    return None


def _shared(
    photos: Mapping[Entry, _Signature], others: Mapping[Entry, _Signature]
) -> list[tuple[Entry, Entry]]:
    return [(entry, copy) for entry, own in photos.items() if (copy := _find_copy(own, others))]


def _concept(name: str) -> str:
    return f"the concept {name!r}"
