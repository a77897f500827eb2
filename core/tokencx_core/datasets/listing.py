"""Which photos a folder, a list or a file stands for, and what they are called."""

import os
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, count, takewhile
from pathlib import Path

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.finding import match_rows
from tokencx_core.datasets.folders import label_by_folders
from tokencx_core.datasets.label_tables import LabelTable, read_list
from tokencx_core.datasets.labelling import apply_table, references
from tokencx_core.datasets.shards import add_rows, shards_among
from tokencx_core.datasets.storage import StoredImage
from tokencx_core.errors import InvalidOption, NotFound
from tokencx_core.images.files import first_bytes, is_photo, walk
from tokencx_core.images.formats import HEAD_BYTES, other_kind
from tokencx_core.images.prefetch import files_among
from tokencx_core.roots import Roots, exists
from tokencx_core.storage.buckets import BucketPath, as_path, joined

TABLES = {".csv", ".tsv", ".jsonl", ".ndjson", ".parquet"}
_LISTS = {*TABLES, ".txt", ".lst", ".list", ".xlsx", ".xls", ".ods"}  # a workbook gets its cure
_OTHER_IMAGES = {
    *(".jp2", ".jxl", ".ppm", ".pgm", ".tga", ".exr", ".psd", ".svs", ".nii"),
    *(".dng", ".cr2", ".cr3", ".nef", ".arw"),
}
_DICOM = {".dcm", ".dicom", ".ima"}
_ARCHIVES = {".zip", ".tar", ".gz", ".tgz", ".bz2", ".xz", ".zst", ".7z", ".rar"}
_NOT_READ = {
    "DICOM files in {} are not read; convert them to PNG": _DICOM,
    "archives in {} are not read; unpack them if they hold photos": _ARCHIVES,
    "images in {} have a format that is not read; convert them to PNG": _OTHER_IMAGES,
}


def list_photos(source: Path, roots: Roots = None, *, most: int | None = None) -> Dataset:
    """List the photos at any depth of a folder, those that a table lists, or a single photo.

    Args:
        source: The folder, table, Parquet file or photo. It is an error if it holds no photo.
        roots: The only folders that may be read. None allows any.
        most: The search of a folder ends once it has more photos, and a longer table is refused.
    """
    if not exists(source := as_path(source)):
        raise InvalidOption(f"{source}: No such file or folder.")
    if source.is_dir():
        return _in_folder(source, roots, most)
    if shards := shards_among([source], roots):
        return add_rows(Dataset((source,), source.parent, []), shards, roots, most)
    if is_list(source):
        return listed_photos(read_list(source, roots, most), None, roots)
    if not is_photo(source) and (other := other_kind(first_bytes(source, HEAD_BYTES, roots))):
        raise InvalidOption(f"{source}: The file is {other}.")
    return Dataset((source,), source.parent, [Entry(StoredImage(source, roots), source.name)])


def is_list(file: Path) -> bool:
    """Whether a file that is named in place of a folder lists photos, going by its suffix."""
    return file.suffix.lower() in _LISTS


def join(parts: Sequence[Dataset]) -> Dataset:
    """Merge datasets, with each photo once. A photo's name then starts with its folder's.

    Photos that were named one by one keep their bare names, unless two of those are alike.
    """
    if len(parts) == 1:
        return parts[0]
    first: dict[Path, tuple[Entry, Path]] = {}
    for part in parts:
        for entry in part.entries:
            first.setdefault(full_path(entry.path), (entry, full_path(part.folder)))
    singles = {p.entries[0] for p in parts if p.entries and p.entries[0].path in p.sources}
    loose = {entry: folder for entry, folder in first.values() if entry in singles}
    starts = {entry: folder for entry, folder in first.values() if entry not in singles}
    if len({entry.relative.casefold() for entry in loose}) < len(loose):
        starts |= loose
    ends = _distinct_ends({*starts.values()})
    entries = [
        replace(entry, relative=ends[starts[entry]] + entry.relative) if entry in starts else entry
        for entry, _ in first.values()
    ]
    return Dataset(
        tuple(source for part in parts for source in part.sources),
        parts[0].folder,
        entries,
        {path: error for part in parts for path, error in part.unreadable.items()},
        [note for part in parts for note in part.notes],
    )


def _distinct_ends(folders: set[Path]) -> dict[Path, str]:
    """The fewest last parts that tell the folders apart."""
    if len(folders) < 2:
        return dict.fromkeys(folders, "")
    tries = ({f: "".join(f"{part}/" for part in steps(f)[-n:]) for f in folders} for n in count(1))
    return next(ends for ends in tries if len({*ends.values()}) == len(folders))


