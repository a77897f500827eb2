"""Writes that a kill or a full disk cannot leave half done."""

import errno
import os
import random
import re
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from tokencx_core.errors import DiskFull, InvalidOption, TokencxError
from tokencx_core.storage.buckets import is_url

_PATIENCE_SECONDS = 1.0  # with another writer of the same file
# A cache may lie in a folder that the user named, so no file of another name is ever deleted.
_CACHE_FILE = re.compile(r"[0-9a-f]{16,64}\.safetensors|\.[0-9a-f]{32}\.partial")
_WINDOWS_SECONDS = 5.0  # with a process that holds the file open


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    """Report a failed write under `folder` as one line."""
    if is_url(folder):  # which would become a local folder called `s3:`
        raise InvalidOption("Results cannot be written to a URL; name a path on disk.")
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise DiskFull(
                f"Cannot write to {folder}: the disk is full; free some space and try again."
            ) from error
        cause = f"{error.strerror or error}; check the folder and its permissions"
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


def _patiently(action: Callable[..., object], *arguments: object) -> None:
    """Retry on Windows, which refuses to replace or delete a file while it is open elsewhere."""
    give_up = time.monotonic() + (_WINDOWS_SECONDS if sys.platform == "win32" else 0)
    while True:
        try:
            action(*arguments)
            return
        except PermissionError:
            if time.monotonic() >= give_up:
                raise
            time.sleep(random.uniform(0.005, 0.02))


def write_atomically(path: Path, data: bytes) -> None:
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        partial.write_bytes(data)
        sync(partial)
        _patiently(partial.replace, path)
    finally:
        partial.unlink(missing_ok=True)


def expire_files(folder: Path, max_age: float) -> list[tuple[Path, os.stat_result]]:
    """Delete the files under a folder that are over `max_age` seconds old, and list the others."""
    oldest, kept = time.time() - max_age, []
    for path in folder.rglob("*"):
        with suppress(OSError):
            if not _CACHE_FILE.fullmatch(path.name):
                continue
            if (status := path.stat()).st_mtime < oldest:
                path.unlink()
            else:
                kept.append((path, status))
    return kept


def update_atomically(path: Path, change: Callable[[], bytes | None]) -> None:
    """Replace a file by what `change` makes of it. None leaves it. No other update comes between.

    A lock would let a frozen process stop all others. So a writer first makes its draft, then
    deletes those of its rivals, and only then reads. Whoever has lost its draft begins again.
    """
    prefix = f".{path.name}."

    def drafts() -> list[Path]:
        return [each for each in path.parent.iterdir() if each.name.startswith(prefix)]

    while True:
        give_up = time.monotonic() + _PATIENCE_SECONDS
        while drafts() and time.monotonic() < give_up:
            time.sleep(random.uniform(0.001, 0.005))
        draft = path.with_name(prefix + uuid.uuid4().hex)
        try:
            with draft.open("xb") as file:
                for rival in set(drafts()) - {draft}:
                    _patiently(rival.unlink, True)
                if (data := change()) is None:
                    return
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                _patiently(draft.replace, path)
                return
        finally:
            draft.unlink(missing_ok=True)
        time.sleep(random.uniform(0, 0.005))
