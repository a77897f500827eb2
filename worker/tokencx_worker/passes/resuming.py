"""What a run needs to resume: digests, atomic files of tensors, and its folder's lock."""

import hashlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout
from safetensors.torch import save
from torch import Tensor

from tokencx_core.errors import InvalidOption
from tokencx_core.writes import write_atomically, writing


def write_tensors(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    stored = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    with writing(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, save(stored, metadata))


def digest(*parts: object) -> str:
    """Return a short hash of the values' `repr`. Stored runs hold it, so it must not change."""
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


@contextmanager
def alone_in(folder: Path) -> Iterator[None]:
    """Lock a folder for one run, or raise if another run holds it."""
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
    try:
        with FileLock(folder / ".lock", timeout=0):
            yield
    except Timeout:
        raise InvalidOption(f"Another run is writing to {folder}; wait for it.") from None
