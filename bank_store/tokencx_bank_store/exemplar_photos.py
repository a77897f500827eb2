"""Where an exemplar's photo is, for a bank that holds only its name."""

import math
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath

from tokencx_bank_store.tables import Exemplar
from tokencx_core.errors import BucketUnreachable, NotFound
from tokencx_core.images.files import read_file
from tokencx_core.roots import inside
from tokencx_core.storage.buckets import BucketPath


def check_proportions(width: int, height: int, exemplar: Exemplar) -> None:
    """A file of that size may be a resized copy of the exemplar's photo, but not another photo."""
    if not (exemplar.width and exemplar.height):
        return
    if not math.isclose(width / height, exemplar.width / exemplar.height, rel_tol=0.02):
        raise NotFound(
            f"The file of that name is {width} x {height}, but the bank was built on a photo of "
            f"{exemplar.width} x {exemplar.height}; point TOKENCX_IMAGE_ROOTS at the bank's photos."
        )


class PhotoFinder:
    """Finds a bank's `rel_path` under the image roots. It remembers folders: make one a request.

    A root may be the folder that the bank was built from, or one inside it. On a disk it may also
    be the one above it.
    """

    def __init__(self, roots: Sequence[Path], *, skips_outages: bool = False) -> None:
        """With `skips_outages`, a bucket that does not answer counts as empty."""
        self._roots, self._skips_outages, self._outage = roots, skips_outages, False
        self._listings: dict[Path, dict[str, BucketPath]] = {}
        self._folders: dict[tuple[str, ...], list[list[Path]]] = {}

    def find(self, rel_path: str) -> Path | None:
        parts = PurePosixPath(rel_path.replace("\\", "/").lstrip("/")).parts
        if not parts or ".." in parts or "\0" in rel_path:
            return None
        parents, name = parts[:-1], parts[-1]
        if parents not in self._folders:
            self._folders[parents] = self._candidates(parents)
        for folders in self._folders[parents]:
            photos = list({path for folder in folders if (path := self._file(folder, name))})
            if photos:
                # With train/a/1.jpg and val/a/1.jpg, no crop is better than the wrong one.
                return photos[0] if len(photos) == 1 else None
        return None

    def read(self, rel_path: str, max_bytes: int) -> bytes:
        path = self.find(rel_path)
        if path is None:
            raise NotFound(
                f"The photo {rel_path!r} is not under a folder in TOKENCX_IMAGE_ROOTS; "
                "add the folder that the bank was built from."
            )
        return read_file(path, max_bytes, self._roots)

    def _file(self, folder: Path, name: str) -> Path | None:
        if isinstance(folder, BucketPath):
            return found if (found := self._listed(folder).get(name)) and found.is_file() else None
        real = inside(folder / name, self._roots)
        return real if real and os.access(real, os.R_OK) and real.is_file() else None

    def _listed(self, folder: BucketPath) -> dict[str, BucketPath]:
        """Return what lies in a folder of a bucket, which is listed once."""
        if folder not in self._listings and not self._outage and inside(folder, self._roots):
            self._listings[folder] = {}
            try:
                with suppress(OSError):
                    self._listings[folder] = {child.name: child for child in folder.children()}
            except BucketUnreachable:
                if not self._skips_outages:
                    raise
                self._outage = True
        return self._listings.get(folder, {})

    def _is_folder(self, path: Path) -> bool:
        return bool(self._listed(path)) if isinstance(path, BucketPath) else os.path.isdir(path)  # noqa: PTH112

    def _candidates(self, parents: tuple[str, ...]) -> list[list[Path]]:
        """Groups of folders that may hold the photo, the closest match first."""
        tails = [parents[start:] for start in range(max(len(parents), 1))]
        on_disk = (root for root in self._roots if not isinstance(root, BucketPath))
        children = [child for root in on_disk for child in root.glob("*/")]
        groups = [
            [base.joinpath(*tail) for base in bases]
            for tail in tails
            for bases in (*([root] for root in self._roots), children)
        ]
        groups.append([root for root in self._roots if (root.name,) == parents[-1:]])
        return [list(filter(self._is_folder, group)) for group in groups]
