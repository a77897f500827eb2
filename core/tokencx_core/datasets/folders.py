"""Labels and splits from the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Entry
from tokencx_core.datasets.splits import Split, splits_among
from tokencx_core.datasets.tables import is_unlabelled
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
    known = {name for name in folders if classes and classes.find(name)}
    splits = {} if split or known == {*folders} else _splits({*folders}, nested, known)
    for name, own in folders.items():
        is_wrapper = len(folders) == 1 and nested and not (known or name.isdigit())
        if splits or is_wrapper:
            label_by_folders(own, classes, depth + 1, splits.get(name, split))
        elif name in known or not is_unlabelled(name):
            label = (tidy(printable(name)),)
            says_little = name not in known and (len(folders) == 1 or classes)
            for entry in own:
                if says_little and (synset := synset_of(entry, classes)):
                    entry.labels = synset
                else:
                    steps = entry.relative.count("/") - depth - 1
                    entry.labels, entry.class_folder = label, entry.path.parents[steps]


def _splits(names: set[str], nested: set[str], known: set[str]) -> dict[str, Split]:
    """Each folder's split, or none. A class may be called as one: bus/, car/, train/.

    `nested` have subfolders, and `known` name a model's classes.
    """
    found = splits_among(names)
    if len({*found.values()}) > 1:
        are_splits = bool(nested & {*found}) or len(names) < 2 * len(found)
    else:
        are_splits = bool(found) and {*found} in (names, nested) and not known
    return {name: found.get(name, "other") for name in names} if are_splits else {}


def in_class_folders(entries: Iterable[Entry], classes: ClassList | None) -> bool:
    """Whether their folders name a model's classes; or, with no model, could name some."""
    names = {entry.labels[0] for entry in entries if entry.class_folder}
    if classes:
        return any(map(classes.find, names))
    are_heaps = all(_HEAP.fullmatch(fold(name)) for name in names)
    return len(names) > 1 and not are_heaps and "images" not in map(fold, names)


def synset_of(entry: Entry, classes: ClassList | None) -> tuple[str, ...]:
    """ImageNet's files are named `n01440764_10026.JPEG`."""
    match = re.match("n[0-9]{8}(?![0-9])", entry.path.name)
    return (match[0],) if match and (not classes or classes.find(match[0])) else ()
