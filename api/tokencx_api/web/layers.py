"""Draws the layers over the photo of an answer that the page holds, as the PNG sheet does."""

import asyncio
import io
from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from tokencx_api.uploads import read_body
from tokencx_api.web.regions import answer_in
from tokencx_core.errors import NotFound
from tokencx_core.exports import overlays, pictures
from tokencx_core.summaries import Group, group_concepts

router = APIRouter(include_in_schema=False)


class LayerQuery(BaseModel):
    model_config = ConfigDict(extra="forbid")

    show: Literal["overview", "saliency", "group", "concept", "saved"] = "overview"
    index: int = Field(0, ge=0)  # into `groups` or `saved_concepts`, or a concept's id
    side: int = Field(640, ge=64, le=1280)  # the longer one, in pixels


@router.post("/web/layer")
async def layer(request: Request, query: Annotated[LayerQuery, Query()]) -> Response:
    """Return a transparent PNG of the first explanation, to be stretched over the whole photo."""
    png = await asyncio.to_thread(_draw, await read_body(request), query)
    return Response(png, media_type="image/png")


def _draw(body: bytes, query: LayerQuery) -> bytes:
    answer = answer_in(body)
    found = answer.explanations[0]
    size = pictures.fit(answer.image.width, answer.image.height, query.side)
    groups, saved = group_concepts(found), answer.saved_concepts
    alone = {concept.id: concept for concept in found.concepts}.get(query.index)
    if query.show == "overview":
        drawn = overlays.overview_layer(answer, found, size)
    elif query.show == "saliency":
        drawn = overlays.map_layer(answer, found.saliency, size, stretch=True)
    elif query.show == "group" and query.index < len(groups):
        drawn = overlays.group_layer(answer, found, groups[query.index], size)
    elif query.show == "concept" and alone:
        group = Group("", None, (alone.id,), None, alone.share, None, faint=False)
        drawn = overlays.group_layer(answer, found, group, size)
    elif query.show == "saved" and query.index < len(saved):
        drawn = overlays.map_layer(answer, saved[query.index].heatmap, size, stretch=False)
    else:
        raise NotFound(f"The answer has no {query.show} layer {query.index}.")
    buffer = io.BytesIO()
    drawn.save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
