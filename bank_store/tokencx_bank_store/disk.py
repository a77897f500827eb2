"""Writes that a kill or a full disk cannot leave half done, and checksum lists."""

import errno
import hashlib
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tokencx_core.errors import TokencxError

CHECKSUMS = "sha256sums.txt"


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failed write under `folder` as one line."""
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            cause = "the disk is full; free some space and try again"
        else:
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


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def write_checksums(folder: Path) -> None:
    """List the folder's files as `sha256sum` would."""
    lines = [f"{sha256_of(path)}  {path.name}\n" for path in sorted(folder.iterdir())]
    (folder / CHECKSUMS).write_bytes("".join(lines).encode())


def read_checksums(path: Path) -> dict[str, str]:
    """The digest of each relative path in a `sha256sum` list."""
    digests = {}
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if match := re.fullmatch(r"([0-9a-fA-F]{64})\s+\*?(?:\./)?(.+)", line.strip()):
            digests[match[2]] = match[1].lower()
        elif line.strip() and not line.startswith("#"):
            raise ValueError(f"line {number} of {path.name} is not a checksum")
    return digests


def read_text(path: Path) -> str:
    data = path.read_bytes()
    is_utf16 = data.startswith((b"\xff\xfe", b"\xfe\xff"))  # as Windows PowerShell saves text
    return data.decode("utf-16" if is_utf16 else "utf-8-sig", errors="replace")
