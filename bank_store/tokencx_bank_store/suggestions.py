"""The model-labelled names of a bank's concepts, and the concepts' SigLIP embeddings.

They are stored beside the bank, as users' own names are. A file in the home takes the place of the
bundled file of the same name.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, model_validator
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokencx_bank_store.paths import BUNDLED, BankIdentity, companion_folder
from tokencx_core.errors import InvalidBank
from tokencx_core.tasks import Floats
from tokencx_core.text import read_own_text
from tokencx_core.writes import write_atomically, writing

Kind = Literal["part", "material", "surroundings", "person", "artefact", "other"]
_NAMES, _EMBEDDINGS = "names.json", "embeddings.safetensors"


class Suggestion(BaseModel, frozen=True):
    name: str
    kind: Kind
    confidence: float | None = None  # from 0 to 1; a name that was read from a table has none
    labelled_by: str  # the model that gave the name


Suggested = dict[int, dict[int, Suggestion]]  # by class, then by concept


class Embeddings(NamedTuple):
    """A class in SigLIP's space. A row has length 1, or 0 where no photo showed its concept."""

    concepts: Floats  # [rank, width]
    photos: Floats  # [width]: the mean of its whole photos


class _Stored(BaseModel):
    format_version: Literal[2]
    classes: Suggested
    words: list[str] = []  # the lines that the user added to the vocabulary

    @model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        """Version 1 named one model for the whole file, and did not record the added words."""
        if not isinstance(stored, dict) or stored.get("format_version") != 1:
            return stored
        model = {"labelled_by": stored["labelled_by"]}
        classes = {
            class_id: {concept: fields | model for concept, fields in concepts.items()}
            for class_id, concepts in stored["classes"].items()
        }
        return {"format_version": 2, "classes": classes}


_NONE = _Stored(format_version=2, classes={})


class Suggestions:
    """One bank's suggestions. A file is read again after it changes, so all processes agree."""

    def __init__(self, home: Path | None, model: str, bank: BankIdentity) -> None:
        """With no home, only the bundled suggestions can be read."""
        self.folder, self._bundled = (
            companion_folder(root / model, "_suggestions", bank)
            for root in (home / "banks" if home else BUNDLED, BUNDLED)
        )

    def names(self) -> Suggested:
        """Return the suggestions. It is the same object until the file changes: do not edit it."""
        return self._stored().classes

    def words(self) -> list[str]:
        """Return the lines that were last added to the vocabulary for this bank."""
        return self._stored().words

    def embeddings(self) -> dict[int, Embeddings]:
        if not (path := self._find(_EMBEDDINGS)):
            return {}
        with _reading(path), safe_open(path, "np") as file:
            if (file.metadata() or {}).get("format_version") != "1":
                raise ValueError
            parts = (from_int8(file.get_tensor(name)) for name in Embeddings._fields)
            class_ids = file.get_tensor("class_indices").tolist()
            return dict(zip(class_ids, map(Embeddings, *parts), strict=True))

    def write_names(self, names: Suggested, words: Sequence[str] = ()) -> None:
        classes = {class_id: found for class_id, found in sorted(names.items()) if found}
        stored = _Stored(format_version=2, classes=classes, words=list(words))
        self._write(_NAMES, stored.model_dump_json(exclude_none=True).encode())

    def write_embeddings(self, embeddings: Mapping[int, Embeddings]) -> None:
        parts = zip(Embeddings._fields, zip(*embeddings.values(), strict=True), strict=True)
        tensors = {name: to_int8(np.stack(rows)) for name, rows in parts}
        tensors["class_indices"] = np.array(list(embeddings), np.int64)
        self._write(_EMBEDDINGS, save(tensors, {"format_version": "1"}))

    def _stored(self) -> _Stored:
        if not (path := self._find(_NAMES)):
            return _NONE
        with _reading(path):
            status = path.stat()
            return _read_names(path, (status.st_ino, status.st_mtime_ns, status.st_size))

    def _find(self, name: str) -> Path | None:
        paths = (folder / name for folder in (self.folder, self._bundled))
        return next((path for path in paths if path.is_file()), None)

    def _write(self, name: str, data: bytes) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / name, data)


class MemorySuggestions(Suggestions):
    """Suggestions that stay in memory. They start as those of `earlier`, if it is given."""

    def __init__(self, earlier: Suggestions | None = None) -> None:
        self._kept = earlier._stored() if earlier else _NONE
        self._embeddings = earlier.embeddings() if earlier else {}

    def embeddings(self) -> dict[int, Embeddings]:
        return dict(self._embeddings)

    def write_names(self, names: Suggested, words: Sequence[str] = ()) -> None:
        self._kept = _Stored(format_version=2, classes=names, words=list(words))

    def write_embeddings(self, embeddings: Mapping[int, Embeddings]) -> None:
        self._embeddings = dict(embeddings)

    def copy_to(self, stored: Suggestions) -> None:
        """Write the names and the embeddings beside a stored bank."""
        stored.write_embeddings(self._embeddings)
        stored.write_names(self.names(), self.words())

    def _stored(self) -> _Stored:
        return self._kept


def to_int8(rows: Floats) -> NDArray[Any]:
    """Round embeddings for storage. Only directions count, so a row needs no scale."""
    scaled: Floats = rows * 127 / np.abs(rows).max(axis=-1, keepdims=True).clip(1e-9)
    return scaled.round().astype(np.int8)


def from_int8(stored: NDArray[np.int8]) -> Floats:
    rows = stored.astype(np.float32)
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True).clip(1)
    return rows


@lru_cache(maxsize=16)
def _read_names(path: Path, stamp: object) -> _Stored:
    return _Stored.model_validate_json(read_own_text(path))


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, LookupError, TypeError, AttributeError, SafetensorError):
        raise InvalidBank(
            f"The suggestions in {Path(*path.parts[-5:])} are unreadable or need a newer tokencx; "
            "delete that file, and run `tokencx banks name` for new ones."
        ) from None
