"""A folder, a torch dataset or a loader, as the photos that banks, audits and tests read."""

import hashlib
import random
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from tempfile import SpooledTemporaryFile
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokencx.notebook.inputs import Item, is_batch, is_indexed, item_of, items_of, white_of
from tokencx.notebook.preprocessing import (
    Prepared,
    Preprocessor,
    from_input,
    is_on_levels,
    levels_to_draw,
    rounded_pixels,
)
from tokencx.notebook.transforms import Levels
from tokencx_core.catalog import ModelSpec
from tokencx_core.classes import ClassInfo
from tokencx_core.datasets import Dataset, Entry, InMemory, read_dataset
from tokencx_core.errors import BucketUnreachable, InvalidOption, TokencxError, option
from tokencx_core.images import Photo
from tokencx_core.storage.buckets import as_path
from tokencx_worker.passes.reading import Decoded, PhotoReader, PreparedInput, RoundedPixels

_LABEL_KEYS = "label", "labels", "target"
_IN_MEMORY_BYTES = 2**30  # of a loader's images; the rest waits in a temporary file


class _Row(NamedTuple):
    place: int
    load: Callable[[], Any]
    rest: Any


@dataclass(frozen=True, slots=True)
class _Input(InMemory):
    """A dataset's tensor that is the model's input, and the normalization that draws it."""

    levels: Levels


@dataclass(frozen=True, kw_only=True)
class PreprocessingReader(PhotoReader):
    """Reads photos through the user's preprocessing, and passes tensors on unchanged."""

    preprocessor: Preprocessor

    def photo(self, entry: Entry, at_least: int, bit_depth: int | None = None) -> Photo:
        if isinstance(entry.source, _Input):
            return self.prepare(entry).photo
        return self.preprocessor.photo(_image_of(entry), at_least)

    def prepare(self, entry: Entry) -> Prepared:
        image = _image_of(entry)
        tensor = self.preprocessor.tensor_of(image)
        if isinstance(entry.source, _Input) and tensor is not None:
            return from_input(tensor, entry.source.levels)
        return self.preprocessor.from_photo(image)

    def read(self, entry: Entry, spec: ModelSpec) -> Decoded:
        if isinstance(entry.source, PreparedInput):
            return super().read(entry, spec)
        prepared, levels = self.prepare(entry), (spec.mean, spec.std)
        found = prepared.input
        if prepared.tensor.shape[1:] != spec.size:
            raise InvalidOption(f"Its input is not of the size {spec.size}, as the others are.")
        if found.dtype != np.uint8:
            found = rounded_pixels(prepared.tensor, levels)
            if not is_on_levels(prepared.tensor, levels):
                found = rounded = found.view(RoundedPixels)
                rounded.exact, rounded.levels = prepared.input, levels
        return Decoded(entry, found, (prepared.photo.width, prepared.photo.height))


def _image_of(entry: Entry) -> Any:
    return entry.source.load() if isinstance(entry.source, InMemory) else entry.read()


