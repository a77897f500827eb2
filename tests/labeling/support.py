"""Answers with known maps, and a rasteriser that is not ours."""

import numpy as np
from pycocotools import mask as coco_mask

from tokencx_core.classes import imagenet_classes
from tokencx_core.schemas import ExplainAnswer


def blob(x, y, radius, side=14):
    rows, columns = (np.indices((side, side)) + 0.5) / side
    values = np.exp(-((columns - x) ** 2 + (rows - y) ** 2) / (2 * radius**2))
    return values / values.max()


def answer_with(size=(300, 170), class_id=0, saliency=None, concepts=True):
    """By default the object has two pieces, one of them in a corner of the photo."""
    info = imagenet_classes()[class_id]
    named = {"class_id": class_id, "synset": info.synset, "label": info.label, "probability": 0.9}
    side = 14 if concepts else 224
    maps = blob(0.3, 0.4, 0.13, side), blob(0.95, 0.95, 0.1, side)
    parts = [
        {
            "id": k,
            "name": name,
            "score": 1.0 + k,
            "share": 0.5,
            "heatmap": maps[k].tolist(),
            "peak": {"patch_id": 0, "x": 0, "y": 0},
            "exemplars_url": None,
        }
        for k, name in [(1, "fins"), (0, None)]
    ]
    explanation = {
        **named,
        "logit": 9,
        "concept_source": "bank" if concepts else None,
        "bank": {"name": "first", "sha256": "0", "rank": 2, "block": 2} if concepts else None,
        "explained_variance": 0.5 if concepts else None,
        "saliency": (np.maximum(*maps) if saliency is None else saliency).tolist(),
        "concepts": parts if concepts else [],
    }
    return ExplainAnswer(
        model="tiny",
        method="token_cx" if concepts else "gradient",
        image={"width": size[0], "height": size[1]},
        grid={"rows": 14, "columns": 14},
        predictions=[named],
        explanations=[explanation],
        warnings=[],
        timings_ms={"decode": 0, "queue": 0, "compute": 0},
    )


def fill(polygons, width, height):
    flat = [np.ravel(polygon).tolist() for polygon in polygons]
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(flat, height, width))) > 0


def overlap(first, second):
    return (first & second).sum() / (first | second).sum()
