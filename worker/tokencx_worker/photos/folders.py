"""Which photos belong to which class, and in what order a build takes them."""

import hashlib
import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.classes import EVERY_CLASS, ClassInfo, ClassList
from tokencx_core.errors import AmbiguousClass, InvalidOption, UnknownClass
from tokencx_core.images import find_photos
from tokencx_core.images.files import is_photo, walk
from tokencx_core.recipes import Scope
from tokencx_core.roots import Roots as Roots
from tokencx_core.roots import inside


@dataclass(frozen=True)
class ClassFolder:
    info: ClassInfo
    path: Path
    listed: list[Path]  # its photos, at any depth

    def photos(self, seed: int) -> list[Path]:
        """Shuffled by the seed and the photos' own names, so that every machine agrees."""

        def key(photo: Path) -> bytes:
            name = photo.relative_to(self.path).as_posix()
            return hashlib.sha256(os.fsencode(f"{seed}/{name}")).digest()

        return sorted(self.listed, key=key)


def class_folders(folder: Path, classes: ClassList, roots: Roots = None) -> list[ClassFolder]:
    """The subfolders that hold photos, by rising class. Each must name one class."""
    found: dict[int, ClassFolder] = {}
    for child in subfolders(folder):
        if not (listed := photos_in(child, roots)):
            continue
        if roots is not None and not inside(child, roots):
            raise InvalidOption(
                f"The folder {child} leads outside TOKENCX_IMAGE_ROOTS; add the one it points into."
            )
        try:
            info = classes.of_folder(child.name)
        except (UnknownClass, AmbiguousClass) as error:
            raise InvalidOption(f"Rename or move the folder {child}. {error.detail}") from None
        if info.class_id in found:
            raise InvalidOption(
                f"The folders {found[info.class_id].path.name!r} and {child.name!r} both name "
                f"class {info.class_id} ({info.label}); merge them."
            )
        found[info.class_id] = ClassFolder(info, child, listed)
    if not found:
        raise InvalidOption(
            f"{folder} holds no class folder with photos. Give each class a folder of its own, "
            f"named by its index or label, such as 0 or {classes[0].label!r}."
        )
    return [found[class_id] for class_id in sorted(found)]


def whole_folder(folder: Path, roots: Roots = None) -> ClassFolder:
    """All the photos as one class, whatever their folders are called."""
    if not (listed := photos_in(folder, roots)):
        raise InvalidOption(f"{folder} holds no photos; name a folder that does.")
    return ClassFolder(EVERY_CLASS, folder, listed)


def scoped_folders(
    folder: Path, classes: ClassList, scope: Scope | None, roots: Roots = None
) -> list[ClassFolder]:
    """For PLACE. With no scope given, class folders if any folder is named after a class."""
    if scope == "classes":
        return class_folders(folder, classes, roots)
    if scope == "all" or not _names_a_class(folder, classes):
        return [whole_folder(folder, roots)]
    try:
        return class_folders(folder, classes, roots)
    except InvalidOption as error:
        raise InvalidOption(f"{error.detail} To ignore the folders, use --scope all.") from None


def _names_a_class(folder: Path, classes: ClassList) -> bool:
    for child in subfolders(folder):
        with suppress(UnknownClass):
            with suppress(AmbiguousClass):
                classes.of_folder(child.name)
            return True
    return False


def listing_digest(folders: list[ClassFolder]) -> str:
    """Changes when a photo is added, removed, renamed or resized, so that a build starts anew."""
    digest = hashlib.sha256()
    for folder in folders:
        for photo in folder.listed:
            size = photo.stat().st_size if photo.exists() else -1
            name = photo.relative_to(folder.path.parent).as_posix()
            digest.update(os.fsencode(f"{name}\0{size}\0"))
    return digest.hexdigest()


def subfolders(folder: Path) -> list[Path]:
    try:
        children = sorted(child for child in folder.iterdir() if child.is_dir())
    except OSError as error:
        raise InvalidOption(f"The folder {folder} cannot be read: {error.strerror}.") from None
    return [child for child in children if not child.name.startswith((".", "__MACOSX"))]


def photos_in(folder: Path, roots: Roots) -> list[Path]:
    if roots is None:
        return find_photos(folder)
    if not inside(folder, roots):
        return [folder]
    return list(filter(is_photo, walk(folder, lambda *_: None, roots)))
