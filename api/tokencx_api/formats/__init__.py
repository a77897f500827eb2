"""The formats of an answer. A new one is one file here and one line in `FORMATS`."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tokencx_api.formats import coco, cvat, label_studio, labelme, sheet
from tokencx_api.service import AnsweredPhoto
from tokencx_core.errors import InvalidOption
from tokencx_core.regions import Labeled, find_regions
from tokencx_core.schemas import ExplainOptions

Export = Callable[[Iterable[Labeled], str], bytes]  # photos and a shape -> one file


@dataclass(frozen=True)
class Format:
    media_type: str
    render: Callable[[AnsweredPhoto, ExplainOptions], bytes]
    needs_preview: bool = False
    export: Export | None = None  # for a labeling tool
    suffix: str = ".json"


def _labeling(media_type: str, export: Export, suffix: str = ".json") -> Format:
    def render(result: AnsweredPhoto, options: ExplainOptions) -> bytes:
        photo = Labeled(options.file_name, result.answer, find_regions(result.answer, options))
        return export([photo], options.shape)

    return Format(media_type, render, export=export, suffix=suffix)


FORMATS = {
    "json": Format("application/json", lambda result, _: result.answer.model_dump_json().encode()),
    "png": Format(
        "image/png",
        lambda result, options: sheet.render(result.answer, result.preview, options.max_concepts),
        needs_preview=True,
        suffix=".png",
    ),
    "label_studio": _labeling("application/json", label_studio.export),
    "coco": _labeling("application/json", coco.export),
    "labelme": _labeling("application/json", labelme.export),
    "cvat": _labeling("application/xml", cvat.export, ".xml"),
}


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
