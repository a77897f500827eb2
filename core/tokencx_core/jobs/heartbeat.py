"""A heartbeat: a file that a process touches regularly to show that it is alive."""

import os
import time
from contextlib import suppress
from pathlib import Path


class Heartbeat:
    def __init__(self, path: Path) -> None:
        self._path = path

    def beat(self) -> None:
        with suppress(OSError):  # a full disk must not stop the work that it stands for
            self._path.touch()

    def clear(self) -> None:
        with suppress(OSError):
            self._path.unlink()

    def age(self) -> float:
        """Return the seconds since the last beat, or infinity if there has been none."""
        try:
            with self._path.open("rb") as file:  # NFS may answer a bare stat from its cache
                return time.time() - os.fstat(file.fileno()).st_mtime
        except OSError:
            return float("inf")
