"""A data set with its labels, its classes in a model's list, and the marks that people made."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tokencx_core.classes import ClassList
from tokencx_core.datasets.boxes import read_boxes
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.finding import Finder
from tokencx_core.datasets.folders import in_class_folders, label_by_folders, synset_of
from tokencx_core.datasets.keypoints import read_keypoints
from tokencx_core.datasets.label_tables import read_label_table
from tokencx_core.datasets.labelling import give_labels, has_usual_name, label_by_tables
from tokencx_core.datasets.listing import TABLES, full_path, join, list_photos
from tokencx_core.datasets.masks import read_masks
from tokencx_core.datasets.splits import says_nothing, split_of, splits_among
from tokencx_core.datasets.storage import LocalFile
from tokencx_core.datasets.tables import as_label
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots, inside

Sources = Path | Sequence[Path]  # each a folder, a table or list of photos, or a photo


def read_dataset(
    sources: Sources,
    classes: ClassList | None = None,
    roots: Roots = None,
    *,
    listing: Path | None = None,
    boxes: Path | None = None,
    masks: Path | None = None,
    keypoints: Path | None = None,
    groups: Path | None = None,
) -> Dataset:
    """Every photo of the sources, of all splits, with what folders and tables say of it.

    With a model's `classes`, each entry gets its `class_ids`. `listing` is a table that chooses
    among the photos, and may label them.
    """
    named = [sources] if isinstance(sources, Path) else sources
    given = {listing, masks, keypoints, groups}
    dataset = join([_labelled(source, classes, roots, given) for source in named])
    if masks:
        _add_masks(dataset, masks)
    if boxes:
        finder = Finder(boxes, dataset.entries)
        for box in read_boxes(boxes):
            if entry := finder.find(*box.beside, box.file):
                entry.boxes.append(box)
        dataset.notes += finder.notes(dataset)
    if keypoints:
        finder = Finder(keypoints, dataset.entries)
        for point in read_keypoints(keypoints):
            if entry := finder.find(point.file):
                entry.keypoints += (point,)
        dataset.notes += finder.notes(dataset)
    if groups:
        finder = Finder(groups, dataset.entries)
        for row in read_label_table(groups, classes, roots).rows:
            if entry := finder.find(row.file, split=row.split):
                entry.metadata = {**entry.metadata, **row.metadata}
        dataset.notes += finder.notes(dataset)
    if listing:
        table, finder = read_label_table(listing, classes), Finder(listing, dataset.entries)
        rows = [(entry, row) for row in table.rows if (entry := finder.find(row.file))]
        if not table.is_guess or not in_class_folders(dataset.entries, classes):
            give_labels(table, rows)
        chosen = {entry for entry, _ in rows}
        dataset.entries = [entry for entry in dataset.entries if entry in chosen]
        dataset.notes += finder.notes(dataset)
    if classes:
        for entry in dataset.entries:
            _assign_classes(entry, classes)
    return dataset


def _labelled(
    source: Path, classes: ClassList | None, roots: Roots, given: set[Path | None]
) -> Dataset:
    dataset = list_photos(source, roots, classes=classes)
    if source.is_dir():
        label_by_folders(dataset.entries, classes)
        dataset.tables = [table for table in dataset.tables if table not in given]
        label_by_tables(dataset, classes, roots)
        if not any(entry.labels for entry in dataset.entries):
            _label_from_above(dataset, classes, roots)
    return dataset


def _label_from_above(dataset: Dataset, classes: ClassList | None, roots: Roots) -> None:
    """Kaggle keeps `train.csv` beside `train/`, and the user may have named that folder."""
    folder = full_path(dataset.folder)
    if not (split_of(folder.name) or says_nothing(folder.name)):
        return
    beside = []
    with suppress(OSError):
        beside = sorted(folder.parent.iterdir()) if inside(folder.parent, roots) else []
    tables = [path for path in beside if path.suffix.lower() in TABLES and has_usual_name(path)]
    if not tables:
        return
    own = [
        Entry(LocalFile(folder / e.relative, roots), f"{folder.name}/{e.relative}")
        for e in dataset.entries
    ]
    around = Dataset(dataset.sources, folder.parent, list(own), tables=tables)
    # The other splits are listed too, since their photos may have the same names.
    for name in splits_among(path.name for path in beside if path.is_dir()).keys() - {folder.name}:
        with suppress(InvalidOption):
            found = list_photos(folder.parent / name, roots).entries
            around.entries += [Entry(entry.source, f"{name}/{entry.relative}") for entry in found]
    label_by_folders(around.entries, classes)
    label_by_tables(around, classes, roots)
    if any(entry.labels and not entry.class_folder for entry in own):
        dataset.notes += around.notes
        is_mixed = len({entry.split for entry in own}) > 1
        for entry, seen in zip(dataset.entries, own, strict=True):
            entry.labels = seen.labels
            entry.split = seen.split if is_mixed else None


def _add_masks(dataset: Dataset, table: Path) -> None:
    masks = read_masks(table, dataset.folder)
    pictures = {mask.path.resolve() for mask in masks}
    dataset.entries = [entry for entry in dataset.entries if entry.path.resolve() not in pictures]
    finder = Finder(table, dataset.entries)
    for mask in masks:
        if entry := finder.find(mask.file):
            if entry.mask not in (None, mask.path):
                raise InvalidOption(f"{table} gives {entry.name} two masks; join them.")
            entry.mask = mask.path
            if label := as_label(mask.label):
                entry.labels, entry.class_folder = (label,), None
    dataset.notes += finder.notes(dataset)


def _assign_classes(entry: Entry, classes: ClassList) -> None:
    """From its labels; else from its own folder, a synset that starts its name, or its boxes."""

    def ids(*names: str) -> tuple[int, ...]:
        return tuple(dict.fromkeys(info.class_id for n in names if (info := classes.find(n))))

    parent = entry.path.absolute().parent.name
    labelled, by_folder = ids(*entry.labels), ids(parent)
    if entry.class_folder and entry.labels[0].isdigit() and not parent.isdigit():
        labelled = by_folder or labelled  # in 1/tench/, the number is a fold's
    boxed = {ids(as_label(box.label)) for box in entry.boxes}
    by_name = ids(*synset_of(entry, classes))
    entry.class_ids = labelled or by_folder or by_name or (min(boxed) if len(boxed) == 1 else ())
    if entry.class_ids and entry.class_ids[:1] in boxed:
        entry.boxes = [b for b in entry.boxes if ids(as_label(b.label)) == entry.class_ids[:1]]
