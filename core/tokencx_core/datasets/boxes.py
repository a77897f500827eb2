"""Bounding boxes from a table, COCO JSON, or Pascal VOC or YOLO files."""

import json
import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from numpy.typing import NDArray

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets.tables import PHOTO, Row, read_bytes, read_rows, read_text
from tokencx_core.errors import InvalidOption, TokencxError
from tokencx_core.images.files import walk
from tokencx_core.images.prefetch import read_ahead
from tokencx_core.roots import Roots
from tokencx_core.text import tidy

_HEADINGS = {
    **PHOTO,
    "x0": ("x0", "xmin", "left", "xtl"),
    "y0": ("y0", "ymin", "top", "ytl"),
    "x1": ("xmax", "right", "xbr", "x1"),
    "y1": ("ymax", "bottom", "ybr", "y1"),
    "width": ("imagewidth", "width", "w"),
    "height": ("imageheight", "height", "h"),
    **{name: (name,) for name in ("x", "y", "x2", "y2")},
}
_CORNERS = ("x0", "y0", "x1", "y1"), ("x1", "y1", "x2", "y2")
_SIZED = ("x", "y", "width", "height"), ("x0", "y0", "width", "height")


@dataclass(frozen=True)
class Box:
    file: str
    label: str
    corners: tuple[float, ...]  # x0, y0, x1, y1, in pixels from the top left corner
    frame: tuple[float, ...] | None  # the width and height that they refer to, if it is stated
    beside: str = ""  # the path of its VOC or YOLO file, without the suffix; it outranks `file`
    in_fractions: bool = False  # the corners are shares of the photo's sides, as in YOLO


def read_boxes(path: Path, roots: Roots = None) -> list[Box]:
    """Read a folder of Pascal VOC or YOLO files, one VOC file, COCO JSON, or a table."""
    if path.is_dir():
        files = list(walk(path, _stop, roots))
        voc = [file for file in files if file.suffix.lower() == ".xml"]
        fetched = read_ahead(voc, lambda file: file)
        boxes = [box for own in fetched for box in _voc(own, roots, own.parent.relative_to(path))]
        boxes = boxes or list(_yolo(files, path, roots))
    else:
        boxes = list({".xml": _voc, ".json": _coco}.get(path.suffix.lower(), _table)(path, roots))
    if not boxes:
        raise InvalidOption(f"{path} holds no box.")
    if not boxes[0].in_fractions and max(max(box.corners) for box in boxes) <= 1:
        raise InvalidOption(f"{path}: the boxes are in fractions; give them in pixels.")
    return boxes


def draw_boxes(
    boxes: Collection[Box], photo: tuple[int, int], spec: ModelSpec
) -> NDArray[np.bool_]:
    """Mark the input's pixels whose centre lies in a box. `photo` is the width and the height."""
    inside, view = np.zeros(spec.size, bool), spec.view(*photo)
    down, across = ((np.arange(side) + 0.5) / side for side in spec.size)
    across = (view.x0 + across * (view.x1 - view.x0)) / photo[0]  # as shares of the photo
    down = (view.y0 + down * (view.y1 - view.y0)) / photo[1]
    for box in boxes:
        (x0, y0, x1, y1), (width, height) = box.corners, box.frame or photo
        require_same_shape("The boxes were drawn on", (width, height), photo)
        if box.in_fractions:
            width = height = 1
        if x0 >= width or y0 >= height:
            raise InvalidOption(f"A box lies outside the photo of {width:g} x {height:g} pixels.")
        xs, ys = across * width, down * height
        inside |= np.outer((y0 <= ys) & (ys <= y1), (x0 <= xs) & (xs <= x1))
    if spec.crop and not inside.any():
        raise InvalidOption("No box lies in the part of the photo that the model sees.")
    return inside


def require_same_shape(what: str, frame: tuple[float, float], photo: tuple[int, int]) -> None:
    """Marks may come from a larger or smaller copy, but not from a turned or cropped one."""
    if not math.isclose(frame[0] / frame[1], photo[0] / photo[1], rel_tol=0.03):
        raise InvalidOption(
            f"{what} {frame[0]:g} x {frame[1]:g} pixels, and the upright photo has "
            f"{photo[0]} x {photo[1]}."
        )


def _stop(_: Path, error: TokencxError) -> None:
    raise InvalidOption(error.detail)


def _box(place: str, file: str, label: str, corners: list[float], frame: list[float]) -> Box:
    x0, y0, x1, y1 = corners
    if not (x0 < x1 and y0 < y1):
        raise InvalidOption(f"{place}: the box {corners} is empty; give left, top, right, bottom.")
    # A fraction may pass 1 where a box overhangs the photo. No object is under 2 pixels.
    if max(corners) <= 2 and not all(float(corner).is_integer() for corner in corners):
        raise InvalidOption(f"{place}: the box {corners} is in fractions; give it in pixels.")
    stated = len(frame) == 2 and min(frame) > 0
    return Box(file, tidy(label), tuple(corners), tuple(frame) if stated else None)


