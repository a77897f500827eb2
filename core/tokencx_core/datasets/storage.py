"""Where a photo is kept: as an encoded file, or in memory."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import cast

from tokencx_core.errors import DamagedImage, NotAnImage, NotFound
from tokencx_core.images.files import container_of, opened, read_file, size_of
from tokencx_core.roots import Roots


@dataclass(frozen=True, slots=True)
class StoredImage:
    """An image file on disk, an object in a bucket, or a row of a Parquet file.

    With `roots`, it is read only if it lies under one of them.
    """

    path: Path
    roots: Roots = None

    @property
    def location(self) -> str:
        """The path or URL that identifies the photo to the user."""
        return os.fspath(self.path)

    def read(self, max_bytes: int | None = None) -> bytes:
        """Return the bytes, or raise a `TokencxError` that says why they cannot be read."""
        return read_file(self.path, max_bytes, self.roots)

    def size(self) -> int:
        """Return the number of bytes, or 0 if the file is absent."""
        return size_of(self.path, self.roots)

    def digest(self) -> str:
        """Return a hash of the bytes, or "" if they cannot be read."""
        try:
            if container_of(self.path) is not self.path:
                return hashlib.sha256(self.read()).hexdigest()[:16]
            with opened(self.path, self.roots) as file:
                return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()[:16]
        except (NotFound, NotAnImage, DamagedImage):
            return ""


@dataclass(frozen=True, slots=True)
class InMemory:
    """A PIL image, an array or a tensor. The core package never looks inside it.

    Attributes:
        location: What messages call the image, such as "dataset[17]".
        load: Returns the image. It is called on each use, so it may index a lazy dataset.
        digest: Returns a string that changes with the image's content.
    """

    location: str
    load: Callable[[], object]
    digest: Callable[[], str]
