"""Text as people save and type it: from bytes, tidied, folded for comparing, and safe to show."""

import logging
import re
import unicodedata
from pathlib import Path

import charset_normalizer

from tokencx_core.errors import InvalidOption

log = logging.getLogger(__name__)

# A list of labels is too short to tell a hundred encodings apart, so only these are considered.
_UNICODE = ["ascii", "utf_8", "utf_16", "utf_32"]
_OTHERS = ["utf_16_le", "cp1252", "cp1251", "cp932", "gb2312"]
_ALWAYS_UNICODE = (".json", ".jsonl", ".ndjson", ".yaml", ".yml")  # by their standards
_CURE = 'save it as "UTF-8 with BOM", which Excel calls "CSV UTF-8"'


def to_text(data: bytes, path: Path) -> str:
    """The content of a user's file."""
    encodings = _UNICODE if path.suffix.lower() in _ALWAYS_UNICODE else _UNICODE + _OTHERS
    match = charset_normalizer.from_bytes(data, cp_isolation=encodings).best()
    if match is None:
        raise InvalidOption(f"{path} is not text, or its encoding is mixed or unknown; {_CURE}.")
    if match.encoding != "utf_8" and not match.bom and not str(match).isascii():
        word = re.findall(r"\w*[^\0-\x7f]\w*", str(match))[0][:40]
        log.warning(f"{path} was read as {match.encoding}. If {word!r} is garbled, {_CURE}.")
    return str(match)


def read_own_text(path: Path) -> str:
    """A file that tokencx wrote and may write again. Anything but UTF-8 is a `ValueError`."""
    return path.read_bytes().decode("utf-8-sig")


def tidy(name: str) -> str:
    """Without what cannot be seen. macOS stores a name's accents apart from their letters."""
    visible = re.sub("[\0\x1a\u200b\ufeff]", "", name)
    return " ".join(unicodedata.normalize("NFC", visible).split())


def fold(name: str) -> str:
    """What the spellings of one name share: `Golf_Ball`, `golf-ball` and `golf ball`."""
    return tidy(re.sub("[_-]", " ", name)).casefold()


def printable(text: str) -> str:
    """Valid UTF-8, which a file's name need not be. Its other bytes read `\\xe9`, so stay apart."""
    # Python holds the bytes that it could not decode as the second range of lone surrogates.
    whole = re.sub("[\ud800-\udc7f\udd00-\udfff]", "?", text)
    return whole.encode(errors="surrogateescape").decode(errors="backslashreplace")


def one_line(text: str) -> str:
    """For a terminal: control characters are escaped too, because a file's name may hold any."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in printable(text))
