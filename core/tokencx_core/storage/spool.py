"""Keeps fetched bytes for a second read, in a temporary file that ends with the process."""

import os
import shutil
import tempfile
import threading
from collections.abc import Hashable, Iterable
from typing import IO

from tokencx_core.errors import DiskFull

MAX_BYTES = 2**30
_SHARE_OF_FREE_DISK = 0.25


class Spool:
    """A key must change with its content. A spool that has passed `max_bytes` is emptied.

    That suits a run which reads in order. If something that was dropped is stored again, the run
    is shuffled, and the limit rises to a quarter of the free disk.
    """

    def __init__(self, max_bytes: int = MAX_BYTES) -> None:
        self._max_bytes = max_bytes
        self._start_afresh()
        if hasattr(os, "register_at_fork"):  # a child would share the file's position
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._lock = threading.Lock()
        self._file: IO[bytes] | None = None
        self._places: dict[Hashable, tuple[int, int]] = {}
        self._dropped: set[Hashable] = set()

    def __contains__(self, key: Hashable) -> bool:
        return key in self._places

    def get(self, key: Hashable) -> bytes | None:
        with self._lock:
            if self._file is None or (place := self._places.get(key)) is None:
                return None
            self._file.seek(place[0])
            return self._file.read(place[1])

    def put(self, items: Iterable[tuple[Hashable, bytes]]) -> None:
        """Store the items. They do not displace each other, however large they are together."""
        for number, (key, data) in enumerate(items):
            with self._lock:
                try:
                    file = self._file = self._file or tempfile.TemporaryFile()  # noqa: SIM115
                    if number == 0:
                        self._make_room(file, key)
                    start = file.seek(0, os.SEEK_END)
                    file.write(data)
                    file.flush()
                except OSError as error:
                    self._file, self._places = None, {}
                    raise DiskFull(
                        f"Cannot keep photos in the temporary folder: {error.strerror}. Free some "
                        "space there, or name another folder in TMPDIR."
                    ) from None
                self._places[key] = start, len(data)

    def _make_room(self, file: IO[bytes], key: Hashable) -> None:
        if key in self._dropped:
            free = shutil.disk_usage(tempfile.gettempdir()).free
            self._max_bytes = max(self._max_bytes, int(free * _SHARE_OF_FREE_DISK))
        if file.seek(0, os.SEEK_END) > self._max_bytes:
            self._dropped, self._places = {*self._places}, {}
            file.truncate(0)


SPOOL = Spool()
