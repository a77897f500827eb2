"""The names that a model suggests for a bank's concepts, and the embeddings that they came from.

They lie beside the bank, as people's names do. Those in the home stand before the bundled ones.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel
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
    confidence: float


Suggested = dict[int, dict[int, Suggestion]]  # by class, then by concept


class Embeddings(NamedTuple):
    """A class in SigLIP's space. A row has length 1, or 0 where no photo showed its concept."""

    concepts: Floats  # [rank, width]
    photos: Floats  # [width]: the mean of its whole photos


class _Stored(BaseModel):
    format_version: Literal[1]
    labelled_by: str
    classes: Suggested


class Suggestions:
    """One bank's. A file is read again once it has changed, so that every process agrees."""

    def __init__(self, home: Path, model: str, bank: BankIdentity) -> None:
        self.folder, self._bundled = (
            companion_folder(root / model, "_suggestions", bank)
            for root in (home / "banks", BUNDLED)
        )

    def names(self) -> Suggested:
        if not (path := self._find(_NAMES)):
            return {}
        with _reading(path):
            status = path.stat()
            return _read_names(path, (status.st_ino, status.st_mtime_ns, status.st_size))

    def embeddings(self) -> dict[int, Embeddings]:
        if not (path := self._find(_EMBEDDINGS)):
            return {}
        with _reading(path), safe_open(path, "np") as file:
            if (file.metadata() or {}).get("format_version") != "1":
                raise ValueError
            parts = (_unit(file.get_tensor(name)) for name in Embeddings._fields)
            class_ids = file.get_tensor("class_indices").tolist()
            return dict(zip(class_ids, map(Embeddings, *parts), strict=True))

    def write_names(self, names: Suggested, labelled_by: str) -> None:
        stored = _Stored(format_version=1, labelled_by=labelled_by, classes=names)
        self._write(_NAMES, stored.model_dump_json().encode())

    def write_embeddings(self, embeddings: Mapping[int, Embeddings]) -> None:
        parts = zip(Embeddings._fields, zip(*embeddings.values(), strict=True), strict=True)
        tensors = {name: _int8(np.stack(rows)) for name, rows in parts}
        tensors["class_indices"] = np.array(list(embeddings), np.int64)
        self._write(_EMBEDDINGS, save(tensors, {"format_version": "1"}))

    def _find(self, name: str) -> Path | None:
        paths = (folder / name for folder in (self.folder, self._bundled))
        return next((path for path in paths if path.is_file()), None)

    def _write(self, name: str, data: bytes) -> None:
        with writing(self.folder):
            self.folder.mkdir(parents=True, exist_ok=True)
            write_atomically(self.folder / name, data)


def _int8(rows: Floats) -> NDArray[Any]:
    """Only directions count, so a row needs no scale."""
    scaled: Floats = rows * 127 / np.abs(rows).max(axis=-1, keepdims=True).clip(1e-9)
    return scaled.round().astype(np.int8)


def _unit(stored: NDArray[np.int8]) -> Floats:
    rows = stored.astype(np.float32)
    rows /= np.linalg.norm(rows, axis=-1, keepdims=True).clip(1)
    return rows


@lru_cache(maxsize=16)
def _read_names(path: Path, stamp: object) -> Suggested:
    return _Stored.model_validate_json(read_own_text(path)).classes


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, SafetensorError):
        raise InvalidBank(
            f"The suggestions in {Path(*path.parts[-5:])} are unreadable or need a newer tokencx; "
            "delete that file, and run `tokencx banks name` for new ones."
        ) from None
