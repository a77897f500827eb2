"""Walks folders of photos, and reads files within a size limit and the image roots."""

import json
import os
import re
import stat
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tokencx_core.errors import NotAnImage, NotFound, TokencxError, TooLarge
from tokencx_core.images.decoding import Photo, decode
from tokencx_core.roots import Roots, inside
from tokencx_core.schemas.audit import PICTURES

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
    with opened(path, roots) as file:
        size = os.fstat(file.fileno()).st_size  # 0 for a pipe
        if max_bytes is None:
            data = file.read()
        elif size > max_bytes or len(data := file.read(size or max_bytes + 1)) > max_bytes:
            raise TooLarge(
                f"The file is over the limit of {max_bytes:,} bytes; "
                "save it smaller or raise TOKENCX_MAX_IMAGE_BYTES."
            )
    if not data:
        raise NotAnImage("The file is empty.")
    return data


def first_bytes(path: Path, count: int, roots: Roots = None) -> bytes:
    """Return the start of a file, or nothing if it is not a readable, regular file."""
    with suppress(NotFound):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises where access is denied)
            with opened(path, roots) as file:
                return file.read(count)
    return b""


@contextmanager
def opened(path: Path, roots: Roots = None) -> Iterator[BinaryIO]:
    """Open a file. With `roots`, it must be a regular file under one, and errors omit its path."""
    try:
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
    if real in ancestors:
        return
    if depth > _MOST_DEPTH:
        raise NotFound(f"The folder is nested more than {_MOST_DEPTH} deep; move its photos up.")
    try:
        names = sorted(os.listdir(folder))  # noqa: PTH208 (paths would take far more memory)
    except OSError as error:
        raise _unreadable(folder, error, roots) from error
    for name in names:
        if name in _CLUTTER or name.startswith("."):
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
    with suppress(ValueError):
        if start := _RECORD_START.match(first_bytes(record, 2**15, roots)):
            return Path(json.loads(start[1]))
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
