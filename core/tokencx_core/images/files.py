"""Walks folders of photos, and reads files within a size limit and the image roots.

A path may also name an object in a bucket, or an image inside a Parquet file.
"""

import json
import os
import re
import stat
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache, partial
from itertools import compress
from pathlib import Path
from typing import BinaryIO

from tokencx_core.errors import (
    DamagedImage,
    InvalidOption,
    NotAnImage,
    NotFound,
    TokencxError,
    TooLarge,
)
from tokencx_core.images.decoding import Photo, decode
from tokencx_core.roots import Roots, inside
from tokencx_core.schemas.audit import PICTURES
from tokencx_core.storage.buckets import BucketPath, Status, as_path
from tokencx_core.storage.parquet import ROW_PATH, Shard, read_shard
from tokencx_core.storage.threads import concurrently

PHOTO_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif"),
}
# What archivers, file systems and network drives leave among photos, beside hidden files.
_CLUTTER = {
    *("__MACOSX", "__pycache__", "lost+found", "$RECYCLE.BIN", "System Volume Information"),
    *("@eaDir", "#recycle", "#snapshot", "@Recycle", "@Recently-Snapshot"),
    PICTURES,  # an audit's own
}
_MOST_DEPTH = 64  # of folders
_RECORD_START = re.compile(rb'\{"path":("(?:[^"\\]|\\.)*"),"format_version":[0-9]+,"stamp":"')
_STATUS_SECONDS = 5  # for which a Parquet file in a bucket is taken to be unchanged

OnUnreadable = Callable[[Path, TokencxError], None]


def read_photo(
    path: Path,
    *,
    max_pixels: int,
    max_bytes: int,
    at_least: int | None = None,
    roots: Roots = None,
    bit_depth: int | None = None,
) -> Photo:
    """Read a file and `decode` it."""
    return decode(
        read_file(path, max_bytes, roots),
        max_pixels=max_pixels,
        at_least=at_least,
        bit_depth=bit_depth,
    )


def read_file(path: Path, max_bytes: int | None, roots: Roots = None) -> bytes:
    """Return a photo's bytes. With `max_bytes`, a larger file is refused."""
    path, end = as_path(path), None if max_bytes is None else max_bytes + 1
    if isinstance(path, BucketPath):
        _require_inside(path, roots)  # before any request
    if (container := container_of(path)) is not path:
        data = _read_row(container, int(path.parts[len(container.parts)]), roots)
    elif isinstance(path, BucketPath):
        _check_size(path.listed.size if path.listed else 0, max_bytes)
        with _reading(path, roots):
            data = path.fetch(0, end)
    else:
        with opened(path, roots) as file:
            _check_size(size := os.fstat(file.fileno()).st_size, max_bytes)  # 0 for a pipe
            data = file.read(-1 if end is None else size or end)
    _check_size(len(data), max_bytes)
    if not data:
        raise NotAnImage("The file is empty.")
    return data


def _check_size(size: int, max_bytes: int | None) -> None:
    if max_bytes is not None and size > max_bytes:
        raise TooLarge(
            f"The file is over the limit of {max_bytes:,} bytes; "
            "save it smaller or raise TOKENCX_MAX_IMAGE_BYTES."
        )


