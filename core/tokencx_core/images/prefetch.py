"""Looks up or fetches many files at once, so that a bucket's latency is not paid for each."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TypeVar

from tokencx_core.errors import DamagedImage, DiskFull, NotAnImage, NotFound
from tokencx_core.images.files import container_of, is_file, read_file
from tokencx_core.roots import Roots, inside
from tokencx_core.storage.buckets import BucketPath
from tokencx_core.storage.threads import concurrently

T = TypeVar("T")

_READ_AHEAD, _MOST_BYTES_AHEAD = 64, 32 * 2**20  # files, and the size of each


def files_among(paths: Iterable[Path | None], roots: Roots) -> dict[Path | None, Path]:
    """Return the paths that are files under the roots. A bucket's folders are listed once each."""
    allowed = [path for path in dict.fromkeys(paths) if path and inside(path, roots)]
    folders = {path.parent: None for path in allowed if isinstance(path, BucketPath)}

    def files_in(folder: BucketPath) -> list[BucketPath]:
        with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
            return [child for child in folder.children() if child.is_file()]
        return []

    listed: dict[Path, Path] = {
        file: file for files in concurrently(files_in, folders) for file in files
    }
    return {
        path: listed.get(path, path)
        for path in allowed
        if (path in listed if isinstance(path, BucketPath) else is_file(path))
    }


def each_of(call: Callable[[Path], T], paths: Sequence[Path]) -> Iterator[T]:
    """Yield `call(path)` for each path in order. Calls for paths in a bucket run concurrently."""
    in_bucket = paths and isinstance(paths[0], BucketPath)
    return concurrently(call, paths) if in_bucket else map(call, paths)


def read_ahead(items: Iterable[T], path_of: Callable[[T], Path | None]) -> Iterator[T]:
    """Yield the items. Those in a bucket are fetched ahead, so that reading them does not wait.

    The paths must come from a listing, since the image roots are only checked when they are read.
    """

    def fetched(item: T) -> T:
        if isinstance(path := path_of(item), BucketPath):
            # A photo's own fault shows again when it is read.
            with suppress(OSError, NotFound, NotAnImage, DamagedImage, DiskFull):
                if container_of(path) is path:
                    path.keep(_MOST_BYTES_AHEAD)
                else:
                    read_file(path, None)
        return item

    for item in (items := iter(items)):
        if isinstance(path_of(item), BucketPath):
            yield from concurrently(fetched, chain([item], items), _READ_AHEAD)
        else:
            yield item
