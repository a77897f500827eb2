"""Which photos belong to which class, and in what order a build takes them."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.classes import ClassInfo, ClassList
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass
from tokencx_core.images import find_photos
from tokencx_core.roots import inside, photos_under

Roots = tuple[Path, ...] | None  # the folders that may be read; None: any


@dataclass(frozen=True)
class ClassFolder:
    info: ClassInfo
    path: Path
    roots: Roots = None

    def photos(self, seed: int) -> list[Path]:
        """Shuffled by the seed and the photos' own names, so that every machine agrees."""

        def key(photo: Path) -> bytes:
            name = photo.relative_to(self.path).as_posix()
            return hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()

        return sorted(_photos(self.path, self.roots), key=key)


def class_folders(folder: Path, classes: ClassList, roots: Roots = None) -> list[ClassFolder]:
    """The subfolders that hold photos, by rising class. Each must name one class."""
    try:
        children = sorted(child for child in folder.iterdir() if child.is_dir())
    except OSError as error:
        raise InvalidOption(f"The folder {folder} cannot be read: {error.strerror}.") from None
    found: dict[int, ClassFolder] = {}
    for child in children:
        if child.name.startswith((".", "__MACOSX")) or not _photos(child, roots):
            continue
        if roots is not None and not inside(child, roots):
            raise InvalidOption(
                f"The folder {child} leads outside TOKENCX_IMAGE_ROOTS; add the one it points into."
            )
        try:
            info = classes.resolve(child.name)
        except (UnknownClass, AmbiguousClass) as error:
            raise InvalidOption(f"Rename or move the folder {child}. {error.detail}") from None
        if info.class_id in found:
            raise InvalidOption(
                f"The folders {found[info.class_id].path.name!r} and {child.name!r} both name "
                f"class {info.class_id} ({info.label}); merge them."
            )
        found[info.class_id] = ClassFolder(info, child, roots)
    if not found:
        raise InvalidOption(
            f"{folder} holds no class folder with photos. Give each class a folder of its own, "
            "named by synset, index or label, such as n01440764, 0 or tench."
        )
    return [found[class_id] for class_id in sorted(found)]


def listing_digest(folders: list[ClassFolder]) -> str:
    """Changes when a photo is added, removed, renamed or resized, so that a build starts anew."""
    digest = hashlib.sha256()
    for folder in folders:
        for photo in _photos(folder.path, folder.roots):
            size = photo.stat().st_size if photo.exists() else -1
            name = photo.relative_to(folder.path.parent).as_posix()
            digest.update(os.fsencode(f"{name}\0{size}\0"))
    return digest.hexdigest()


def _photos(folder: Path, roots: Roots) -> list[Path]:
    return find_photos(folder) if roots is None else list(photos_under(folder, roots))
