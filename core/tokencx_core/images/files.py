"""Photos on disk."""

import os
from pathlib import Path

from tokencx_core.errors import NotFound, TokencxError, TooLarge
from tokencx_core.images.decoding import Photo, decode

PHOTO_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".mpo", ".png", ".apng", ".webp", ".gif", ".bmp"),
    *(".tif", ".tiff", ".avif", ".heic", ".heif", ".hif"),
}


def read_photo(
    path: Path, *, max_pixels: int, max_bytes: int, at_least: int | None = None
) -> Photo:
    """Read a file and `decode` it."""
    data = b""
    try:
        with path.open("rb") as file:
            size = os.fstat(file.fileno()).st_size  # 0 for a pipe
            if size <= max_bytes:
                data = file.read(size or max_bytes + 1)
    except OSError as error:
        raise _unreadable(path, error) from error
    if max(size, len(data)) > max_bytes:
        raise TooLarge(
            f"The file is over the limit of {max_bytes:,} bytes; "
            "save it smaller or raise TOKENCX_MAX_IMAGE_BYTES."
        )
    return decode(data, max_pixels=max_pixels, at_least=at_least)


def find_photos(folder: Path) -> list[Path]:
    """The files with a photo's suffix, at any depth, sorted. Links are followed, loops are not."""
    return sorted(_photos_under(folder, frozenset()))


def _photos_under(folder: Path, ancestors: frozenset[Path]) -> list[Path]:
    try:
        entries = list(os.scandir(folder))
    except OSError as error:
        raise _unreadable(folder, error) from error
    real = folder.resolve()
    ancestors |= {real, *real.parents}
    photos = []
    for entry in entries:
        path = folder / entry.name
        if entry.name.startswith(".") or entry.name in ("__MACOSX", "@eaDir", "lost+found"):
            continue
        if path.is_dir():
            if path.resolve() not in ancestors:
                photos += _photos_under(path, ancestors)
        elif path.suffix.lower() in PHOTO_SUFFIXES and (path.is_file() or not path.exists()):
            photos.append(path)  # a broken link too, so that reading reports it
    return photos


def _unreadable(path: Path, error: OSError) -> TokencxError:
    return NotFound(f"Cannot read {str(path)!r}: {error.strerror or error}.")
