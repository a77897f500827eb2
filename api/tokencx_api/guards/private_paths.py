"""Hides the server's own folders from callers who have no admin key."""

import re
from typing import Any, TypeVar

from tokencx_core.settings import Settings

T = TypeVar("T")


def without_paths(value: T, settings: Settings) -> T:
    """Return a text, or lists and mappings of texts, without the server's folders.

    A path under an image root becomes relative to that root, as a caller would name it. A path
    under the home starts with `$TOKENCX_HOME`.
    """
    folders = [str(folder) for folder in (settings.home, *settings.image_roots) if folder.name]
    choices = "|".join(map(re.escape, sorted(folders, key=len, reverse=True)))
    pattern = rf"(?<![\w/.+])({choices})(?:(/)|(?![\w-]|\.\w))"

    def shorter(found: re.Match[str]) -> str:
        if found[1] == str(settings.home):
            return f"$TOKENCX_HOME{found[2] or ''}"
        return "" if found[2] else "."

    def hidden(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: hidden(item) for key, item in part.items()}
        if isinstance(part, list):
            return [hidden(item) for item in part]
        has_folder = isinstance(part, str) and any(folder in part for folder in folders)
        return re.sub(pattern, shorter, part) if has_folder else part

    result: T = hidden(value)
    return result