def container_of(path: Path) -> Path:
    """Return the Parquet file that holds this image. Any other path is returned itself."""
    if not (row := ROW_PATH.search(str(path))):
        return path
    file = path.parents[bool(row[2])]
    if isinstance(file, BucketPath):
        file.listed = _recent_status(file, time.monotonic() // _STATUS_SECONDS)
        return path if file.listed and file.listed.is_folder else file
    return path if os.path.isdir(file) else file  # noqa: PTH112 (Spark names folders so)


@lru_cache(maxsize=1024)
def _recent_status(file: BucketPath, period: float) -> Status | None:
    return file.status()


def shard_at(file: Path, roots: Roots) -> Shard | None:
    """Return the footer of a Parquet file, if that has a column of images."""
    _require_inside(file, roots)
    return _shard(file, roots and tuple(roots), version_of(file))


@lru_cache(maxsize=64)
def _shard(file: Path, roots: Roots, version: object) -> Shard | None:
    return read_shard(file, partial(opened, file, roots))


def _read_row(file: Path, row: int, roots: Roots) -> bytes:
    try:
        shard = shard_at(file, roots)
    except InvalidOption as error:  # the file was replaced after it was listed
        raise DamagedImage(error.detail) from None
    if shard is None:
        raise NotAnImage(f"{file.name} has no column of images.")
    return shard.image_bytes(partial(opened, file, roots), row, version_of(file))


def version_of(path: Path) -> tuple[int, object] | None:
    """Return a file's size and its time or ETag, or None if it is absent. A row has its file's."""
    if isinstance(file := container_of(path), BucketPath):
        return (status.size, status.version) if (status := file.status()) else None
    with suppress(OSError, ValueError):
        return (found := file.stat()).st_size, found.st_mtime_ns
    return None


def size_of(path: Path, roots: Roots = None) -> int:
    """Return how many bytes a photo's file has, or 0 if it is absent."""
    if container_of(path) is not path:
        with suppress(NotFound, NotAnImage, DamagedImage):
            return len(read_file(path, None, roots))
        return 0
    return found[0] if (found := version_of(path)) else 0


def is_file(path: Path) -> bool:
    """As `Path.is_file`, which would raise where access to a local folder is denied."""
    file = container_of(path)
    return file.is_file() if isinstance(file, BucketPath) else os.path.isfile(file)  # noqa: PTH113


def first_bytes(path: Path, count: int, roots: Roots = None) -> bytes:
    """Return the start of a file, or nothing if it is not a readable, regular file."""
    with suppress(NotFound):
        if is_file(path):
            with opened(path, roots) as file:
                return file.read(count)
    return b""


@contextmanager
def opened(path: Path, roots: Roots = None) -> Iterator[BinaryIO]:
    """Open a file. With `roots`, it must be a regular file under one, and errors omit its path."""
    with _reading(path, roots):
        if isinstance(path, BucketPath):
            _require_inside(path, roots)
            with path.reader() as file:
                yield file
            return
        if roots is None:
            with path.open("rb") as file:
                yield file
            return
        real = _require_inside(path, roots)
        with open(real, "rb", opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            # Checked again on the open file, in case a link was put in its way meanwhile.
            if inside(real, roots) != real or not os.path.samestat(status, real.lstat()):
                raise _outside()
            if not stat.S_ISREG(status.st_mode):
                raise NotFound("The path is not a regular file; put a file there.")
            yield file


@contextmanager
def _reading(path: Path, roots: Roots) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise _unreadable(path, error, roots) from error


def is_photo(path: Path) -> bool:
    return path.suffix.lower() in PHOTO_SUFFIXES


def walk(
    folder: Path,
    on_unreadable: OnUnreadable,
    roots: Roots = None,
    ancestors: frozenset[Path] = frozenset(),
    depth: int = 0,
) -> Iterator[Path]:
    """The files at any depth, sorted, but for clutter and sheets. Links are followed, loops not.

    A subfolder that cannot be listed, or leads outside the roots, goes to `on_unreadable`. A broken
    link counts as a file, so that reading it reports the cause.
    """
    real = _require_inside(folder, roots)
    if isinstance(real, BucketPath):
        yield from _walk_bucket(_listing(real, roots), on_unreadable, roots)
        return
    if real in ancestors:
        return
    _check_depth(depth)
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (paths would take far more memory)
    except OSError as error:
        raise _unreadable(folder, error, roots) from error
    for name in names:
        if _is_clutter(name):
            continue
        path, mode = folder / name, stat.S_IFREG
        with suppress(OSError):
            mode = path.stat().st_mode
        if stat.S_ISDIR(mode):
            try:
                yield from walk(
                    path, on_unreadable, roots, ancestors | {real, *real.parents}, depth + 1
                )
            except NotFound as error:
                on_unreadable(path, error)
        elif roots is None and not stat.S_ISREG(mode):
            continue  # reading a named pipe would wait for ever
        elif not (_has_record(name, names) and is_sheet(path, roots)):
            yield path


def _walk_bucket(
    listing: list[BucketPath] | NotFound, on_unreadable: OnUnreadable, roots: Roots, depth: int = 0
) -> Iterator[Path]:
    """Yield the files in the same order as from a disk. Subfolders are listed concurrently."""
    if isinstance(listing, NotFound):
        raise listing
    _check_depth(depth)
    paths = [path for path in listing if not _is_clutter(path.name)]
    names = [path.name for path in paths]
    maybe_sheets = [path for path in paths if _has_record(path.name, names)]
    are_sheets = concurrently(partial(is_sheet, roots=roots), maybe_sheets)
    sheets = {*compress(maybe_sheets, are_sheets)}
    below = concurrently(partial(_listing, roots=roots), filter(BucketPath.is_dir, paths))
    for path in paths:
        if path.is_dir():
            try:
                yield from _walk_bucket(next(below), on_unreadable, roots, depth + 1)
            except NotFound as error:
                on_unreadable(path, error)
        elif path not in sheets:
            yield path


def _listing(folder: BucketPath, roots: Roots) -> list[BucketPath] | NotFound:
    try:
        return folder.children()
    except OSError as error:
        return _unreadable(folder, error, roots)


def _is_clutter(name: str) -> bool:
    return name in _CLUTTER or name.startswith(".")


def _check_depth(depth: int) -> None:
    if depth > _MOST_DEPTH:
        raise NotFound(f"The folder is nested more than {_MOST_DEPTH} deep; move its photos up.")


def _has_record(name: str, sorted_names: list[str]) -> bool:
    if not name.endswith(".png"):
        return False
    at = bisect_left(sorted_names, record := f"{name[:-4]}.json")
    return sorted_names[at : at + 1] == [record]


def is_sheet(picture: Path, roots: Roots = None) -> bool:
    """Whether `tokencx explain --out` took this name: `a.jpg.png`, beside its record of `a.jpg`."""
    photo = recorded_photo(picture.with_suffix(".json"), roots)
    if photo is None or photo.name == picture.name:
        return False
    return picture.stem.startswith(photo.name[:40])  # a very long name was cut


def recorded_photo(record: Path, roots: Roots = None) -> Path | None:
    """The photo that a line of `tokencx explain` is about; None for any other file."""
    with suppress(ValueError, InvalidOption):
        if start := _RECORD_START.match(first_bytes(record, 2**15, roots)):
            return as_path(json.loads(start[1]))
    return None


def _require_inside(path: Path, roots: Roots) -> Path:
    if (real := inside(path, roots)) is None:
        raise _outside()
    return real


def _outside() -> NotFound:
    return NotFound(
        "The path leads outside TOKENCX_IMAGE_ROOTS; add the folder that it points into."
    )


def _unreadable(path: Path, error: OSError, roots: Roots) -> NotFound:
    place = repr(str(path)) if roots is None else "the path"
    return NotFound(f"Cannot read {place}: {error.strerror or error}.")


def _without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would otherwise block for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
