"""The guard of output folders: a command replaces only files that the same command wrote."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import BaseModel

from tokencx_core.errors import InvalidOption, TokencxError, option
from tokencx_core.storage.buckets import local_path
from tokencx_core.writes import write_atomically, writing

MANIFEST = ".tokencx-output"

# Folders from before the manifest are recognized by a JSON file and some of its keys.
_EARLIER_FOLDERS = (
    ("audit", "audit.json", {"suspects", "bank_sha256"}),
    ("repair", "results.json", {"new_model", "new_fingerprint"}),
    ("concept_test", "results.json", {"random_concept", "fingerprint"}),
    ("evaluate", "run.json", {"format_version", "fingerprint"}),
    ("evaluate", "run.json", {"format_version", "setup", "records"}),
)


class _Manifest(BaseModel):
    format_version: int = 1
    writers: dict[str, str] = {}  # from a file's or subfolder's name to the command that wrote it


@contextmanager
def output_folder(
    folder: Path, writer: str, names: Iterable[str], *, asked_by: str = "out", is_own: bool = False
) -> Iterator[None]:
    """Reserve files in a folder for one command. Enter it before the work starts.

    The folder is created. A hidden manifest in it records which command wrote which file.

    Args:
        folder: The output folder.
        writer: The command, such as "audit". It may replace the files of its own earlier runs.
        names: The files and subfolders that it may write.
        asked_by: The option that named the folder.
        is_own: The caller has checked that the files which the manifest lacks may be replaced.

    Raises:
        InvalidOption: One of the files exists, and someone else wrote it.
    """
    local_path(asked_by, folder)
    if os.path.lexists(folder) and not folder.is_dir():
        raise InvalidOption(f"{option(asked_by)} {folder} is a file; name a folder.")
    writers, names = _read(folder), list(names)
    is_own = is_own or (writer not in writers.values() and _is_earlier_folder(folder, writer))
    for name in names:
        if os.path.lexists(folder / name) and writers.get(name, is_own and writer) != writer:
            whose = f"from the {writers[name]} task" if name in writers else "that it did not write"
            raise InvalidOption(
                f"{folder} holds a file {name} {whose}, and tokencx will not replace it; move "
                f"that file, or give {option(asked_by)} another folder."
            )
    is_new = not folder.exists()
    _write(folder, writers | dict.fromkeys(names, writer))
    try:
        yield
    finally:
        # A file that was never written stays free, since the user may create one of that name.
        with suppress(OSError, TokencxError):
            reserved = _read(folder) | dict.fromkeys(names, writer)  # an inner guard may have ended
            kept = {name: its for name, its in reserved.items() if (folder / name).exists()}
            _write(folder, kept if any(path.name != MANIFEST for path in folder.iterdir()) else {})
            if is_new and not any(folder.iterdir()):
                folder.rmdir()


def written_by(folder: Path, writer: str) -> list[str]:
    """Return the names of the files and subfolders that `writer` has reserved in a folder."""
    return [name for name, its_writer in _read(folder).items() if its_writer == writer]


def _read(folder: Path) -> dict[str, str]:
    with suppress(OSError, ValueError):
        return _Manifest.model_validate_json((folder / MANIFEST).read_bytes()).writers
    return {}


def _write(folder: Path, writers: dict[str, str]) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        if writers:
            manifest = _Manifest(writers=writers).model_dump_json(indent=2)
            write_atomically(folder / MANIFEST, manifest.encode())
        else:
            (folder / MANIFEST).unlink(missing_ok=True)


def _is_earlier_folder(folder: Path, writer: str) -> bool:
    for its_writer, name, keys in _EARLIER_FOLDERS:
        with suppress(OSError, ValueError, TypeError):
            if its_writer == writer and keys <= set(json.loads((folder / name).read_bytes())):
                return True
    return False
