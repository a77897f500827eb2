"""A torch data set, written out as the folder that banks and audits read."""

import csv
import io
import random
import shutil
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tokencx.client.inputs import file_bytes
from tokencx.notebook.inputs import given
from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import ClassInfo, ClassList
from tokencx_core.errors import InvalidOption
from tokencx_core.writes import writing

TABLE = "metadata.csv"
_IMAGE_KEYS, _LABEL_KEYS = ("image", "img", "pixel_values"), ("label", "labels", "target")


def as_folder(dataset: Any, folder: Path, spec: ModelSpec, most: int | None, seed: int) -> Path:
    """A path as it is. A data set replaces what `folder` held, with at most `most` seeded photos
    of each class, each named by its index."""
    if isinstance(dataset, str | PathLike):
        return Path(dataset).expanduser()
    if hasattr(dataset, "batch_sampler"):  # a DataLoader
        dataset = dataset.dataset
    classes, rows = _classes(dataset, spec), []
    counts: Counter[int | None] = Counter()
    with writing(folder):
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        for index, item in _items(dataset, seed):
            image, label = _parts(item)
            own = _classes_of(label, classes, spec) if spec.has_head else []
            ids: list[int | None] = [info.class_id for info in own]
            ids = ids or [None]
            if most and all(counts[at] >= most for at in ids):
                if len(counts) >= (len(classes) if own else 1) and min(counts.values()) >= most:
                    break
                continue
            counts.update(ids)
            (folder / (name := f"{index}.png")).write_bytes(_file_of(image, spec))
            rows += [(name, _name_of(info, spec.classes)) for info in own]
        if not counts:
            raise InvalidOption("The data set is empty; give one with photos.")
        if rows:
            with (folder / TABLE).open("w", encoding="utf-8", newline="") as table:
                csv.writer(table).writerows([("file_name", "label"), *rows])
    return folder


def _items(dataset: Any, seed: int) -> Iterator[tuple[int, Any]]:
    is_stream = any(kind.__name__ == "IterableDataset" for kind in type(dataset).__mro__)
    if hasattr(dataset, "__getitem__") and hasattr(dataset, "__len__") and not is_stream:
        order = random.Random(seed).sample(range(len(dataset)), len(dataset))
        if not isinstance(dataset, Mapping):
            return ((index, dataset[index]) for index in order)
    elif isinstance(dataset, Iterable):
        return enumerate(dataset)
    raise InvalidOption(
        f"A {type(dataset).__name__} holds no photos; give a folder, or a data set of images or "
        "of pairs of an image and its label."
    )


def _parts(item: Any) -> tuple[Any, Any]:
    """The image, and its label or None."""
    if isinstance(item, Mapping):
        image, label = (
            next((item[key] for key in keys if key in item), None)
            for keys in (_IMAGE_KEYS, _LABEL_KEYS)
        )
        if image is None:
            raise InvalidOption(
                f"The data set's items have the keys {[*item]}; call the photo 'image'."
            )
        return image, label
    if isinstance(item, tuple | list):
        return item[0], item[1] if len(item) > 1 else None
    return item, None


def _classes(dataset: Any, spec: ModelSpec) -> list[ClassInfo]:
    """The model's class for each of the data set's numbers: by name, if the model knows them."""
    while not hasattr(dataset, "classes") and hasattr(dataset, "dataset"):  # a Subset
        dataset = dataset.dataset
    feature = (getattr(dataset, "features", None) or {}).get("label")
    listed = getattr(dataset, "classes", getattr(feature, "names", ()))
    names = [str(name[0] if isinstance(name, tuple) else name) for name in listed]
    own = [*spec.classes][:: -1 if spec.sides == (1, -1) else 1]  # the target 1 is the high side
    is_numbered = all(info.label.endswith(f"class {info.class_id}") for info in own[-1:])
    if not names or not spec.has_head or (is_numbered and len(names) == len(own)):
        return own
    found = [info for name in names if (info := spec.classes.find(name))]
    is_alike = len(names) == len(own)
    if len(set(found)) == len(names) and not (is_alike and _are_indices(names, found)):
        return found
    if is_alike:
        return own
    unknown = next((name for name in names if not spec.classes.find(name)), names[0])
    raise InvalidOption(
        f"The data set has {len(names)} classes and the model {len(own)}, and {unknown!r} names "
        "none of those. Give a list of pairs of an image and the model's own label or index."
    )


def _are_indices(names: list[str], found: list[ClassInfo]) -> bool:
    """Folders 0, 1, 10, 2 were the targets 0, 1, 2, 3 of training, whatever they are called."""
    return all(n.isdigit() and n != info.label for n, info in zip(names, found, strict=True))


def _classes_of(label: Any, classes: list[ClassInfo], spec: ModelSpec) -> list[ClassInfo]:
    """From an index, a name, or a 0 or 1 for each class."""
    if label is None or spec.activation == "regression":
        return [] if label is None or len(classes) > 1 else classes
    if isinstance(label, str):
        return [spec.classes.of_folder(label)]
    values = np.ravel(label.tolist() if hasattr(label, "tolist") else label).tolist()
    if len(values) == len(classes) > 1 and set(values) <= {0, 1}:
        return [info for info, is_shown in zip(classes, values, strict=True) if is_shown]
    if values == [-1]:  # as test sets mark a photo without a label
        return []
    if len(values) == 1 and values[0] in range(len(classes)):
        return [classes[int(values[0])]]
    raise InvalidOption(
        f"The data set has the label {str(label)[:80]}; give a class's name, its index from 0 to "
        f"{len(classes) - 1}, or a 0 or 1 for each class."
    )


def _name_of(info: ClassInfo, classes: ClassList) -> str:
    """One that the reader of tables takes for this class."""
    names = info.synset, info.label, str(info.class_id)
    return next((name for name in names if name and classes.find(name) == info), info.label)


def _file_of(image: Any, spec: ModelSpec) -> bytes:
    """A preprocessed image gets back the margin that the model's crop will take off."""
    data, is_input = given(image, spec)
    if not (is_input and spec.crop):
        return data
    wide, tall = spec.resized(*spec.size[::-1])
    rows, columns = tall - spec.size[0], wide - spec.size[1]
    margins = [(spare // 2, spare - spare // 2) for spare in (rows, columns, 0)]
    pixels = np.asarray(Image.open(io.BytesIO(data)).convert("RGB"))
    return file_bytes(np.pad(pixels, margins, mode="reflect"))