class Photos:
    """The photos of one argument. A loader or any other iterable is iterated exactly once.

    Args:
        source: A path or a list of folders, a dataset, or a loader.
        preprocessor: How the model's inputs are made.
        name: What messages and reports call a dataset.
        most: Take about this many photos of each class from a map-style dataset, and stop there.
        seed: Chooses those photos.
    """

    def __init__(
        self,
        source: Any,
        preprocessor: Preprocessor,
        name: str = "dataset",
        most: int | None = None,
        seed: int = 0,
    ) -> None:
        self._source, self._name, self._preprocessor = source, name, preprocessor
        self._folders, self._rows = _folders(source), list[_Row]()
        self.notes: list[str] = []  # for the result's warnings
        self.reader = PreprocessingReader(preprocessor=preprocessor)
        self._levels: Levels | None = None  # of tensors that are the model's inputs
        if not self._folders:
            self._iterate(most, seed)
        if (transform := preprocessor.transform) and not (self._levels or transform.has_one_size):
            raise InvalidOption(f"{option('transform')} must give all photos one size; add a crop.")

    def example(self) -> Prepared:
        """Return the first photo that can be read."""
        failure: TokencxError = InvalidOption(f"{self._name} has no photos.")
        for entry in self.dataset(None).entries:
            try:
                return self.reader.prepare(entry)
            except (InvalidOption, BucketUnreachable):
                raise
            except TokencxError as error:
                failure = error
        raise failure

    def dataset(self, spec: ModelSpec | None, **tables: Path | None) -> Dataset:
        """Return the photos, with their labels as classes of `spec`. See `read_dataset`."""
        classes = spec.classes if spec and spec.has_head else None
        found = (
            self._in_memory(spec if classes else None, tables)
            if not self._folders
            else read_dataset(self._folders, classes, None, **tables)
        )
        found.notes += self.notes
        return found

    def _in_memory(self, spec: ModelSpec | None, tables: Mapping[str, Path | None]) -> Dataset:
        if table := next((name for name, path in tables.items() if path), None):
            raise InvalidOption(f"{option(table)} names photos by their files; give a folder.")
        labels = _Labels(self._source, spec, self._rows[0].rest) if spec else None
        entries = []
        for index, load, rest in self._rows:
            fields = f"{self._name}[{index}]", load, partial(self._digest, load)
            source = _Input(*fields, self._levels) if self._levels else InMemory(*fields)
            entries.append(entry := Entry(source, source.location))
            if labels:
                labels.assign(entry, rest)
        return Dataset.in_memory(entries, self._name)

    def _iterate(self, most: int | None, seed: int) -> None:
        if not is_batch(self._source):
            raise InvalidOption(
                f"A {type(self._source).__name__} holds no photos; give a folder, or a dataset or "
                "a loader of images or of pairs of an image and its label."
            )
        spool, known = _Spool(), self._preprocessor.levels
        whites, shapes, levels = set(), set(), known
        for index, item, load in _each(self._source, most, seed):
            if (tensor := self._preprocessor.tensor_of(item.image)) is not None:
                whites.add(white_of(tensor))
                shapes.add(tuple(tensor.shape))
                if known is None and not (levels and is_on_levels(tensor, levels)):
                    levels = _widened(levels, tensor)
            if load is None:
                own = self._preprocessor.photo(item.image, None).image if tensor is None else tensor
                load = spool.keep(np.asarray(own))
            self._rows.append(_Row(index, load, item.rest))
        if not self._rows:
            raise InvalidOption(f"{self._name} is empty; give one with photos.")
        self._rows.sort(key=lambda row: row.place)
        if whites and self._preprocessor.are_inputs(whites):
            if len(shapes) > 1:
                raise InvalidOption(f"The tensors of {self._name} differ in size; add a crop.")
            self._levels = levels

    def _digest(self, load: Callable[[], Any]) -> str:
        tensor = self._preprocessor.tensor_of(image := load())
        values = self._preprocessor.photo(image, None).image if tensor is None else tensor.numpy()
        return hashlib.sha256(values.tobytes()).hexdigest()[:16]


def _widened(levels: Levels | None, tensor: Tensor) -> Levels:
    """Return a normalization to draw with that also covers this tensor."""
    if levels is None:
        return levels_to_draw([tensor])
    mean, std = torch.tensor(levels).view(2, 3, 1, 1)
    return levels_to_draw([tensor, -mean / std, (1 - mean) / std])


def _folders(source: Any) -> list[Path]:
    """Return the paths that `read_dataset` takes, or none if the photos are in memory."""
    named = source if isinstance(source, list | tuple) else [source]
    is_named = all(isinstance(each, str | PathLike) for each in named)
    return [as_path(each).expanduser() for each in named] if is_named else []


def _each(
    source: Any, most: int | None, seed: int
) -> Iterator[tuple[int, Item, Callable[[], Any] | None]]:
    """Yield each item with its index, and a function that gets its image again if one can."""
    if not (is_indexed(source) and len(source)) or is_batch(item_of(source[0]).image):
        yield from ((index, item, None) for index, item in enumerate(items_of(source)))
        return
    first, again = (item_of(source[0]).image for _ in range(2))
    is_fixed = first is again or np.array_equal(first, again)  # else it is augmented at random
    order, counts = range(len(source)), Counter[str]()
    classes = len(_class_names(source, _label_key(source, item_of(source[0]).rest)))
    for index in random.Random(seed).sample(order, len(order)) if most and classes else order:
        item = item_of(source[index])
        yield index, item, partial(_image_at, source, index) if is_fixed else None
        counts[str(_label_in(item.rest, _label_key(source, item.rest)))] += 1
        if most and classes and len(counts) == classes and min(counts.values()) >= most:
            return


def _image_at(dataset: Any, index: int) -> Any:
    return item_of(dataset[index]).image


class _Spool:
    """Keeps the images of a source that can be iterated only once."""

    def __init__(self) -> None:
        self._file = SpooledTemporaryFile(_IN_MEMORY_BYTES)  # noqa: SIM115
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def keep(self, array: np.ndarray[Any, Any]) -> Callable[[], Any]:
        start = self._file.seek(0, 2)
        np.save(self._file, array, allow_pickle=False)
        return partial(self._load, start)

    def _load(self, start: int) -> Any:
        with self._lock:
            self._file.seek(start)
            array = np.load(self._file, allow_pickle=False)
        return torch.from_numpy(array) if array.dtype.kind == "f" else array


