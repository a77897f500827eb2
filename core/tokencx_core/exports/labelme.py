"""A LabelMe file, which holds one photo."""

import base64
import io
import json
from collections.abc import Iterable, Iterator
from typing import Any

from PIL import Image

from tokencx_core.regions import Labeled, Mask, Region

# LabelMe puts its version first when it saves, so a file that starts like this is uncorrected.
UNCORRECTED_START = b'{"createdBy":"tokencx"'


def export(photos: Iterable[Labeled], shape: str) -> bytes:
    (photo,) = photos
    shapes = [
        {
            "label": region.label,
            "group_id": group,
            "description": _description(region),
            "flags": {},
            **geometry,
        }
        for group, region in enumerate(photo.regions, start=1)
        for geometry in _shapes(region.mask, shape)
    ]
    document: dict[str, Any] = {
        "createdBy": "tokencx",
        "version": "6.0.0",
        "flags": {},
        "shapes": shapes,
        "imagePath": photo.name,
        "imageData": None,
        "imageHeight": photo.answer.image.height,
        "imageWidth": photo.answer.image.width,
    }
    return json.dumps(document, separators=(",", ":")).encode()


def _description(region: Region) -> str:
    found = region.explanation
    if found is None:
        return f"score {region.confidence:.3f}"
    if found.probability is None and found.logit is not None:
        return f"output {found.logit:g}"
    return f"{'strength' if found.probability is None else 'probability'} {region.confidence:.3f}"


def _shapes(mask: Mask, shape: str) -> Iterator[dict[str, Any]]:
    x0, y0, x1, y1 = mask.box
    if shape == "box":
        yield {"shape_type": "rectangle", "points": [[x0, y0], [x1, y1]], "mask": None}
    elif shape == "polygon":
        for polygon in mask.polygons():
            yield {"shape_type": "polygon", "points": polygon.tolist(), "mask": None}
    else:
        png = io.BytesIO()
        Image.fromarray(mask.cropped().to_array()).save(png, "PNG")
        encoded = base64.b64encode(png.getvalue()).decode()
        yield {"shape_type": "mask", "points": [[x0, y0], [x1 - 1, y1 - 1]], "mask": encoded}
