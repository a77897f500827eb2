"""The cache of a model's results for single images, which lets a stopped run resume.

A result is stored under a hash of the model's input, so a renamed photo is still found and an
edited one is not. The cache is only an optimization: it has a size limit, its entries expire, and
a write that fails is ignored.
"""

import hashlib
import os
import shutil
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from tokencx_core.settings import Settings
from tokencx_core.writes import expire_files
from tokencx_worker.passes.reading import Input

Tensors = dict[str, Tensor]

MAX_DISK_BYTES = 4 * 2**30
MAX_MEMORY_BYTES = 2**29
_SHARE_OF_FREE_DISK = 0.25
_FORMAT_VERSION = 2


class PassCache:
    """Tensors by key, in a folder or in memory.

    When the cache is full, it evicts what earlier runs stored, oldest first. Once this run alone
    fills it, it stores nothing more: a run reads its photos in the same order each time, so
    evicting its own entries would turn every lookup into a miss.

    Args:
        folder: Where the entries are kept. With None they are kept in memory.
        max_bytes: The size limit. On disk it is also at most a quarter of the free space.
        max_age: The seconds after which an unused entry is deleted, when a cache is next opened.
    """

    def __init__(
        self, folder: Path | None = None, max_bytes: int | None = None, max_age: float = np.inf
    ) -> None:
        self.folder = folder
        self._limit = max_bytes or (MAX_MEMORY_BYTES if folder is None else MAX_DISK_BYTES)
        self._in_memory: dict[str, bytes] = {}
        self._evictable: dict[Path, int] = {}  # the sizes of earlier runs' files, newest first
        if folder is not None:
            files = sorted(expire_files(folder, max_age), key=lambda file: -file[1].st_mtime)
            self._evictable = {path: status.st_size for path, status in files}
            with suppress(OSError):
                folder.mkdir(parents=True, exist_ok=True)
                room = shutil.disk_usage(folder).free + sum(self._evictable.values())
                self._limit = min(self._limit, int(room * _SHARE_OF_FREE_DISK))
        self._used = sum(self._evictable.values())

    @classmethod
    def in_home(cls, settings: Settings) -> Self:
        """Open the cache that commands share. A job keeps its own, inside the job's folder."""
        return cls(settings.home / "cache", max_age=settings.job_retention)

    def rows(
        self,
        setup: object,
        inputs: Sequence[Input],
        run: Callable[[list[int]], Sequence[Tensors]],
        extras: Sequence[object] | None = None,
    ) -> list[Tensors]:
        """Return one result for each input, on the host, and compute only those that are missing.

        Args:
            setup: Everything else that the results depend on, such as `model.identity` and the
                bank's hash. Its `repr` becomes part of each key.
            inputs: The model's inputs.
            run: Takes the indices of the missing inputs, and returns one result for each.
            extras: For each input, whatever else its own result depends on, such as its label.
        """
        keys = [
            cache_key(setup, extra, input_digest(image))
            for image, extra in zip(inputs, extras or [None] * len(inputs), strict=True)
        ]
        found = {at: stored for at, key in enumerate(keys) if (stored := self.find(key))}
        if missing := [at for at in range(len(keys)) if at not in found]:
            for at, result in zip(missing, run(missing), strict=True):
                found[at] = self.put(keys[at], result)
        return [found[at] for at in range(len(keys))]

    def get(self, key: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return the entry under `key`, after computing and storing it if it is missing."""
        return self.find(key) or self.put(key, compute())

    def find(self, key: str) -> Tensors | None:
        """Return the entry under `key`, or None if it is missing or damaged."""
        if self.folder is None:
            return load(self._in_memory[key]) if key in self._in_memory else None
        path = self.folder / f"{key}.safetensors"
        with suppress(OSError):
            os.utime(path)
        with suppress(OSError, SafetensorError):
            found = load(path.read_bytes())
            self._evictable.pop(path, None)
            return found
        return None

    def put(self, key: str, tensors: Tensors) -> Tensors:
        """Store the tensors if there is room, and return them on the host, as `find` would."""
        on_host = {name: own.detach().cpu().clone().contiguous() for name, own in tensors.items()}
        data = save(on_host)
        while self._used + len(data) > self._limit and self._evictable:
            path, size = self._evictable.popitem()
            with suppress(OSError):
                path.unlink()
            self._used -= size
        if self._used + len(data) <= self._limit:
            self._used += len(data)
            if self.folder is None:
                self._in_memory[key] = data
            else:
                _write(self.folder / f"{key}.safetensors", data)
        return on_host

    def clear(self) -> None:
        """Delete every entry, and then the folder if nothing else is in it."""
        self._in_memory, self._evictable, self._used = {}, {}, 0
        if self.folder is not None:
            with suppress(OSError):
                for path, _ in expire_files(self.folder, np.inf):
                    path.unlink()
                self.folder.rmdir()


def cache_key(*parts: object) -> str:
    """Return the key for a result that depends on exactly these values."""
    return hashlib.sha256(repr((_FORMAT_VERSION, parts)).encode()).hexdigest()[:32]


def input_digest(image: Input) -> str:
    """Return a hash of the values of one input of the model."""
    return hashlib.sha256(np.ascontiguousarray(image).data).hexdigest()


def _write(path: Path, data: bytes) -> None:
    """Write without `fsync`: an entry that a power cut damages is simply computed again."""
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with suppress(OSError):
        try:
            partial.write_bytes(data)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
