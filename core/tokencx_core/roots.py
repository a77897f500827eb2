"""The image roots: the only folders that a caller can make the server read."""

import os
from collections.abc import Sequence
from pathlib import Path

from tokencx_core.errors import InvalidOption

Roots = Sequence[Path] | None  # the folders that may be read; None: any


def inside(path: Path, roots: Roots) -> Path | None:
    """The path with its links and `..` resolved, if that lies under a root."""
    try:
        real = Path(os.path.realpath(path))
    except (ValueError, OSError):  # text that no path can hold
        return None
    return real if roots is None or any(real.is_relative_to(root) for root in roots) else None


def folder_under(roots: Sequence[Path], given: str) -> Path:
    """A folder or a table, named in full or from a root. No error tells what exists elsewhere."""
    if not roots:
        raise InvalidOption("This server reads no folders; set TOKENCX_IMAGE_ROOTS to allow some.")
    found = {real for root in roots if (real := inside(root / given, roots))}
    folders = list(filter(os.path.exists, found))
    if len(folders) > 1:
        raise InvalidOption(f"Several image roots hold {given[:200]!r}; give its full path.")
    if not folders:
        raise InvalidOption(
            f"{given[:200]!r} is not a folder under TOKENCX_IMAGE_ROOTS; name one that is."
        )
    return folders[0]
