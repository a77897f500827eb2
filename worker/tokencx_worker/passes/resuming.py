"""What lets a stopped run go on: digests, finished tensors on disk, and a folder's lock."""

import hashlib
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tokencx_core.errors import InvalidOption
from tokencx_core.writes import write_atomically, writing

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class TensorCache:
    """Finished pieces of work. Each key is a digest of all that its piece depends on."""

    folder: Path

    def find(self, key: str) -> Tensors | None:
        """None for a piece that is missing or damaged."""
        with suppress(OSError):
            os.utime(self._path(key))
        with suppress(OSError, SafetensorError):
            return load(self._path(key).read_bytes())
        return None

    def put(self, key: str, tensors: Tensors) -> Tensors:
        """Returns them on the host, as `find` would."""
        on_host = {name: tensor.cpu() for name, tensor in tensors.items()}
        write_tensors(self._path(key), on_host)
        return on_host

    def get(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        return self.find(key) or self.put(key, compute())

    def expire(self, retention: float) -> None:
        """Remove what has not been used for `retention` seconds."""
        for path in self.folder.glob("*"):
            with suppress(OSError):
                if time.time() > path.stat().st_mtime + retention:
                    path.unlink()

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.safetensors"


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, save(stored, metadata))


def digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def content_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError:
        return ""  # reading it as a picture says why


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout:
        raise InvalidOption(f"Another run is writing to {folder}; wait for it.") from None
