"""The image roots: the only folders and bucket prefixes that a caller can make the server read."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokencx_core.errors import InvalidOption
from tokencx_core.storage.buckets import BucketPath, as_path

Roots = Sequence[Path] | None  # the folders that may be read; None: any


def inside(path: Path, roots: Roots) -> Path | None:
    """The path with its links and `..` resolved, if that lies under a root."""
    if isinstance(path, BucketPath):
        url = path.resolve()
        is_allowed = roots is None or any(url.parts[: len(r.parts)] == r.parts for r in roots)
        return url if url.is_plain and is_allowed else None
    try:
        real = Path(os.path.realpath(path))
    except (ValueError, OSError):  # text that no path can hold
        return None
    return real if roots is None or any(real.is_relative_to(root) for root in roots) else None


def exists(path: Path) -> bool:
    """As `Path.exists`, which would raise where access to a local folder is denied."""
    return path.exists() if isinstance(path, BucketPath) else os.path.exists(path)  # noqa: PTH110


def places_under(roots: Sequence[Path], given: str) -> set[Path]:
    """Return each allowed place that a full path, a URL, or a path from a root can mean."""
    path = as_path(given)
    is_full = isinstance(path, BucketPath) or path.anchor
    meant = [path] if is_full else [root / path for root in roots]
    return {real for place in meant if (real := inside(place, roots))}


def folder_under(roots: Sequence[Path], given: str) -> Path:
    """A folder or a table, named in full or from a root. No error tells what exists elsewhere."""
    if not roots:
        raise InvalidOption("This server reads no folders; set TOKENCX_IMAGE_ROOTS to allow some.")
    folders = list(filter(exists, places_under(roots, given)))
    if len(folders) > 1:
        raise InvalidOption(f"Several image roots hold {given[:200]!r}; give its full path.")
    if not folders:
        raise InvalidOption(
            f"{given[:200]!r} is not a folder under TOKENCX_IMAGE_ROOTS; name one that is."
        )
    return folders[0]
