"""The photos, labels and splits of Parquet files that hold their images."""

import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from tokencx_core.classes import ClassList
from tokencx_core.datasets.entries import Dataset, Entry
from tokencx_core.datasets.label_tables import is_label_heading, label_table_of
from tokencx_core.datasets.labelling import apply_table
from tokencx_core.datasets.splits import Split, split_of, split_of_cell, splits_among
from tokencx_core.datasets.storage import StoredImage
from tokencx_core.errors import InvalidOption, NotFound, TooLarge
from tokencx_core.images.files import opened, shard_at
from tokencx_core.images.prefetch import each_of
from tokencx_core.roots import Roots
from tokencx_core.storage.parquet import Shard
from tokencx_core.text import tidy


def shards_among(files: Sequence[Path], roots: Roots) -> list[Shard]:
    """Return those of the files that are Parquet files with images."""
    parquets = [file for file in files if file.suffix.lower() == ".parquet"]
    try:
        return [shard for shard in each_of(partial(shard_at, roots=roots), parquets) if shard]
    except NotFound as error:
        raise InvalidOption(error.detail) from None


def add_rows(dataset: Dataset, shards: list[Shard], roots: Roots, most: int | None) -> Dataset:
    """Give a dataset one photo for each row of the shards. More than `most` rows are refused."""
    if not (total := sum(shard.starts[-1] for shard in shards)):
        raise InvalidOption(f"{dataset} holds no photos, since its Parquet files have no rows.")
    if most is not None and total > most:
        raise TooLarge(
            f"The Parquet files have over {most:,} rows, which is the limit; name fewer."
        )
    by_path, depth = {shard.path: shard for shard in shards}, len(dataset.folder.parts)
    names = each_of(lambda path: by_path[path].names(partial(opened, path, roots)), [*by_path])
    for path, own in zip(by_path, names, strict=True):
        start = "/".join(path.parts[depth:])
        dataset.entries += [Entry(StoredImage(path / n, roots), f"{start}/{n}") for n in own]
    dataset.shards = shards
    return dataset


def label_by_shards(dataset: Dataset, classes: ClassList | None, roots: Roots) -> None:
    """Give the photos the splits that their files are named after, and their rows' labels."""
    shards = {shard.path: shard for shard in dataset.shards}
    column = _label_column(dataset, classes)
    tables = each_of(lambda path: shards[path].columns(partial(opened, path, roots)), [*shards])
    entries, records = iter(dataset.entries), []
    for shard, split, table in zip(dataset.shards, _splits(dataset), tables, strict=True):
        names = dict(shard.class_names)
        if classes and column in names:
            names[column] = _as_the_model_knows(names[column], classes)
        for row in range(shard.starts[-1]):
            entry, record = next(entries), {name: cells[row] for name, cells in table.items()}
            entry.split = split
            for name, own in names.items():
                labels = _named(record[name], own, f"{shard.path}, row {row}")
                record[name] = "; ".join(labels)
                if name == column:
                    entry.labels, entry.is_negative = labels, table[name][row] == []
            records.append({name: cell for name, cell in record.items() if name != column})
    rest = label_table_of(dataset.sources[0], records, classes, has_labels=column is None)
    notes = apply_table(rest, list(zip(dataset.entries, rest.rows, strict=True)), classes)
    if column is not None:
        notes = [*rest.notes, f"The labels are from the column {column!r} of {dataset}."]
    dataset.notes += notes


def _label_column(dataset: Dataset, classes: ClassList | None) -> str | None:
    """Return the `ClassLabel` column that holds the labels. With None, the headings decide."""
    names = {name: own for shard in dataset.shards for name, own in shard.class_names.items()}
    plain = dict.fromkeys(name for shard in dataset.shards for name in shard.plain)
    found = [name for name in plain if name.lower() == "label"]
    found = found or [name for name in plain if is_label_heading(name) and name in names]
    if not found and classes:
        found = [name for name, own in names.items() if all(map(classes.knows, own))]
    if not found and not any(map(is_label_heading, plain)):
        found = list(names)
    if len(found) > 1:
        raise InvalidOption(
            f"The labels in {dataset} could be its column {found[0]!r} or its column "
            f"{found[1]!r}; call the right one `label`."
        )
    if not found or found[0] not in names:
        return None
    for shard in dataset.shards:
        if found[0] in shard.plain and found[0] not in shard.class_names:
            raise InvalidOption(
                f"The column {found[0]!r} of {shard.path} lacks the names of its classes, which "
                "the other Parquet files have; write them all in the same way."
            )
    return found[0]


def _named(cell: Any, names: list[str], place: str) -> tuple[str, ...]:
    """Return the names of a cell's class indices. Hugging Face writes -1 for no label."""
    indices = [i for i in (cell if isinstance(cell, list) else [cell]) if i not in (None, -1)]
    if odd := [i for i in indices if i not in range(len(names))]:
        raise InvalidOption(f"{place} has the label {odd[0]!r}, and names {len(names)} classes.")
    return tuple(dict.fromkeys(tidy(names[int(index)]) for index in indices))


def _as_the_model_knows(names: list[str], classes: ClassList) -> list[str]:
    """Where the names are the model's own in its order, odd ones such as `crane2` go by place."""
    found = list(map(classes.find, names))
    agreeing = sum(info is not None and info.class_id == at for at, info in enumerate(found))
    if len(names) != len(classes) or agreeing < 0.95 * len(names):
        return names
    return [name if found[at] else classes[at].synset or name for at, name in enumerate(names)]


def _splits(dataset: Dataset) -> list[Split | None]:
    """A shard is called `train-00000-of-00004.parquet`, or lies in a folder `train`."""
    stems = [re.sub(r"-[0-9]+-of-[0-9]+.*", "", shard.path.stem) for shard in dataset.shards]
    among = splits_among(stems)
    # The Hub's own conversion calls the first gigabytes of a large split `partial-train`.
    folders = [own.path.absolute().parent.name.removeprefix("partial-") for own in dataset.shards]
    found = [
        among.get(stem) or split_of_cell(stem) or split_of(folder)
        for stem, folder in zip(stems, folders, strict=True)
    ]
    return [split or "other" for split in found] if any(found) else found
