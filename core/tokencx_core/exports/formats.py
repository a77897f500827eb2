"""The formats of an answer. A new one is one file here and one line in `FORMATS`."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from PIL import Image

from tokencx_core.exports import coco, cvat, label_studio, labelme, sheet
from tokencx_core.exports.sheet_crops import ExemplarCrops
from tokencx_core.regions import Labeled, find_regions
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.schemas.options import ExplainOptions

Export = Callable[[Iterable[Labeled], str], bytes]  # photos and a shape -> one file


@dataclass(frozen=True)
class AnsweredPhoto:
    answer: ExplainAnswer
    preview: Image.Image | None  # the upright photo, small, if it was asked for
    crops: ExemplarCrops | None = None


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
        lambda result, options: sheet.render(
            result.answer, result.preview, options.max_concepts, result.crops
        ),
        needs_preview=True,
        suffix=".png",
    ),
    "label_studio": _labeling("application/json", label_studio.export),
    "coco": _labeling("application/json", coco.export),
    "labelme": _labeling("application/json", labelme.export),
    "cvat": _labeling("application/xml", cvat.export, ".xml"),
}
