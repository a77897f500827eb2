"""A COCO instances file."""

import json
from collections.abc import Iterable
from typing import Any

from tokencx_core import VERSION
from tokencx_core.regions import Labeled, Mask, is_for_all


def export(photos: Iterable[Labeled], shape: str) -> bytes:
    images: list[dict[str, Any]] = []
    annotations: list[dict[str, Any]] = []
    categories: dict[str, dict[str, Any]] = {}
    for image_id, photo in enumerate(photos, start=1):
        images.append({"id": image_id, "file_name": photo.name, **dict(photo.answer.image)})
        for region in photo.regions:
            of_class = region.explanation if region.concept else None
            parent = of_class.label if of_class and not is_for_all(of_class) else ""
            category = {"id": len(categories) + 1, "name": region.label, "supercategory": parent}
            annotations.append(
                {
                    "id": len(annotations) + 1,
                    "image_id": image_id,
                    "category_id": categories.setdefault(region.label, category)["id"],
                    "iscrowd": 0,
                    "score": region.confidence,
                    "attributes": region.facts,
                    **_geometry(region.mask, shape),
                }
            )
    document = {
        "info": {"description": "Model-labelled by tokencx", "version": VERSION},
        "licenses": [],
        "images": images,
        "categories": list(categories.values()),
        "annotations": annotations,
    }
    return json.dumps(document, separators=(",", ":")).encode()


def _geometry(mask: Mask, shape: str) -> dict[str, Any]:
    x0, y0, x1, y1 = mask.box
    segmentation: object = []
    if shape == "mask":
        segmentation = {"size": [mask.height, mask.width], "counts": mask.column_counts().tolist()}
    elif shape == "polygon":
        segmentation = [polygon.ravel().tolist() for polygon in mask.polygons()]
    area = (x1 - x0) * (y1 - y0) if shape == "box" else mask.area
    return {"bbox": [x0, y0, x1 - x0, y1 - y0], "area": area, "segmentation": segmentation}
