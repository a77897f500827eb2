"""Writes that a kill or a full disk cannot leave half done."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokencx_core.errors import DiskFull, TokencxError


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failed write under `folder` as one line."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(
                f"Cannot write to {folder}: the disk is full; free some space and try again."
            ) from error
        cause = f"{error.strerror or error}; check TOKENCX_HOME"
        raise TokencxError(f"Cannot write to {folder}: {cause}.") from error


def sync(path: Path) -> None:
    """Make a file, or a folder's entries, survive a power cut."""
    if os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
