"""The regions of an answer that the page holds, so that its threshold needs no model."""

import asyncio
from typing import Any

import numpy as np
from fastapi import APIRouter, Request
from pydantic import ValidationError

from tokencx_api.uploads import read_body
from tokencx_core.errors import MalformedRequest, spell
from tokencx_core.regions import Region, find_regions, outlines, why_not_drawn
from tokencx_core.regions.finding import default_threshold
from tokencx_core.schemas.answer import ExplainAnswer, ImageSize
from tokencx_core.schemas.options import MAX_CLASSES, RegionOptions

_LONGEST_SIDE = 2048  # a larger photo's regions are found at this size, and scaled up
_MOST_MAPS, _MOST_CELLS_A_SIDE = 1024, 1024

router = APIRouter(include_in_schema=False)


@router.post("/web/regions")
async def regions(request: Request) -> dict[str, Any]:
    options = RegionOptions.parse(request.query_params)
    return await asyncio.to_thread(_preview, await read_body(request), options)


def _preview(body: bytes, options: RegionOptions) -> dict[str, Any]:
    answer = answer_in(body)
    full = np.array([answer.image.width, answer.image.height])
    width, height = np.ceil(full * min(1, _LONGEST_SIDE / full.max())).astype(int).tolist()
    scale = full / (width, height)
    view = np.minimum(answer.view / np.tile(scale, 2), (width, height) * 2)
    small = {"image": ImageSize(width=width, height=height), "view": tuple(view.tolist())}
    return {
        "threshold": options.threshold or default_threshold(answer.explanations[0], options),
        "left_out": [
            spell(f"{found.label} gets no region, since {why}.", "http")
            for found in answer.explanations
            if (why := why_not_drawn(found, answer, options))
        ],
        "regions": [
            _drawn(r, scale) for r in find_regions(answer.model_copy(update=small), options)
        ],
    }


def answer_in(body: bytes) -> ExplainAnswer:
    refusal = MalformedRequest("The body must be an answer of POST /explain, unchanged.")
    try:
        answer = ExplainAnswer.model_validate_json(body)
    except ValidationError:
        raise refusal from None
    x0, y0, x1, y1 = answer.view
    maps = [saved.heatmap for saved in answer.saved_concepts]
    is_sound = 1 <= len(answer.explanations) <= MAX_CLASSES
    for found in answer.explanations:
        own = [found.saliency, *(concept.heatmap for concept in found.concepts)]
        is_sound &= len({(len(rows), len(row)) for rows in own for row in rows}) == 1
        maps += own
    is_sound &= 0 <= x0 < x1 <= answer.image.width < 2**31
    is_sound &= 0 <= y0 < y1 <= answer.image.height < 2**31
    if not (is_sound and len(maps) <= _MOST_MAPS and all(map(_is_grid, maps))):
        raise refusal
    return answer


def _is_grid(rows: list[list[float]]) -> bool:
    sides = [len(rows), *{len(row) for row in rows}]
    return len(sides) == 2 and all(0 < side <= _MOST_CELLS_A_SIDE for side in sides)


def _drawn(region: Region, scale: Any) -> dict[str, Any]:
    def points(corners: Any) -> Any:
        return (corners * scale).round().astype(int).tolist()

    mask = region.mask
    rings = outlines.rings(mask.rows, mask.starts, mask.ends, np.arange(len(mask.rows)))
    first, second = points(np.reshape(mask.box, (2, 2)))
    return {
        "label": region.label,
        "class_id": region.explanation and region.explanation.class_id,
        "concept": region.concept and region.concept.id,
        "box": [*first, *second],
        "area": round(mask.area * float(scale.prod())),
        "polygons": [points(polygon) for polygon in mask.polygons()],
        "path": "".join(f"M{' '.join(f'{x},{y}' for x, y in points(ring))}Z" for ring in rings),
    }
