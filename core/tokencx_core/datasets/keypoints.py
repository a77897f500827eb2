"""Keypoints: the places in a photo at which people marked an object's parts."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from tokencx_core.catalog import ModelSpec
from tokencx_core.datasets.tables import PHOTO, Row, as_label, read_rows
from tokencx_core.errors import InvalidOption
from tokencx_core.roots import Roots
from tokencx_core.text import fold

_HEADINGS = {
    "file": PHOTO["file"],
    "part": ("part", "partname", "bodypart", "keypoint", "landmark", "partid", "name", "label"),
    "x": ("x",),
    "y": ("y",),
    "visible": ("visible", "visibility", "v"),
}
_HIDDEN = ("0", "false", "no")


@dataclass(frozen=True)
class Keypoint:
    file: str
    part: str
    x: float  # in pixels of the upright photo, from its top left corner
    y: float


def read_keypoints(path: Path, roots: Roots = None) -> list[Keypoint]:
    """Read a table of keypoints, without those that have no position or are not `visible`."""

    def enough(columns: Collection[str]) -> bool:
        return {"file", "part", "x", "y"} <= {*columns}

    rows = read_rows(path, _HEADINGS, enough, "the columns file, part, x and y", roots)
    points = [
        Keypoint(row.text("file"), fold(row.text("part")), row.number("x"), row.number("y"))
        for row in filter(_is_marked, rows)
    ]
    if not points:
        raise InvalidOption(f"{path} holds no keypoint.")
    if max(max(point.x, point.y) for point in points) <= 2:
        raise InvalidOption(f"{path}: the keypoints are in fractions; give them in pixels.")
    return points


def _is_marked(row: Row) -> bool:
    has_place = any(as_label(row.cells[axis]) for axis in ("x", "y"))
    return has_place and fold(as_label(row.cells.get("visible", ""))) not in _HIDDEN


def place_keypoints(
    points: Collection[Keypoint], photo: tuple[int, int], spec: ModelSpec
) -> list[tuple[str, int, int]]:
    """Return each part that the model sees, with its row and column in the model's input."""
    (width, height), view, (rows, columns) = photo, spec.view(*photo), spec.size
    placed = []
    for point in points:
        if not (-1 <= point.x <= width + 1 and -1 <= point.y <= height + 1):
            raise InvalidOption(f"A keypoint lies outside the photo of {width} x {height} pixels.")
        x, y = min(max(point.x, 0), width - 0.5), min(max(point.y, 0), height - 0.5)
        across, down = (x - view.x0) / (view.x1 - view.x0), (y - view.y0) / (view.y1 - view.y0)
        if 0 <= across < 1 and 0 <= down < 1:
            placed.append((point.part, int(down * rows), int(across * columns)))
    if not placed:
        raise InvalidOption("No keypoint lies in the part of the photo that the model sees.")
    return placed
