"""Reads a dataset: its photos, their labels and metadata, and their boxes, masks and keypoints."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import TypeVar

from tokencx_core.classes import ClassList
from tokencx_core.datasets.boxes import read_boxes
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.finding import Reference, match_rows
from tokencx_core.datasets.folders import label_by_folders
from tokencx_core.datasets.keypoints import read_keypoints
from tokencx_core.datasets.label_tables import read_groups, read_label_table
from tokencx_core.datasets.labelling import (
    add_metadata,
    apply_table,
    has_usual_name,
    label_by_tables,
    references,
)
from tokencx_core.datasets.listing import (
    TABLES,
    full_path,
    is_list,
    join,
    list_photos,
    listed_photos,
)
from tokencx_core.datasets.masks import read_masks
from tokencx_core.datasets.shards import label_by_shards, shards_among
from tokencx_core.datasets.splits import says_nothing, split_of, splits_among
from tokencx_core.datasets.tables import as_label
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots, inside
from tokencx_core.storage.buckets import as_path

Sources = Path | Sequence[Path]  # each a folder, a table or list of photos, or a photo
T = TypeVar("T")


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
    """Read every photo of the sources, of all splits, with what folders and tables say of it.

    Whatever the reader decided or left out is in the dataset's `notes`.

    Args:
        sources: Folders, tables or lists of photos, Parquet files with images, or single photos.
            Each of them, and each table below, may be a URL such as `s3://bucket/photos`.
        classes: A model's classes. With them, each labelled entry gets its `class_ids`.
        roots: The only folders that may be read. None allows any.
        listing: A table that chooses among the photos, and may label them.
        boxes: Bounding boxes, as a table, COCO JSON, or Pascal VOC or YOLO files.
        masks: A table that pairs photos with their masks.
        keypoints: A table of keypoints.
        groups: A table whose columns are added to the photos' metadata.

    Raises:
        InvalidOption: A file cannot be read, or the labels can be read in two ways.
    """
    named = list(map(as_path, [sources] if isinstance(sources, Path) else sources))
    listing, boxes, masks, keypoints, groups = (
        path and as_path(path) for path in (listing, boxes, masks, keypoints, groups)
    )
    given = {full_path(path) for path in (listing, boxes, masks, keypoints, groups) if path}
    dataset = join([_labelled(source, classes, roots, given) for source in named])
    if masks:
        _add_masks(dataset, masks, classes, roots)
    if boxes:
        _add_boxes(dataset, boxes, roots)
    if keypoints:
        points = read_keypoints(keypoints, roots)
        names = [Reference(point.file) for point in points]
        for entry, point in _matched(dataset, keypoints, names, points, roots):
            entry.keypoints += (point,)
    if groups:
        _add_groups(dataset, groups, roots)
    if listing:
        table = read_label_table(listing, classes, roots).require_rows()
        rows = _matched(dataset, listing, references(table), table.rows, roots)
        dataset.notes += apply_table(table, rows, classes)
        chosen = {entry for entry, _ in rows}
        dataset.entries = [entry for entry in dataset.entries if entry in chosen]
    if classes:
        _assign_classes(dataset, classes)
    return dataset


def _matched(
    dataset: Dataset, table: Path, names: Sequence[Reference], rows: Sequence[T], roots: Roots
) -> list[tuple[Entry, T]]:
    """Pair rows with their photos, and note those that are absent. It is an error if all are."""
    matches = match_rows(table, names, dataset.entries, roots).require_any(dataset)
    dataset.notes += matches.notes
    return [(entry, row) for entry, row in zip(matches.entries, rows, strict=True) if entry]


def _labelled(source: Path, classes: ClassList | None, roots: Roots, given: set[Path]) -> Dataset:
    if is_list(source) and not source.is_dir() and not shards_among([source], roots):
        return listed_photos(read_label_table(source, classes, roots), classes, roots)
    dataset = list_photos(source, roots)
    if dataset.shards:
        label_by_shards(dataset, classes, roots)
        return dataset
    folder_notes = label_by_folders(dataset.entries, classes)
    dataset.tables = [table for table in dataset.tables if full_path(table) not in given]
    if not label_by_tables(dataset, classes, roots) and source.is_dir():
        _label_from_above(dataset, classes, roots, given)
    if any(entry.class_folder or not entry.labels for entry in dataset.entries):
        dataset.notes += folder_notes
    if {entry.split for entry in dataset.entries} <= {None, split_of(full_path(source).name)}:
        for entry in dataset.entries:  # the user chose this split, whichever it is
            entry.split = None
    return dataset


def _label_from_above(
    dataset: Dataset, classes: ClassList | None, roots: Roots, given: set[Path]
) -> None:
    """Apply the tables beside the folder, as where the user named `train/` beside `train.csv`."""
    folder, has_labels = full_path(dataset.folder), any(e.labels for e in dataset.entries)
    if not (split_of(folder.name) or (says_nothing(folder.name) and not has_labels)):
        return
    beside = []
    with suppress(OSError):
        beside = sorted(folder.parent.iterdir()) if inside(folder.parent, roots) else []
    tables = [p for p in beside if p.suffix.lower() in TABLES and has_usual_name(p)]
    if not (tables := [table for table in tables if table not in given]):
        return
    split = split_of(folder.name)
    own = [
        replace(entry, relative=f"{folder.name}/{entry.relative}", split=entry.split or split)
        for entry in dataset.entries
    ]
    around = Dataset(dataset.sources, folder.parent, list(own), tables=tables)
    # The other splits are listed too, since their photos may have the same names.
    for name, other in splits_among(path.name for path in beside if path.is_dir()).items():
        with suppress(InvalidOption):
            found = list_photos(folder.parent / name, roots).entries if name != folder.name else []
            around.entries += [Entry(e.source, f"{name}/{e.relative}", split=other) for e in found]
    if not label_by_tables(around, classes, roots).isdisjoint(own):
        dataset.notes += around.notes
        dataset.entries = [
            replace(seen, relative=entry.relative)
            for entry, seen in zip(dataset.entries, own, strict=True)
        ]


def _add_boxes(dataset: Dataset, path: Path, roots: Roots) -> None:
    boxes = read_boxes(path, roots)
    names = [
        Reference(box.beside, alias=str(PurePosixPath(box.beside).parent / box.file))
        if box.beside
        else Reference(box.file)
        for box in boxes
    ]
    folders = {part for box in boxes for part in box.beside.split("/")[:-1]}
    is_mirror = not folders or any(match_rows(path, names, dataset.entries, roots).entries)
    if not is_mirror and not any(map(split_of, folders)):  # such as `Annotations/`
        names = [Reference(box.beside.rpartition("/")[2], alias=box.file) for box in boxes]
    for entry, box in _matched(dataset, path, names, boxes, roots):
        entry.boxes.append(box)


def _add_masks(dataset: Dataset, table: Path, classes: ClassList | None, roots: Roots) -> None:
    masks = read_masks(table, dataset.folder, roots)
    pictures = {mask.path.resolve() for mask in masks}
    dataset.entries = [entry for entry in dataset.entries if entry.path.resolve() not in pictures]
    for entry, mask in _matched(dataset, table, [Reference(m.file) for m in masks], masks, roots):
        if entry.mask not in (None, mask.path):
            raise InvalidOption(f"{table} gives {entry.name} two masks; join them.")
        entry.mask = mask.path
        if label := as_label(mask.label, classes):
            entry.labels, entry.class_folder = (label,), None


def _add_groups(dataset: Dataset, table: Path, roots: Roots) -> None:
    listed = read_groups(table, roots)
    rows = _matched(dataset, table, [Reference(r.file, r.split) for r in listed], listed, roots)
    # A column that only repeats the photos' labels is no group.
    kept = {
        h for entry, row in rows for h, cell in row.metadata.items() if cell not in entry.labels
    }
    for entry, row in rows:
        add_metadata(entry, {h: cell for h, cell in row.metadata.items() if h in kept})
    if missing := len(dataset.entries) - len({entry for entry, _ in rows}):
        dataset.notes.append(f"{table} does not list {missing} photos, so they are in no group.")


def _assign_classes(dataset: Dataset, classes: ClassList) -> None:
    """Set each photo's `class_ids` from its labels, or else from the one class of its boxes."""

    def ids(*names: str) -> tuple[int, ...]:
        return tuple(dict.fromkeys(info.class_id for n in names if (info := classes.find(n))))

    for entry in dataset.entries:
        entry.class_ids = ids(*entry.labels)
        boxed = [ids(as_label(box.label, classes)) for box in entry.boxes]
        is_from_table = entry.is_negative or (entry.labels and not entry.class_folder)
        if not entry.class_ids and not is_from_table and len({*boxed}) == 1:
            entry.class_ids = boxed[0]
        if entry.class_ids and (own := entry.class_ids[:1]) in boxed:
            entry.boxes = [box for box, its in zip(entry.boxes, boxed, strict=True) if its == own]
    strange = [
        (entry, label)
        for entry in dataset.entries
        for label in entry.labels
        if not classes.find(label) and not (entry.class_folder and entry.class_ids)
    ]
    if strange:
        entry, label = strange[0]
        dataset.notes.append(
            f"{len(dict(strange))} photos have a label that is not one of the model's classes, "
            f"such as {label!r} of {entry.name}. Such labels are ignored."
        )
    if several := [entry for entry in dataset.entries if entry.class_ids[1:]]:
        dataset.notes.append(
            f"{len(several)} photos have several labels, such as {several[0].name} "
            f"({', '.join(several[0].labels)})."
        )
