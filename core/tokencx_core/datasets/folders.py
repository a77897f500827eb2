"""Labels and splits from the names of folders and files."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Entry
from tokencx_core.datasets.splits import Split, says_nothing, splits_among
from tokencx_core.datasets.tables import is_unlabelled
from tokencx_core.text import fold, printable, tidy

# A large dataset often comes in numbered shards.
_SHARD = re.compile(r"(.* )?(part|batch|shard|chunk|images?|imgs?) ?[0-9]+")


def label_by_folders(entries: Sequence[Entry], classes: ClassList | None) -> list[str]:
    """Give the photos the labels and splits that their folders name. Return notes for the user."""
    _label(entries, classes, 0, None)
    if not classes:
        return []
    indexed, doubtful, labels = [], [], {info.label for info in classes}
    is_number = cache(lambda name: name.isascii() and name.isdigit() and classes.find(name))
    is_index = cache(lambda name: is_number(name) and not {name, str(int(name))} & labels)
    for entry in entries:
        label, folders = "".join(entry.labels), entry.relative.split("/")[:-1]
        parent = folders[-1] if folders else entry.path.absolute().parent.name
        is_named = not label.isdigit() and classes.find(label)
        if not is_named and not parent.isdigit() and classes.find(parent):  # camera_1/tench/
            entry.labels = (tidy(printable(parent)),)
            entry.class_folder = entry.path.parent if folders else None
        elif not is_named and not folders and parent in labels:
            entry.labels = (parent,)
        elif is_index(label):
            # A number is an index only on its own: not in `03/14/`, and not in `camera_1/0/`.
            at = folders.index(label) if label in folders else 0
            is_wrapped = at and not (entry.split or says_nothing(folders[at - 1]))
            above = entry.class_folder.absolute().parent.name if entry.class_folder else ""
            if is_wrapped or any(map(str.isdigit, (above, *folders[at + 1 :]))):
                doubtful.append(entry)
                entry.labels, entry.class_folder = (), None
            else:
                indexed.append(entry)
    notes = []
    if indexed and (info := classes.find(indexed[0].labels[0])):
        notes.append(
            f"Numbered folders are read as class indices, so {indexed[0].name} is {info.label!r}."
        )
    if doubtful:
        notes.append(
            f"{len(doubtful)} photos count as unlabelled, such as {doubtful[0].name}, since the "
            "numbers in their paths need not be classes. If they are, name the folder right "
            "above them, or call each class folder by its label."
        )
    return notes


def _label(
    entries: Sequence[Entry], classes: ClassList | None, depth: int, split: Split | None
) -> None:
    """The class folders are the first that are not splits, and do not just wrap all the others."""
    folders: dict[str, list[Entry]] = defaultdict(list)
    nested = set()
    for entry in entries:
        entry.split = split
        top, *below = entry.relative.split("/")[depth:]
        if below:
            folders[top].append(entry)
        else:
            entry.labels = _synset(entry, classes)
        if len(below) > 1:
            nested.add(top)
    known = {name for name in folders if classes and classes.find(name)}
    splits = {} if split or known == {*folders} else _splits({*folders}, nested, known)
    for name, own in folders.items():
        is_wrapper = len(folders) == 1 and nested and not (known or name.isdigit())
        if splits or is_wrapper:
            _label(own, classes, depth + 1, splits.get(name, split))
        elif name in known or not is_unlabelled(name):
            label = (tidy(printable(name)),)
            says_little = name not in known and (len(folders) == 1 or classes)
            for entry in own:
                if says_little and (synset := _synset(entry, classes)):
                    entry.labels = synset
                else:
                    steps = entry.relative.count("/") - depth - 1
                    entry.labels, entry.class_folder = label, entry.path.parents[steps]


def _splits(names: set[str], nested: set[str], known: set[str]) -> dict[str, Split]:
    """Return each folder's split, or nothing if they are classes, as in bus/, car/ and train/.

    The `nested` folders have subfolders, and the `known` ones name a model's classes.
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
    are_shards = all(_SHARD.fullmatch(fold(name)) for name in names)
    return len(names) > 1 and not are_shards and "images" not in map(fold, names)


def _synset(entry: Entry, classes: ClassList | None) -> tuple[str, ...]:
    """Return the synset that starts a file's name, as in `n01440764_10026.JPEG`."""
    match = re.match("n[0-9]{8}(?![0-9])", entry.path.name)
    return (match[0],) if match and (not classes or classes.find(match[0])) else ()
