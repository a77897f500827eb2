"""Label Studio's results, and tasks to import that fit `tokencx label-studio config`."""

import base64
import io
import json
import math
import uuid
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from PIL import Image

from tokencx_core.regions import Labeled, Mask, Region, class_label, classes_found, is_for_all

Entry = dict[str, Any]

# For each shape, the tag that draws it. In a printed config, the control has the shape's name.
TAGS = {
    "mask": "Brush",
    "polygon": "Polygon",
    "box": "Rectangle",
    "point": "KeyPoint",
    "ellipse": "Ellipse",
    "bitmask": "Bitmask",
}
IMAGE, CHOICES = "image", "class"

_LONGEST_RUN = 2**16


def export(photos: Iterable[Labeled], shape: str) -> bytes:
    kind = f"{TAGS[shape].lower()}labels"
    tasks = []
    for photo in photos:
        first = photo.answer.explanations[0]
        result = [
            region_entry(region, shape, IMAGE, kind, {**value, kind: [region.label]})
            for region in photo.regions
            for value in geometry(region, shape)
        ]
        prediction: Entry = {"model_version": f"tokencx {photo.answer.model} {photo.answer.method}"}
        if first.probability is not None:
            prediction["score"] = first.probability
        found = classes_found(photo.answer)
        if found and not is_for_all(first):  # else its config has no classes to choose from
            found = found if photo.answer.activation == "sigmoid" else found[:1]
            result.append(choices_entry(CHOICES, IMAGE, [*map(class_label, found)]))
        prediction["result"] = result
        tasks.append({"data": {IMAGE: photo.name}, "predictions": [prediction]})
    return json.dumps(tasks, separators=(",", ":")).encode()


def region_entry(region: Region, control: str, image: str, kind: str, value: Entry) -> Entry:
    return {
        **_entry(control, image, kind, value),
        "original_width": region.mask.width,
        "original_height": region.mask.height,
        "image_rotation": 0,
        "score": region.confidence,
    }


def choices_entry(control: str, image: str, choices: list[str]) -> Entry:
    return _entry(control, image, "choices", {"choices": choices})


def taxonomy_entry(control: str, image: str, paths: list[list[str]]) -> Entry:
    return _entry(control, image, "taxonomy", {"taxonomy": paths})


def _entry(control: str, image: str, kind: str, value: Entry) -> Entry:
    unique = uuid.uuid4().hex[:10]
    return {"id": unique, "from_name": control, "to_name": image, "type": kind, "value": value}


def geometry(region: Region, shape: str) -> Iterator[Entry]:
    """All but the two kinds of mask are in percent of the upright photo."""
    mask = region.mask

    def percent(points: object) -> Any:
        return (np.asarray(points) * 100 / (mask.width, mask.height)).round(4).tolist()

    if shape == "mask":
        yield {"format": "rle", "rle": brush(mask)}
    elif shape == "polygon":
        yield from ({"points": percent(polygon), "closed": True} for polygon in mask.polygons())
    elif shape == "box":
        x0, y0, x1, y1 = mask.box
        (x, y), (width, height) = percent([(x0, y0), (x1 - x0, y1 - y0)])
        yield {"x": x, "y": y, "width": width, "height": height, "rotation": 0}
    elif shape == "ellipse":
        centre, radii, degrees = _ellipse(mask)
        (x, y), (across, down) = percent([centre, radii])
        # Label Studio refuses a radius of over half the photo.
        yield {
            "x": x,
            "y": y,
            "radiusX": min(across, 50),
            "radiusY": min(down, 50),
            "rotation": round(degrees, 2) % 360,
        }
    elif shape == "bitmask":
        yield {"imageDataURL": _bitmask(mask)}
    else:
        x, y = percent(region.peak)
        yield {"x": x, "y": y, "width": 1}


def _ellipse(mask: Mask) -> tuple[tuple[float, float], tuple[float, float], float]:
    """The one with the mask's second moments: its centre, its radii, and its clockwise turn."""
    lengths = mask.ends - mask.starts
    middles = np.stack([(mask.starts + mask.ends) / 2, mask.rows + 0.5])
    x, y = np.average(middles, axis=1, weights=lengths)
    within_runs = np.diag([np.average(lengths**2, weights=lengths), 1]) / 12
    offsets = middles - [[x], [y]]
    variances, axes = np.linalg.eigh(offsets * lengths @ offsets.T / mask.area + within_runs)
    level = int(np.abs(axes[0]).argmax())  # the axis that is nearer to the horizontal
    radii = 2 * np.sqrt(variances[[level, 1 - level]])
    return (x, y), (radii[0], radii[1]), math.degrees(math.atan(axes[1, level] / axes[0, level]))


def _bitmask(mask: Mask) -> str:
    """A PNG that is transparent outside the mask."""
    image, png = Image.fromarray(mask.to_array().view(np.uint8)), io.BytesIO()
    image.putpalette([255, 255, 255, 0, 0, 0])
    image.save(png, "PNG", transparency=0, bits=1)
    return f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"


def brush(mask: Mask) -> list[int]:
    """The bytes of a run-length bit stream over [height, width, RGBA].

    The header gives the number of values (32 bits), a value's bits less one (5), and four sizes
    of a length field, less one (4 each). A run is a 1, the index of a size (2), its length less
    one, and its value.
    """
    stream = [f"{4 * mask.width * mask.height:032b}{7:05b}{2:04b}{3:04b}{7:04b}{15:04b}"]
    for index, pixels in enumerate(mask.counts().tolist()):
        value = 255 * (index % 2)
        for left in range(4 * pixels, 0, -_LONGEST_RUN):
            stream.append(f"111{min(left, _LONGEST_RUN) - 1:016b}{value:08b}")
    bits = "".join(stream)
    bits += "0" * (-len(bits) % 16)  # its validator wants an even number of bytes
    return list(int(bits, 2).to_bytes(len(bits) // 8))
