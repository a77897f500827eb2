"""Text as people save and type it: from bytes, tidied, folded for comparing, and safe to show."""

import re
import unicodedata
from pathlib import Path

from tokencx_core.errors import InvalidOption

# A list of labels is too short to tell a hundred encodings apart, so only these are considered.
_UNICODE = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]
_CODE_PAGES = ["cp1252", "cp1251", "cp932", "gb18030"]
_ALWAYS_UNICODE = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")  # by their standards


def to_text(data: bytes, path: Path) -> str:
    """Decode the content of a user's file. `path` gives its kind, and its name for errors."""
    import chardet  # it is large, and most processes never read a user's text

    encodings = _UNICODE if path.suffix.lower() in _ALWAYS_UNICODE else _UNICODE + _CODE_PAGES
    encoding = chardet.detect(
        data, max_bytes=len(data) + 1, include_encodings=encodings, no_match_encoding="utf-8"
    )["encoding"]
    try:
        return data.decode(encoding or "utf-8")
    except UnicodeError:
        raise InvalidOption(
            f"{path} is not text, or its encoding is mixed or unknown; save it as UTF-8, which "
            'Excel calls "CSV UTF-8".'
        ) from None


def read_own_text(path: Path) -> str:
    """Read a file that tokencx wrote. Anything but UTF-8 raises a `ValueError`."""
    return path.read_bytes().decode("utf-8-sig")


def tidy(name: str) -> str:
    """Remove invisible characters and extra spaces, and compose accents, which macOS splits."""
    visible = re.sub("[\0\x1a\u200b\ufeff]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def fold(name: str) -> str:
    """Return the one key that `Golf_Ball`, `golf-ball` and `golf ball` share."""
    return tidy(re.sub("[_-]", " ", unicodedata.normalize("NFKC", name))).casefold()


def printable(text: str) -> str:
    """Return valid UTF-8, which a file's name need not be. Other bytes are written as `\\xe9`."""
    # Python holds the bytes that it could not decode as the second range of lone surrogates.
    whole = re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text)
    return whole.encode(errors="surrogateescape").decode(errors="backslashreplace")


def one_line(text: str) -> str:
    """As `printable`, with control characters escaped too, so that a terminal can show it."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in printable(text))
