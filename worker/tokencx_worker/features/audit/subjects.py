"""The photos of an audit, with their labels and boxes."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import islice
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from tokencx_core.datasets import Dataset, Entry, shuffled
from tokencx_core.datasets.boxes import draw_boxes
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.tasks import Pixels
from tokencx_worker.passes.progress import OnProgress, Skipped
from tokencx_worker.passes.reading import Reader


@dataclass(frozen=True, eq=False)
class Subject:
    """A photo to audit. It is decoded anew each time, so that memory stays flat."""

    name: str
    pixels: Callable[[], Pixels]  # the model's input
    class_ids: tuple[int, ...] = ()  # its labels
    in_boxes: Callable[[], NDArray[np.float32] | None] = lambda: None  # [rows, columns], 0 to 1
    entry: Entry | None = None  # its file
    index: int = 0  # among the files of both sets
    is_against: bool = False  # it is of the set that the audited one is compared with


def chosen(dataset: Dataset, per_class: int | None, seed: int) -> list[Entry]:
    """In the data set's order. The photos with no label count as one class."""
    counts: Counter[int | None] = Counter()
    kept = set()
    for entry in shuffled(dataset.entries, seed):
        counts[entry.class_id] += 1
        if per_class is None or counts[entry.class_id] <= per_class:
            kept.add(entry)
    return [entry for entry in dataset.entries if entry in kept]


def subjects_of(
    reader: Reader,
    entries: Sequence[Entry],
    against: Sequence[Entry],
    on_bad_boxes: Callable[[str], None] = lambda reason: None,
) -> list[Subject]:
    def pixels(entry: Entry) -> Pixels:
        return reader.sample(entry)[1]

    @cache
    def in_boxes(entry: Entry) -> NDArray[np.float32] | None:
        if not entry.boxes:
            return None
        photo = reader.photo(entry.path, reader.spec.photo_side)
        try:
            inside = draw_boxes(entry.boxes, (photo.width, photo.height), reader.spec)
        except InvalidOption as error:
            on_bad_boxes(f"{entry.name}: {error.detail}")
            return None
        picture = Image.fromarray(inside.astype(np.float32))
        return np.asarray(picture.resize(reader.spec.grid[::-1], Image.Resampling.BOX))

    return [
        Subject(
            entry.name,
            partial(pixels, entry),
            entry.class_ids,
            partial(in_boxes, entry),
            entry,
            index,
            is_against=index >= len(entries),
        )
        for index, entry in enumerate([*entries, *against])
    ]


def named(dataset: Dataset) -> str:
    first, *rest = dataset.sources
    return f"{first} and {len(rest)} more" if len(rest) > 1 else str(dataset)


def doubts(dataset: Dataset) -> Iterator[str]:
    """What could make the accuracy another than the reader expects."""
    entries, source = dataset.entries, named(dataset)
    if strange := [entry for entry in entries if entry.labels and not entry.class_ids]:
        yield (
            f"In {source}, {len(strange)} photos count as unlabelled, since their label is not "
            f"one of the model's classes: {strange[0].labels[0]!r}, for one."
        )
    if len(splits := sorted({entry.split for entry in entries if entry.split})) > 1:
        yield (
            f"{source} holds the splits {' and '.join(splits)}, and the figures cover them all; "
            "name the folder or table of one to audit it alone."
        )


def batches(
    subjects: Sequence[Subject], size: int, on_progress: OnProgress
) -> Iterator[tuple[Sequence[Subject], Sequence[Pixels]]]:
    """A photo that cannot be read is reported and left out."""

    def read() -> Iterator[tuple[Subject, Pixels]]:
        for subject in subjects:
            try:
                yield subject, subject.pixels()
            except TokencxError as error:
                path = subject.entry.path if subject.entry else Path(subject.name)
                on_progress(Skipped(path, error.detail, error.code))

    photos = read()
    while part := list(islice(photos, size)):
        yield [subject for subject, _ in part], [pixels for _, pixels in part]
