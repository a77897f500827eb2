"""SigLIP's embeddings of texts, so that each text goes through the text model only once.

Those of the built-in vocabulary ship with the package. All others are cached in the home.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tokencx_bank_store.paths import BUNDLED
from tokencx_bank_store.suggestions import from_int8, to_int8
from tokencx_core.errors import TokencxError
from tokencx_core.tasks import Floats
from tokencx_core.writes import write_atomically, writing

FILE = "siglip-texts.safetensors"
_MAX_CACHED = 20_000  # texts, which take 15 MB; the oldest are dropped


class TextEmbeddings:
    def __init__(self, home: Path) -> None:
        self._cache = home / FILE
        self.known = _read(BUNDLED / FILE) | _read(self._cache)  # each has length 1

    def add(self, embedded: Mapping[str, Floats]) -> None:
        """Remember these, rounded as they are stored, so that a later run gives the same names."""
        rounded = {text: from_int8(to_int8(row)) for text, row in embedded.items()}
        self.known |= rounded
        kept = dict(list((_read(self._cache) | rounded).items())[-_MAX_CACHED:])
        with suppress(TokencxError), writing(self._cache.parent):  # a search needs no writable home
            self._cache.parent.mkdir(parents=True, exist_ok=True)
            write_embeddings(self._cache, kept)


def write_embeddings(path: Path, embedded: Mapping[str, Floats]) -> None:
    metadata = {"format_version": "1", "texts": json.dumps([*embedded])}
    write_atomically(path, save({"rows": to_int8(np.stack([*embedded.values()]))}, metadata))


def _read(path: Path) -> dict[str, Floats]:
    """A cache that is missing, damaged or of another version counts as empty."""
    with suppress(OSError, ValueError, KeyError, SafetensorError), safe_open(path, "np") as file:
        if (metadata := file.metadata() or {})["format_version"] == "1":
            rows = from_int8(file.get_tensor("rows"))
            return dict(zip(json.loads(metadata["texts"]), rows, strict=True))
    return {}
