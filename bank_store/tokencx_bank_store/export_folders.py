"""The folder of an export, on disk or in a bucket: files, and a manifest with their checksums."""

import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field

from tokencx_bank_store.checksums import sha256_of
from tokencx_core.catalog import NAME_PATTERN
from tokencx_core.errors import InvalidOption, NotAnImage, TooLarge
from tokencx_core.images.files import is_file, read_file
from tokencx_core.images.prefetch import each_of
from tokencx_core.storage.buckets import BucketPath
from tokencx_core.text import to_text
from tokencx_core.writes import writing

MANIFEST = "tokencx-export.json"
_MOST_MANIFEST_BYTES = 64 * 2**20

_Name = Annotated[str, Field(pattern=f"^{NAME_PATTERN}$")]
# No part starts with a dot, so a file cannot lie outside the export's folder.
_File = Annotated[str, Field(pattern=r"^([\w-][\w.-]*/)*[\w-][\w.-]*$")]


class Manifest(BaseModel):
    """What an export holds.

    Attributes:
        kind: Whether it is one bank, or a model with all its banks.
        model: The model's name.
        identity: The checksum of the bank, or the digest of the model.
        banks: The banks' names.
        active: The bank that was active.
        files: The SHA-256 of each file, by its path below the export's folder.
    """

    format_version: Literal[1] = 1
    kind: Literal["bank", "model"]
    model: _Name
    identity: str
    banks: list[_Name]
    active: _Name | None = None
    files: dict[_File, str] = {}


def read_manifest(folder: Path) -> Manifest | None:
    """Return the folder's manifest, or None if it is no export."""
    if not is_file(file := folder / MANIFEST):
        return None
    try:
        return Manifest.model_validate_json(to_text(read_file(file, _MOST_MANIFEST_BYTES), file))
    except (ValueError, NotAnImage, TooLarge):
        raise InvalidOption(
            f"{file} is damaged, or needs a newer tokencx; export it again, or upgrade."
        ) from None


def write_export(folder: Path, manifest: Manifest, files: Mapping[str, Path]) -> None:
    """Copy the files into a folder that is empty, or holds an export of the same bank or model.

    The manifest goes first. An interrupted export thus fails its checksums, and can be repeated.
    """
    earlier = read_manifest(folder)
    is_repeat = earlier and (earlier.kind, earlier.identity) == (manifest.kind, manifest.identity)
    if not is_repeat and folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InvalidOption(f"{folder} is in use, and nothing is replaced; name a new folder.")
    with tempfile.TemporaryDirectory() as scratch:
        digests = {name: sha256_of(file) for name, file in files.items()}
        listed = Manifest.model_validate(manifest.model_dump() | {"files": digests})
        Path(scratch, MANIFEST).write_text(listed.model_dump_json(indent=2), "utf-8")
        _put(Path(scratch, MANIFEST), folder / MANIFEST)
    sources = {folder / name: file for name, file in files.items()}
    _for_each(lambda target: _put(sources[target], target), [*sources])


@contextmanager
def fetched(folder: Path, files: Mapping[str, str | None], home: Path) -> Iterator[Path]:
    """Yield a temporary copy of some files of a folder, checked against their checksums if any."""
    with writing(home):
        home.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".import-", dir=home)  # weights are large
    with scratch:
        copy, names = Path(scratch.name, folder.name), {folder / name: name for name in files}

        def fetch(source: Path) -> None:
            target, digest = copy / names[source], files[names[source]]
            with writing(home):
                target.parent.mkdir(parents=True, exist_ok=True)
            try:
                if isinstance(source, BucketPath):
                    source.download(target)
                else:
                    shutil.copyfile(source, target)
            except FileNotFoundError:
                raise InvalidOption(f"{source} is missing; repeat the export.") from None
            if digest and sha256_of(target) != digest:
                raise InvalidOption(f"{source} does not match its checksum; repeat the export.")

        _for_each(fetch, [*names])
        yield copy


def _put(file: Path, target: Path) -> None:
    if isinstance(target, BucketPath):
        target.upload(file)
        return
    with writing(target.parent):
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(file, target)


def _for_each(call: Callable[[Path], None], paths: Sequence[Path]) -> None:
    for _ in each_of(call, paths):
        pass
