"""Where a photo is kept: in a file or another store of encoded images, or in memory."""

import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass
from io import BufferedReader
from pathlib import Path
from typing import Protocol, cast

from tokencx_core.errors import NotFound
from tokencx_core.images.files import opened, read_file
from tokencx_core.roots import Roots


class StoredImage(Protocol):
    """The bytes of an image file, wherever they are kept."""

    @property
    def location(self) -> str:
        """A path or URL that identifies the photo to the user."""

    def read(self, max_bytes: int | None = None) -> bytes:
        """Return the bytes, or raise a `TokencxError` that says why they cannot be read."""

    def digest(self) -> str:
        """Return a string that changes with the bytes, or "" if they cannot be read."""


@dataclass(frozen=True, slots=True)
class LocalFile:
    """An image file on disk. With `roots`, it is read only if it lies under one of them."""

    path: Path
    roots: Roots = None

    @property
    def location(self) -> str:
        return os.fspath(self.path)

    def read(self, max_bytes: int | None = None) -> bytes:
        return read_file(self.path, max_bytes, self.roots)

    def digest(self) -> str:
        try:
            with opened(self.path, self.roots) as file:
                return hashlib.file_digest(cast(BufferedReader, file), "sha256").hexdigest()[:16]
        except NotFound:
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
