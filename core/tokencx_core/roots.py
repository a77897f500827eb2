"""The image roots: the only folders that a caller can make the server read."""

import os
import stat
from collections.abc import Iterator, Sequence
from pathlib import Path

from tokencx_core.errors import InvalidOption, NotFound, TooLarge
from tokencx_core.images.files import PHOTO_SUFFIXES


def inside(path: Path, roots: Sequence[Path]) -> Path | None:
    """The path with its links and `..` resolved, if that lies under a root."""
    try:
        real = Path(os.path.realpath(path))
    except (ValueError, OSError):  # text that no path can hold
        return None
    return real if any(real.is_relative_to(root) for root in roots) else None


def folder_under(roots: Sequence[Path], given: str) -> Path:
    """A folder, named in full or from a root. The error does not tell what exists elsewhere."""
    if not roots:
        raise InvalidOption("This server reads no folders; set TOKENCX_IMAGE_ROOTS to allow some.")
    found = {real for root in roots if (real := inside(root / given, roots))}
    folders = list(filter(os.path.isdir, found))
    if len(folders) > 1:
        raise InvalidOption(f"Several image roots hold {given[:200]!r}; give its full path.")
    if not folders:
        raise InvalidOption(
            f"{given[:200]!r} is not a folder under TOKENCX_IMAGE_ROOTS; name one that is."
        )
    return folders[0]


def photos_under(
    folder: Path, roots: Sequence[Path], ancestors: frozenset[Path] = frozenset()
) -> Iterator[Path]:
    """The photos at any depth, in order, one folder in memory at a time.

    A folder that leads outside the roots, or cannot be listed, is given in place of its photos,
    so that reading it reports the cause.
    """
    real = inside(folder, roots)
    if real is None or not os.access(real, os.R_OK | os.X_OK):
        yield folder
        return
    if real in ancestors:
        return
    ancestors |= {real, *real.parents}
    for path in sorted(folder.iterdir()):
        if path.name.startswith(".") or path.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises where access is denied)
            yield from photos_under(path, roots, ancestors)
        elif path.suffix.lower() in PHOTO_SUFFIXES:
            yield path


def read_under(path: Path, roots: Sequence[Path], max_bytes: int) -> bytes:
    outside = NotFound(
        "The path leads outside TOKENCX_IMAGE_ROOTS; add the folder that it points into."
    )
    real = inside(path, roots)
    if real is None:
        raise outside
    try:
        with open(real, "rb", opener=_without_waiting) as file:
            status = os.fstat(file.fileno())
            # Checked again on the open file, in case a link was put in its way meanwhile.
            if inside(real, roots) != real or not os.path.samestat(status, real.lstat()):
                raise outside
            if not stat.S_ISREG(status.st_mode):
                raise NotFound("The path is not a regular file; put a photo there.")
            if status.st_size > max_bytes:
                raise TooLarge(
                    f"The file is over {max_bytes:,} bytes; raise TOKENCX_MAX_IMAGE_BYTES."
                )
            return file.read(status.st_size)
    except OSError as error:
        raise NotFound(f"The file cannot be read: {error.strerror}.") from None


def _without_waiting(path: str, flags: int) -> int:
    """Opening a named pipe would otherwise block for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))
