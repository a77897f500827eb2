"""A sign of life: a file that a process touches again and again."""

import os
import time
from contextlib import suppress
from pathlib import Path


class Sign:
    def __init__(self, path: Path) -> None:
        self._path = path

    def give(self) -> None:
        with suppress(OSError):  # a full disk must not stop the work that it stands for
            self._path.touch()

    def withdraw(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def silence(self) -> float:
        """Seconds since the last one; infinite if there is none."""
        try:
            with self._path.open("rb") as file:  # NFS may answer a bare stat from its cache
                return time.time() - os.fstat(file.fileno()).st_mtime
        except OSError:
            return float("inf")
