"""Where an exemplar's photo is, for a bank that holds only its name."""

import math
import os
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

from tokencx_bank_store.tables import Exemplar
from tokencx_core.errors import NotFound
from tokencx_core.images.files import read_file
from tokencx_core.roots import inside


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

    A root may be the folder that the bank was built from, one inside it, or the one above it.
    """

    def __init__(self, roots: Sequence[Path]) -> None:
        self._roots = roots
        self._folders: dict[tuple[str, ...], list[list[Path]]] = {}

    def find(self, rel_path: str) -> Path | None:
        parts = PurePosixPath(rel_path.replace("\\", "/").lstrip("/")).parts
        if not parts or ".." in parts or "\0" in rel_path:
            return None
        parents, name = parts[:-1], parts[-1]
        if parents not in self._folders:
            self._folders[parents] = self._candidates(parents)
        for folders in self._folders[parents]:
            found = {Path(os.path.realpath(folder / name)) for folder in folders}
            photos = [path for path in found if self._may_read(path)]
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

    def _may_read(self, real_path: Path) -> bool:
        is_inside = inside(real_path, self._roots) is not None
        return is_inside and os.access(real_path, os.R_OK) and real_path.is_file()

    def _candidates(self, parents: tuple[str, ...]) -> list[list[Path]]:
        """Groups of folders that may hold the photo, the closest match first."""
        tails = [parents[start:] for start in range(max(len(parents), 1))]
        children = [child for root in self._roots for child in root.glob("*/")]
        groups = [
            [base.joinpath(*tail) for base in bases]
            for tail in tails
            for bases in (*([root] for root in self._roots), children)
        ]
        groups.append([root for root in self._roots if (root.name,) == parents[-1:]])
        return [list(filter(os.path.isdir, group)) for group in groups]
