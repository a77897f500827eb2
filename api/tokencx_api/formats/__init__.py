"""The formats of an answer. A new one is one file here and one line in `FORMATS`."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tokencx_api.explainer import Result
from tokencx_api.formats import sheet
from tokencx_core.errors import InvalidOption


@dataclass(frozen=True)
class Format:
    media_type: str
    render: Callable[[Result], bytes]
    needs_preview: bool = False


FORMATS = {
    "json": Format("application/json", lambda result: result.answer.model_dump_json().encode()),
    "png": Format("image/png", sheet.render, needs_preview=True),
}


def choose_format(name: str | None, accept: str) -> Format:
    """The named format, else the one that the `Accept` header likes best, else the first."""
    if name is None:
        return max(FORMATS.values(), key=lambda option: _quality(option.media_type, accept))
    if name.lower() not in FORMATS:
        raise InvalidOption(f"There is no format {name[:80]!r}; use {' or '.join(FORMATS)}.")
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
