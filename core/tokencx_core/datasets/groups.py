"""Groups a dataset's photos by class, and gives the seeded orders in which they are taken.

Stored runs depend on these orders. They follow from the photos' own names, so that every machine
and every sample size agree.
"""

import hashlib
import os
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from tokencx_core.classes import EVERY_CLASS, ClassInfo, ClassList, named_classes
from tokencx_core.datasets.entries import Dataset, Entry, prefetched
from tokencx_core.datasets.listing import join, list_photos
from tokencx_core.datasets.reading import Sources, read_dataset
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass, option
from tokencx_core.recipes import Scope
from tokencx_core.roots import Roots
from tokencx_core.text import fold


@dataclass(frozen=True)
class ClassPhotos:
    info: ClassInfo
    label: str  # as the user's folder or table spells it
    place: Path  # its folder, or where a folder of that name would be
    entries: list[Entry]

    def __str__(self) -> str:
        return str(self.entries[0].class_folder or f"the label {self.label!r}")

    def photos(self, seed: int) -> list[Entry]:
        return shuffled(self.entries, seed, self.name_of)

    def name_of(self, entry: Entry) -> str:
        """Return a photo's path below its class folder, so that moving that keeps the order."""
        if entry.class_folder and self.info != EVERY_CLASS:
            return entry.path.relative_to(entry.class_folder).as_posix()
        return entry.relative


def photo_seed(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()[:7])


def shuffled(
    entries: Iterable[Entry], seed: int, name_of: Callable[[Entry], str] = lambda e: e.relative
) -> list[Entry]:
    return sorted(entries, key=lambda entry: photo_seed(seed, name_of(entry)))


def in_turns(entries: Iterable[Entry], seed: int) -> list[Entry]:
    """Shuffle the photos so that every prefix of the result is balanced over the classes."""
    seen: Counter[int | None] = Counter()
    turn = {}
    for entry in shuffled(entries, seed):
        turn[entry] = seen[entry.class_id]
        seen[entry.class_id] += 1
    return sorted(turn, key=lambda entry: turn[entry])


def whole(dataset: Dataset) -> ClassPhotos:
    """Return all the photos as one class, whatever their labels."""
    return ClassPhotos(EVERY_CLASS, dataset.folder.name, dataset.folder, dataset.entries)


def by_class(dataset: Dataset, classes: ClassList) -> list[ClassPhotos]:
    """Return the training photos of each of a model's classes that has some, by class index.

    Each label must name one class. A photo with several counts for each.
    """
    found: dict[int, ClassPhotos] = {}
    for label, entries in _training_photos(dataset).items():
        folder = entries[0].class_folder
        try:
            info = classes.of_folder(label)
        except (UnknownClass, AmbiguousClass) as error:
            cure = f"Rename or move the folder {folder}" if folder else f"Relabel {entries[0].name}"
            raise dataset.refusal(f"{cure}. {error.detail}") from None
        group = ClassPhotos(info, label, folder or dataset.folder / label, [])
        group = found.setdefault(info.class_id, group)
        twins = {entry.class_folder for entry in group.entries} - {None}
        if folder and any(twin and twin.parent == folder.parent for twin in twins):
            raise InvalidOption(
                f"The folders {group.label!r} and {label!r} both name "
                f"class {info.class_id} ({info.label}); merge them."
            )
        group.entries[:] = dict.fromkeys([*group.entries, *entries])
    if not found:
        raise dataset.refusal(
            f"{dataset} holds no class folder with photos. Give each class a folder of its own, "
            f"named by its index or label, such as 0 or {classes[0].label!r}, "
            "or add a metadata.csv with the columns file_name and label."
        )
    return [found[class_id] for class_id in sorted(found)]