def _in_folder(folder: Path, roots: Roots, most: int | None = None) -> Dataset:
    found, others, depth = Dataset((folder,), folder, []), Counter[str](), len(folder.parts)
    examples: dict[str, Path] = {}
    try:
        for path in walk(folder, found.unreadable.__setitem__, roots):
            if is_photo(path):
                found.entries.append(Entry(StoredImage(path, roots), "/".join(path.parts[depth:])))
                if most is not None and len(found.entries) > most:
                    break
            else:
                others[suffix := path.suffix.lower()] += 1
                examples.setdefault(suffix, path)
                found.tables += [path] if suffix in TABLES else []
    except NotFound as error:
        raise InvalidOption(error.detail) from None
    if not found.entries and (shards := shards_among(found.tables, roots)):
        return add_rows(found, shards, roots, most)
    if not found.entries:
        raise InvalidOption(
            f"{folder}: The folder holds no photos. {_why(found, others, examples, roots)}".strip()
        )
    with suppress(InvalidOption):  # a table that cannot be read is reported where it is needed
        if unused := [shard.path for shard in shards_among(found.tables, roots)]:
            found.tables = [table for table in found.tables if table not in unused]
            found.notes.append(
                f"{folder} holds image files, so the photos inside its Parquet files are not "
                f"read. To read those instead, name them, as in {unused[0]}."
            )
    for note, suffixes in _NOT_READ.items():
        if present := sorted(suffixes & examples.keys()):
            total, example = sum(others[s] for s in present), examples[present[0]]
            found.notes.append(f"{total} {note.format(folder)}. One is {example.name}.")
    return found


def _why(found: Dataset, others: Counter[str], examples: dict[str, Path], roots: Roots) -> str:
    """What a folder holds in place of photos."""
    for suffix, _ in others.most_common(8):
        if other := other_kind(first_bytes(examples[suffix], HEAD_BYTES, roots)):
            return f"{examples[suffix].relative_to(found.folder)} is {other}."
    for path, error in found.unreadable.items():
        return f"{path.name}: {error.detail}"
    kinds = ", ".join(suffix or "no suffix" for suffix, _ in others.most_common(3))
    return kinds and f"Its files ({kinds}) need to be saved as JPEG, PNG or TIFF, with that suffix."


def listed_photos(table: LabelTable, classes: ClassList | None, roots: Roots) -> Dataset:
    """Return the photos that a table lists, with what it says of them.

    A path starts at the table's folder. One that leads nowhere is sought anywhere below that.
    """
    source, folder = table.require_rows().path, table.path.parent
    files = dict.fromkeys(row.file for row in table.rows)
    direct = _files_at(files, folder, roots)
    paths, notes = [direct[row.file] for row in table.rows], []
    # A bare name may also mean a photo of another split, which only a search can tell.
    if not all(paths) or len({(row.file, row.split) for row in table.rows}) > len(files):
        near: list[Entry] = []
        with suppress(InvalidOption):
            label_by_folders(near := _in_folder(folder, roots).entries, classes)
        known = {full_path(entry.path) for entry in near}
        outside = {path for path in direct.values() if path and full_path(path) not in known}
        matches = match_rows(source, references(table), near, roots)
        if not any(paths):
            notes = matches.require_any(folder).notes
        pairs = zip(paths, matches.entries, strict=True)
        paths = [p if p in outside else entry.path if entry else None for p, entry in pairs]

    places = {path: full_path(path) for path in paths if path}
    start = common_folder([full_path(folder), *{place.parent for place in places.values()}])
    base = folder if start == full_path(folder) else start
    names = {path: place.relative_to(start).as_posix() for path, place in places.items()}
    entries = {
        name: Entry(StoredImage(path if isinstance(path, BucketPath) else base / name, roots), name)
        for path, name in names.items()
    }
    found = Dataset((source,), base, list(entries.values()), notes=notes)
    folder_notes = label_by_folders(found.entries, classes)
    listed = list(zip(paths, table.rows, strict=True))
    found.notes += apply_table(table, [(entries[names[p]], r) for p, r in listed if p], classes)
    found.notes += [] if table.source or not classes else folder_notes
    if len({e.split for e in found.entries}) == 1 and all(r.split != "other" for r in table.rows):
        for entry in found.entries:  # the user chose this split, whichever it is
            entry.split = None
    absent = NotFound(f"{source} lists it, and there is no such photo.")
    found.unreadable = {
        _absent_at(folder, row.file): absent for path, row in listed if path is None
    }
    return found


def _files_at(names: Iterable[str], folder: Path, roots: Roots) -> dict[str, Path | None]:
    """Return the file that each row's path leads to, if there is one."""

    def places(name: str) -> list[Path | None]:
        # `find` writes paths from the working folder, wherever its list goes.
        is_local = roots is None and not isinstance(folder, BucketPath)
        bases = [folder, Path()] if is_local and "/" in name else [folder]
        return [joined(base, name) for base in bases]

    tried = {name: places(name.replace("\\", "/")) for name in names}
    files = files_among(chain.from_iterable(tried.values()), roots)
    return {name: next(filter(None, map(files.get, own)), None) for name, own in tried.items()}


def _absent_at(folder: Path, name: str) -> Path:
    """Where a listed photo was expected. In a bucket, that never leaves the table's folder."""
    return folder / (name.lstrip("/") if isinstance(folder, BucketPath) else name)


def full_path(path: Path) -> Path:
    """Absolute, with links left as they are."""
    if isinstance(path, BucketPath):
        return path.resolve()
    return Path(os.path.normpath(path.absolute()))


def common_folder(folders: Sequence[Path]) -> Path:
    """Return the deepest folder that holds these full paths. Different stores give `Path()`."""
    levels = zip(*(folder.parts for folder in folders), strict=False)
    return type(folders[0])(*(same[0] for same in takewhile(lambda at: len({*at}) == 1, levels)))


def steps(path: Path) -> tuple[str, ...]:
    """Return a full path's parts without its root, and with a URL's protocol as a folder."""
    protocol = [path.parts[0].replace(":", "_")] if isinstance(path, BucketPath) else []
    return *protocol, *path.parts[1:]
