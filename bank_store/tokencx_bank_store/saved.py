"""Concepts that a user named, tested and saved, under `$TOKENCX_HOME/concepts/<model>/`.

Each is one safetensors file with its description as JSON in the header, so it is replaced in one
step. The file is named by a digest, since a concept's name is the user's text.
"""

import hashlib
import unicodedata
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field, FiniteFloat
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import InvalidOption
from tokencx_core.tasks import Floats
from tokencx_core.writes import write_atomically, writing

LONGEST_NAME = 64
MOST_CONCEPTS = 20  # in one test
_HEADER = "tokencx_concept"


class SavedInfo(BaseModel):
    """A saved concept, and what its test found."""

    format_version: Literal[1] = 1
    name: str
    fingerprint: str = Field(description="Of the weights that it was tested on.")
    layers: list[str] = Field(min_length=1, description="Where it is read, by timm's names.")
    bias: FiniteFloat = Field(description="Added to the sum over the layers.")
    heat_range: tuple[FiniteFloat, FiniteFloat] = Field(
        (-3, 3), description="The values of a cell at which the heatmap is 0 and 1."
    )
    examples: int
    auc: FiniteFloat = Field(description="Of its score: held-out examples against random photos.")
    target: str = Field(description="The class that it was tested for.")
    significant: bool
    verdict: str
    saved_at: datetime

    @property
    def sha256(self) -> str:
        """Changes when the concept is saved anew."""
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


@dataclass(frozen=True, eq=False)
class SavedConcept:
    """A cell's value is `info.bias` plus, over the layers, <weights, activation>.

    A photo's score is the logistic function of its cells' mean.
    """

    info: SavedInfo
    weights: dict[str, Floats]  # for each of `info.layers`: [channels]

    def has_weights_of(self, other: "SavedConcept") -> bool:
        """Return whether the two differ only by rounding, as after a repeated test."""
        return self.info.fingerprint == other.info.fingerprint and (
            {layer: row.shape for layer, row in self.weights.items()}
            == {layer: row.shape for layer, row in other.weights.items()}
            and all(
                np.linalg.norm(row - other.weights[layer]) <= 1e-3 * np.linalg.norm(row)
                for layer, row in self.weights.items()
            )
        )

    def check_weights(self, spec: ModelSpec, fingerprint: str) -> None:
        """A head that was added later changes no layer."""
        if self.info.fingerprint not in (fingerprint, spec.bare_fingerprint):
            raise InvalidOption(
                f"The concept {self.info.name!r} was saved for other weights than {spec.name} "
                "has now; run `tokencx concepts test --save` again."
            )


def concept_name(text: str) -> str:
    """The name as it is stored. Names that differ only in letter case are one name."""
    name = unicodedata.normalize("NFC", " ".join(text.split()))
    odd = any(unicodedata.category(c) in ("Cc", "Cs") or c in ",\ufffe\uffff" for c in name)
    if odd or not 0 < len(name) <= LONGEST_NAME:
        raise InvalidOption(
            f"{text[:80]!r} cannot name a concept; use 1 to {LONGEST_NAME} characters, "
            "with no comma and no control character."
        )
    return name


def concept_names(texts: Iterable[str]) -> list[str]:
    """The names of one test's concepts, which must differ."""
    names = [concept_name(text) for text in texts]
    folded = [name.casefold() for name in names]
    if twice := [name for name in names if folded.count(name.casefold()) > 1]:
        raise InvalidOption(f"Two concepts are named {twice[0]!r}; give each its own name.")
    if not 0 < len(names) <= MOST_CONCEPTS:
        raise InvalidOption(f"A test takes 1 to {MOST_CONCEPTS} concepts, not {len(names)}.")
    return names


class SavedConcepts:
    """Read anew each time, so that every process agrees. `model` is a name from the catalog."""

    def __init__(self, home: Path) -> None:
        self._root = home / "concepts"

    def folder(self, model: str) -> Path:
        """All that concept tests keep for a model."""
        return self._root / model

    def of(self, model: str) -> list[SavedInfo]:
        """Those that can be read, by name."""
        found = []
        for path in self.folder(model).glob("*.safetensors"):
            with suppress(OSError, ValueError):
                found.append(_read(path).info)
        return sorted(found, key=lambda info: info.name.casefold())

    def get(self, model: str, name: str) -> SavedConcept:
        try:
            return _read(self._path(model, name))
        except (FileNotFoundError, NotADirectoryError):
            raise self._unknown(model, name) from None
        except (OSError, ValueError):
            raise InvalidOption(
                f"The saved concept {name!r} is damaged or needs a newer tokencx; "
                "run `tokencx concepts test --save` again."
            ) from None

    def save(self, model: str, concept: SavedConcept) -> str | None:
        """Store a concept. A different one of that name is renamed; return its new name."""
        kept = None
        with suppress(OSError, ValueError):  # there is none, or none that can be read
            earlier = _read(self._path(model, concept.info.name))
            if not earlier.has_weights_of(concept):
                names = (
                    f"{earlier.info.name[: LONGEST_NAME - 16]} (earlier {n})" for n in count(1)
                )
                kept = next(name for name in names if not self._path(model, name).exists())
                info = earlier.info.model_copy(update={"name": kept})
                self._write(model, SavedConcept(info, earlier.weights))
        self._write(model, concept)
        return kept

    def _write(self, model: str, concept: SavedConcept) -> None:
        path = self._path(model, concept.info.name)
        data = save(concept.weights, {_HEADER: concept.info.model_dump_json()})
        with writing(path.parent):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, data)

    def remove(self, model: str, name: str) -> None:
        try:
            self._path(model, name).unlink()
        except (FileNotFoundError, NotADirectoryError):
            raise self._unknown(model, name) from None

    def _path(self, model: str, name: str) -> Path:
        digest = hashlib.sha256(concept_name(name).casefold().encode()).hexdigest()
        return self.folder(model) / f"{digest[:32]}.safetensors"

    def _unknown(self, model: str, name: str) -> InvalidOption:
        known = ", ".join(repr(info.name) for info in self.of(model)[:20])
        cure = f"use one of {known}" if known else "save one with `tokencx concepts test --save`"
        return InvalidOption(f"{model} has no saved concept {name!r}; {cure}.")


def _read(path: Path) -> SavedConcept:
    try:
        with safe_open(path, "numpy") as file:
            info = SavedInfo.model_validate_json((file.metadata() or {})[_HEADER])
            weights = {layer: np.array(file.get_tensor(layer), np.float32) for layer in info.layers}
    except (SafetensorError, KeyError, TypeError) as error:
        raise ValueError(str(error)) from error
    if not all(row.ndim == 1 and np.isfinite(row).all() for row in weights.values()):
        raise ValueError("the weights are not vectors of finite numbers")
    return SavedConcept(info, weights)