def by_label(
    dataset: Dataset, *, numbers_by_size: bool = True, multi_label: bool = False
) -> list[ClassPhotos]:
    """Return the training photos of each label, as two or more new classes in sorted order.

    With `numbers_by_size`, the label `10` comes after `9`. A photo with several labels is left out,
    unless the classes are `multi_label`.
    """

    def order(label: str) -> list[str | int]:
        parts = re.split("([0-9]{1,18})", label) if numbers_by_size else [label]
        return [int(part) if at % 2 else part for at, part in enumerate(parts)]

    groups = _training_photos(dataset)
    several = {entry: None for own in groups.values() for entry in own if entry.labels[1:]}
    if several and not multi_label:
        example = next(iter(several))
        dataset.notes.append(
            f"{len(several)} photos with several labels are left out, such as {example.name} "
            f"({', '.join(example.labels)})."
        )
        groups = {name: [e for e in own if e not in several] for name, own in groups.items()}
    labels = sorted((label for label, own in groups.items() if own), key=order)
    if len(labels) < 2:
        raise dataset.refusal(
            f"{dataset} needs two or more subfolders with photos, each named after its class, "
            "or a metadata.csv with the columns file_name and label."
        )
    spellings: dict[str, str] = {}
    for label in labels:
        if (other := spellings.setdefault(fold(label), label)) != label:
            dataset.notes.append(f"{other!r} and {label!r} count as two classes.")
    return [
        ClassPhotos(
            info, label, groups[label][0].class_folder or dataset.folder / label, groups[label]
        )
        for info, label in zip(named_classes(tuple(labels)), labels, strict=True)
    ]


def scoped(
    sources: Sources, classes: ClassList, scope: Scope | None, roots: Roots = None
) -> tuple[Dataset, list[ClassPhotos]]:
    """Read the photos of a bank, by class or all as one.

    With no scope, they are read by class if a folder right inside a source is named after one.
    """
    if scope != "classes":
        named = [sources] if isinstance(sources, Path) else sources
        parts = [list_photos(source, roots) for source in named]
        tops = {
            e.relative.split("/")[0] for part in parts for e in part.entries if "/" in e.relative
        }
        if scope == "all" or not any(map(classes.knows, tops)):
            return (dataset := join(parts)), [whole(dataset)]
    try:
        return (dataset := read_dataset(sources, classes, roots)), by_class(dataset, classes)
    except InvalidOption as error:
        cure = "" if scope else f" To ignore the folders, use {option('scope', 'all')}."
        raise InvalidOption(error.detail + cure) from None


def listing_digest(groups: Iterable[ClassPhotos], most: int | None = None, seed: int = 0) -> str:
    """Return a hash that changes when a photo is added, removed, renamed, relabelled or edited.

    Args:
        groups: The photos, by class.
        most: If a run uses only the first so many of each class, only those files are read.
        seed: The seed that orders each class's photos.
    """
    digest = hashlib.sha256()
    for group in groups:
        used = {entry: entry.digest() for entry in prefetched(group.photos(seed)[:most])}
        for entry in group.entries:
            name = PurePosixPath(group.place.name, group.name_of(entry))
            digest.update(os.fsencode(f"{name}\0{used.get(entry, '')}\0"))
    return digest.hexdigest()


def _training_photos(dataset: Dataset) -> dict[str, list[Entry]]:
    """Group the photos by label. Of a dataset with splits, only `train` is used."""
    labelled = [entry for entry in dataset.entries if entry.labels]
    splits = {entry.split for entry in labelled} - {None}
    if "train" in splits or any(entry.split is None for entry in labelled):
        if held := sum(entry.split not in ("train", None) for entry in labelled):
            dataset.notes.append(f"Only the train split is used; {held} other photos are left out.")
        labelled = [entry for entry in labelled if entry.split in ("train", None)]
    elif splits == {"other"}:
        raise dataset.refusal(
            f"{dataset} has splits, and none with labels is called `train`; rename the one to use."
        )
    elif len(splits) > 1:
        examples = {entry.split: entry.name for entry in labelled if entry.split}
        raise dataset.refusal(
            f"{dataset} has no labelled train split; name the folder or table of the one to use "
            f"({' or '.join(f'{split}, with {name}' for split, name in examples.items())})."
        )
    bare = [
        e for e in dataset.entries if not (e.labels or e.is_negative) and e.split in ("train", None)
    ]
    if bare and labelled:
        dataset.notes.append(f"{len(bare)} photos have no label, such as {bare[0].name}.")
    groups = defaultdict(list)
    for entry in labelled:
        for label in entry.labels:
            groups[label].append(entry)
    return groups