def _table(path: Path, roots: Roots) -> Iterator[Box]:
    def layout(columns: Collection[str]) -> tuple[str, ...]:
        # Beside a lone x1 or y1, width and height are the photo's, and a corner is missing.
        known = _CORNERS if {"x1", "y1"} & {*columns} else _SIZED
        return next((names for names in known if {"file", *names} <= {*columns}), ())

    wanted = "the columns file, x0, y0, x1 and y1 (or file, x, y, width and height)"
    for row in read_rows(path, _HEADINGS, lambda columns: bool(layout(columns)), wanted, roots):
        names = layout(row.cells)
        if any(row.cells[name] for name in names):  # a photo may be listed with no box
            yield _table_box(row, names)


def _table_box(row: Row, names: tuple[str, ...]) -> Box:
    x0, y0, x1, y1 = map(row.number, names)
    frame = [row.number(side) for side in ("width", "height") if row.cells.get(side)]
    if names in _SIZED:
        x1, y1, frame = x0 + x1, y0 + y1, []
    return _box(row.place, row.text("file"), row.cells.get("class", ""), [x0, y0, x1, y1], frame)


def _voc(path: Path, roots: Roots, folder: Path = Path()) -> Iterator[Box]:
    """VOC counts pixels from 1, and its boxes include their last pixel.

    A file is named after its photo. The name inside it goes stale when both are renamed.
    """
    beside = (folder / path.stem).as_posix()
    try:
        root = ElementTree.fromstring(read_bytes(path, roots))
        name = (root.findtext("filename") or "").strip()
        # ImageNet's own files hold a few names such as "%s".
        name = name if name and "%" not in name else path.stem
        frame = [float(root.findtext(f"size/{side}") or 0) for side in ("width", "height")]
        for item in root.findall("object[bndbox]"):
            sides = ("xmin", "ymin", "xmax", "ymax")
            x0, y0, x1, y1 = (float(item.findtext(f"bndbox/{side}", "")) for side in sides)
            label = item.findtext("name", "")
            box = _box(str(path), name, label, [max(x0 - 1, 0), max(y0 - 1, 0), x1, y1], frame)
            yield replace(box, beside=beside)
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise InvalidOption(f"{path} is not Pascal VOC: {error}.") from None


def _yolo(files: list[Path], folder: Path, roots: Roots) -> Iterator[Box]:
    """A line holds a class index, then a box's centre and size, or the corners of a polygon.

    The indices need not be the model's, so boxes have labels only if a `classes.txt` names them.
    """
    listed = next((file for file in files if file.name == "classes.txt"), None)
    names = dict(enumerate(read_text(listed, roots).splitlines() if listed else ()))
    for file in read_ahead((own for own in files if own.suffix.lower() == ".txt"), lambda own: own):
        if file.name.startswith(("classes.", "README")):
            continue
        name = file.relative_to(folder).with_suffix("").as_posix()
        for number, line in enumerate(read_text(file, roots).splitlines(), start=1):
            if not line.strip():
                continue
            try:
                index, *values = map(float, line.split())
                if len(values) in (4, 5):  # a prediction ends with its confidence
                    x, y, width, height = values[:4]
                    values = [x - width / 2, y - height / 2, x + width / 2, y + height / 2]
                xs, ys = values[::2], values[1::2]
                x0, y0, x1, y1 = corners = min(xs), min(ys), max(xs), max(ys)
                if len(xs) != len(ys) or not (-1 < x0 < x1 < 2 and -1 < y0 < y1 < 2):
                    raise ValueError(line)
                yield Box(file.stem, tidy(names.get(int(index), "")), corners, None, name, True)
            except (ValueError, OverflowError):
                raise InvalidOption(
                    f"{file}, line {number} is not a YOLO box: a class index, and then x, y, "
                    "width and height from 0 to 1."
                ) from None


def _coco(path: Path, roots: Roots) -> Iterator[Box]:
    try:
        content = json.loads(read_text(path, roots))
        images = {image["id"]: image for image in content["images"]}
        labels = {kind["id"]: kind["name"] for kind in content.get("categories", [])}
        for item in content["annotations"]:
            x, y, width, height = map(float, item.get("bbox") or (0, 0, 0, 0))
            if width and height:  # COCO's own files hold a few empty boxes
                image, label = images[item["image_id"]], labels.get(item.get("category_id"), "")
                frame = [float(image.get(side) or 0) for side in ("width", "height")]
                corners = [x, y, x + width, y + height]
                yield _box(str(path), str(image["file_name"]), str(label), corners, frame)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InvalidOption(f"{path} is not COCO JSON ({type(error).__name__}: {error}).") from None
