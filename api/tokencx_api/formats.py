"""Chooses the format of an answer from a request's `format` option and `Accept` header."""

import re

from tokencx_core.errors import InvalidOption
from tokencx_core.exports.formats import FORMATS, Format


def choose_format(name: str | None, accept: str) -> Format:
    """The named format, else the one that the `Accept` header likes best, else the first."""
    if name is None:
        general = [option for option in FORMATS.values() if option.export is None]
        return max(general, key=lambda option: _quality(option.media_type, accept))
    if name.lower() not in FORMATS:
        raise InvalidOption(f"There is no format {name[:80]!r}; use {', '.join(FORMATS)}.")
    return FORMATS[name.lower()]


def _quality(media_type: str, accept: str) -> tuple[float, bool]:
    """The `q` of the closest range that fits, and whether that range is more than `*/*`."""
    ranges = {}
    for entry in accept.lower().split(","):
        quality = re.search(r";\s*q=([01](\.[0-9]*)?)", entry)
        ranges[entry.partition(";")[0].strip()] = float(quality[1]) if quality else 1.0
    for pattern in (media_type, media_type.partition("/")[0] + "/*", "*/*"):
        if pattern in ranges:
            return ranges[pattern], pattern != "*/*" and ranges[pattern] > 0
    return 0.0, False