class _Labels:
    """Turns a dataset's targets into the model's classes: by name, if the model knows them all."""

    def __init__(self, source: Any, spec: ModelSpec, rest: Any) -> None:
        self._spec, self._key = spec, _label_key(source, rest)
        self._classes = _classes(_class_names(source, self._key), spec)

    def assign(self, entry: Entry, rest: Any) -> None:
        label = _label_in(rest, self._key)
        found = self._classes_of(label)
        entry.class_ids = tuple(info.class_id for info in found or ())
        entry.labels = tuple(info.label for info in found or ())
        entry.is_negative = found == []
        if isinstance(rest, Mapping):
            cells = {name: cell for name, cell in rest.items() if name != self._key}
            entry.metadata = {name: text for name in cells if (text := _text(cells[name]))}

    def _classes_of(self, label: Any) -> list[ClassInfo] | None:
        """From an index, a name, or a 0 or 1 for each class. None means that it is unlabelled."""
        classes = self._classes
        if label is None or self._spec.activation == "regression":
            return None if label is None or len(classes) > 1 else classes
        if isinstance(label, str):
            return [self._spec.classes.of_folder(label)]
        values = np.ravel(label.tolist() if hasattr(label, "tolist") else label).tolist()
        if len(values) == len(classes) > 1 and set(values) <= {0, 1}:
            return [info for info, is_shown in zip(classes, values, strict=True) if is_shown]
        if values == [-1]:  # as test sets mark a photo without a label
            return None
        if len(values) == 1 and values[0] in range(len(classes)):
            return [classes[int(values[0])]]
        raise InvalidOption(
            f"The dataset has the label {str(label)[:80]}; give a class's name, its index from 0 "
            f"to {len(classes) - 1}, or a 0 or 1 for each class."
        )


def _text(cell: Any) -> str:
    value = cell.item() if isinstance(cell, Tensor | np.generic) and not cell.ndim else cell
    return str(value) if isinstance(value, str | int | float) else ""


def _described(source: Any) -> Any:
    """Return the dataset inside a loader or a `Subset`, which knows the names of the classes."""
    while not hasattr(source, "classes") and hasattr(source, "dataset"):
        source = source.dataset
    return source


def _label_key(source: Any, rest: Any) -> str | None:
    """Return the column of the labels, if the items are mappings."""
    if not isinstance(rest, Mapping):
        return None
    if key := next((key for key in _LABEL_KEYS if key in rest), None):
        return key
    features = getattr(_described(source), "features", None) or {}
    columns = [name for name in rest if hasattr(features.get(name), "names")]
    if len(columns) > 1:
        raise InvalidOption(
            f"The dataset's columns {', '.join(columns)} all hold classes; name one 'label'."
        )
    return columns[0] if columns else None


def _label_in(rest: Any, key: str | None) -> Any:
    return rest.get(key) if isinstance(rest, Mapping) else next(iter(rest), None)


def _class_names(source: Any, key: str | None) -> list[str]:
    """A `target_transform` gives the targets another meaning than the dataset's own names have."""
    dataset = _described(source)
    if getattr(dataset, "target_transform", None):
        return []
    feature = (getattr(dataset, "features", None) or {}).get(key) if key else None
    listed = getattr(dataset, "classes", getattr(feature, "names", ()))
    return [str(name[0] if isinstance(name, tuple) else name) for name in listed]


def _classes(names: Sequence[str], spec: ModelSpec) -> list[ClassInfo]:
    """Return the model's class for each of the dataset's indices."""
    own = [*spec.classes][:: -1 if spec.sides == (1, -1) else 1]  # the target 1 is the high side
    is_numbered = all(info.label.endswith(f"class {info.class_id}") for info in own[-1:])
    if not names or (is_numbered and len(names) == len(own)):
        return own
    found = [info for name in names if (info := spec.classes.find(name))]
    is_alike = len(names) == len(own)
    if len(set(found)) == len(names) and not (is_alike and _are_indices(names, found)):
        return found
    if is_alike:
        return own
    unknown = next((name for name in names if not spec.classes.find(name)), names[0])
    raise InvalidOption(
        f"The dataset has {len(names)} classes and the model {len(own)}, and {unknown!r} names "
        "none of those. Give a list of pairs of an image and the model's own label or index."
    )


def _are_indices(names: Sequence[str], found: list[ClassInfo]) -> bool:
    """Folders 0, 1, 10, 2 were the targets 0, 1, 2, 3 of training, whatever they are called."""
    return all(n.isdigit() and n != info.label for n, info in zip(names, found, strict=True))
