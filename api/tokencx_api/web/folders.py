"""Lists the folders and tables under the image roots, for the page's fields to complete."""

import os
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import islice
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query

from tokencx_api.routes import TheService
from tokencx_core.errors import BucketUnreachable
from tokencx_core.roots import inside, places_under
from tokencx_core.storage.buckets import BucketPath

_MOST_READ, _MOST_LISTED = 5000, 200  # entries of a folder, which may hold a million photos
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet")

router = APIRouter(include_in_schema=False)


@router.get("/web/folders")
def folders(
    service: TheService, under: Annotated[str, Query(max_length=4096)] = ""
) -> dict[str, list[str]]:
    """Return the names of the folders and tables in the folder `under` of any image root."""
    roots = service.settings.image_roots
    parents = places_under(roots, under)
    names = {entry.name for parent in parents for entry in _listed(parent) if inside(entry, roots)}
    return {"names": sorted(filter(str.isprintable, names))[:_MOST_LISTED]}


def _listed(parent: Path) -> Iterator[Path]:
    with suppress(OSError, BucketUnreachable), _scanned(parent) as entries:
        for entry in islice(entries, _MOST_READ):
            is_wanted = entry.is_dir() or entry.name.lower().endswith(_TABLES)
            if is_wanted and not entry.name.startswith("."):
                yield parent / entry.name


def _scanned(parent: Path) -> AbstractContextManager[Iterable[Path | os.DirEntry[str]]]:
    return nullcontext(parent.iterdir()) if isinstance(parent, BucketPath) else os.scandir(parent)
