"""The labelled photos of a repair, and which of them are held out."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import replace

from tokencx_core.datasets import ClassPhotos, Dataset, Entry, photo_seed, shuffled
from tokencx_core.errors import InvalidOption
from tokencx_core.schemas.repair import RepairOptions
from tokencx_worker.features.audit.survey import Surveyed


def entries_for(
    dataset: Dataset, groups: Sequence[ClassPhotos], options: RepairOptions
) -> tuple[list[Entry], list[Entry]]:
    """Those to learn from, and those that the data set itself sets apart for measuring."""
    taken = {e: None for group in groups for e in group.photos(options.seed)[: options.per_class]}
    classes = defaultdict(list)  # as the groups have them: a prediction must never be the label
    for group in groups:
        for entry in group.entries:
            classes[entry].append(group.info.class_id)
    training = [replace(entry, class_ids=tuple(classes[entry])) for entry in taken]
    apart: dict[int, list[Entry]] = defaultdict(list)
    if any(entry.split == "train" for entry in training):
        for entry in shuffled(dataset.entries, options.seed):
            if entry.split in ("valid", "test") and entry.class_id is not None:
                apart[entry.class_id].append(entry)
    return training, [entry for own in apart.values() for entry in own[: options.per_class]]


def set_aside(
    photos: Sequence[Surveyed], showing: Collection[Surveyed], share: float, seed: int
) -> list[Surveyed]:
    """That share of each class's photos with the concepts, and of those without.

    Copies of a photo stay on one side, and each of those groups keeps a photo to learn from.
    """
    strata: dict[tuple[int, bool], dict[str, list[Surveyed]]] = defaultdict(dict)
    for photo in sorted(photos, key=lambda photo: photo_seed(seed, photo.name)):
        strata[photo.classes[0], photo in showing].setdefault(photo.digest, []).append(photo)
    held: list[Surveyed] = []
    owed = 0.5  # what rounding leaves over goes to the next group, so that small classes count
    for _, pictures in sorted(strata.items()):
        owed += share * len(pictures)
        count = min(int(owed), len(pictures) - 1)
        held += (photo for copies in [*pictures.values()][:count] for photo in copies)
        owed -= int(owed)
    if not held:
        raise InvalidOption("There are too few photos to hold any out for the report; add more.")
    return held
