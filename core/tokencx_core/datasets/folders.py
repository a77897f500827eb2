"""Labels and splits from the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Entry
from tokencx_core.datasets.splits import Split, splits_among
from tokencx_core.text import fold, printable, tidy

# A large set's photos often come in numbered heaps.
_HEAP = re.compile(r"(.* )?(part|batch|shard|chunk|images?|imgs?) ?[0-9]+")


def label_by_folders(
    entries: Sequence[Entry], classes: ClassList | None, depth: int = 0, split: Split | None = None
) -> None:
    """The class folders are the first that are no split, and do not just wrap all the others."""
    folders: dict[str, list[Entry]] = defaultdict(list)
    nested = set()
    for entry in entries:
        entry.split = split
        top, *below = entry.relative.split("/")[depth:]
        if below:
            folders[top].append(entry)
        else:
            entry.labels = synset_of(entry, classes)
        if len(below) > 1:
            nested.add(top)
    splits = {} if split else splits_among(folders)
    is_class = {name: bool(classes and classes.find(name)) for name in folders}
    # One split's name may be a class's, as in bus/, car/, train/ or in valid/, invalid/.
    is_split = len({*splits.values()}) > 1 or (
        {*splits} in ({*folders}, nested) and not any(is_class.values())
    )
    for name, own in folders.items():
        is_wrapper = len(folders) == 1 and nested and not (is_class[name] or name.isdigit())
        if splits and is_split:
            label_by_folders(own, classes, depth + 1, splits.get(name, "other"))
        elif is_wrapper:
            label_by_folders(own, classes, depth + 1, split)
        else:
            label = (tidy(printable(name)),)
            says_little = not is_class[name] and (len(folders) == 1 or classes)
            for entry in own:
                if says_little and (synset := synset_of(entry, classes)):
                    entry.labels = synset
                else:
                    steps = entry.relative.count("/") - depth - 1
                    entry.labels, entry.class_folder = (
                        label,
                        entry.path.parents[min(steps, len(entry.path.parents) - 1)],
                    )


def in_class_folders(entries: Iterable[Entry], classes: ClassList | None) -> bool:
    """Whether their folders name a model's classes; or, with no model, could name some."""
    names = {entry.labels[0] for entry in entries if entry.class_folder}
    if classes:
        return any(map(classes.find, names))
    return len(names) > 1 and not all(_HEAP.fullmatch(fold(name)) for name in names)


def synset_of(entry: Entry, classes: ClassList | None) -> tuple[str, ...]:
    """ImageNet's files are named `n01440764_10026.JPEG`."""
    match = re.match("n[0-9]{8}(?![0-9])", entry.path.name)
    return (match[0],) if match and (not classes or classes.find(match[0])) else ()
