"""Hides the server's own folders from callers who have no admin key."""

import re
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from tokencx_core.settings import Settings

T = TypeVar("T")


def without_paths(value: T, settings: Settings) -> T:
    """Return a text, or lists and mappings of texts, without the server's folders.

    A path under an image root becomes relative to that root, as a caller would name it. A path
    under the home starts with `$TOKENCX_HOME`.
    """
    pattern, home = _pattern((settings.home, *settings.image_roots)), str(settings.home)

    def shorter(found: re.Match[str]) -> str:
        if found[1] == home:
            return f"$TOKENCX_HOME{found[2] or ''}"
        return "" if found[2] else "."

    def hidden(part: Any) -> Any:
        if isinstance(part, dict):
            return {key: hidden(item) for key, item in part.items()}
        if isinstance(part, list):
            return [hidden(item) for item in part]
        return pattern.sub(shorter, part) if isinstance(part, str) else part

    result: T = hidden(value)
    return result


@cache
def _pattern(folders: tuple[Path, ...]) -> re.Pattern[str]:
    names = sorted((str(folder) for folder in folders if folder.name), key=len, reverse=True)
    return re.compile(rf"(?<![\w/.+])({'|'.join(map(re.escape, names))})(?:(/)|(?![\w-]|\.\w))")
