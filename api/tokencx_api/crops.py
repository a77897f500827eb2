"""Pictures made from photos on request, and where an exemplar's photo is."""

import math
import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path, PurePosixPath

from tokencx_bank_store.crops import patch_box, small_jpeg
from tokencx_core import images
from tokencx_core.catalog import ModelSpec
from tokencx_core.errors import NotFound
from tokencx_core.images.files import read_file
from tokencx_core.roots import inside


def shrinking(data: bytes, side: int, max_pixels: int) -> tuple[int, partial[bytes]]:
    """The memory that it takes to make a small, upright JPEG of a photo, and the work itself."""
    header = images.probe(data, max_pixels=max_pixels, at_least=side)
    return header.decode_bytes, partial(_shrink, data, side, max_pixels)


def _shrink(data: bytes, side: int, max_pixels: int) -> bytes:
    return small_jpeg(images.decode(data, max_pixels=max_pixels, at_least=side).image, side)


def check_proportions(found: images.Header, size: tuple[int, int] | None) -> None:
    """The file may be a resized copy of the photo of `size`, but not another photo."""
    if size and not math.isclose(found.width / found.height, size[0] / size[1], rel_tol=0.02):
        raise NotFound(
            f"The file of that name is {found.width} x {found.height}, but the bank was built on "
            f"a photo of {size[0]} x {size[1]}; point TOKENCX_IMAGE_ROOTS at the bank's photos."
        )


def cut_crop(data: bytes, patch_id: int, spec: ModelSpec, max_pixels: int) -> bytes:
    """A JPEG of the patch's box."""
    image = images.decode(data, max_pixels=max_pixels).image
    crop = image.crop(patch_box(patch_id, spec, *image.size))
    return small_jpeg(crop, max(crop.size), quality=92)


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
