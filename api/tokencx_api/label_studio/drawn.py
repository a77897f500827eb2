"""What an annotator drew for an interactive call. It comes in percent of the upright photo."""

import cmath
import math
from dataclasses import dataclass

from pydantic import BaseModel, ConfigDict, ValidationError

from tokencx_api.label_studio.config import ImageSlot
from tokencx_core.errors import InvalidOption
from tokencx_core.exports.label_studio import Entry
from tokencx_core.schemas.answer import ImageSize
from tokencx_core.tasks import Prompt

_MOST_CLICKS = 32  # the latest


class _Place(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    x: float
    y: float
    width: float = 0
    height: float = 0
    rotation: float = 0


@dataclass(frozen=True)
class Drawn:
    entries: list[Entry]

    @classmethod
    def on(cls, slot: ImageSlot, entries: list[Entry]) -> "Drawn":
        return cls([entry for entry in entries if entry.get("to_name", slot.name) == slot.name])

    @property
    def label(self) -> str | None:
        """The one that the annotator drew with last."""
        for entry in reversed(self.entries):
            value = entry.get("value")
            chosen = value.get(str(entry.get("type"))) if isinstance(value, dict) else None
            if isinstance(chosen, list) and len(chosen) == 1 and isinstance(chosen[0], str):
                return chosen[0]
        return None

    def classes(self, slot: ImageSlot) -> list[int]:
        """That label's class, if it has exactly one."""
        label = self.label
        for labels in slot.labels:
            if len(fits := [k for k, name in labels.by_class.items() if name == label]) == 1:
                return fits
        return []

    def prompt(self, size: ImageSize) -> Prompt | None:
        """The clicks, and the last box. A click with Alt marks what is not the object."""
        points, box = [], None
        for entry in self.entries:
            kind = str(entry.get("type")).removesuffix("labels")
            if kind == "keypoint":
                place, is_on = _place(entry), entry.get("is_positive") is not False
                points.append((_fraction(place.x), _fraction(place.y), is_on))
            elif kind == "rectangle":
                box = _upright_box(_place(entry), size)
        return Prompt(tuple(points[-_MOST_CLICKS:]), box) if points or box else None


def _place(entry: Entry) -> _Place:
    try:
        return _Place.model_validate(entry.get("value"))
    except ValidationError:
        raise InvalidOption("A drawn click or box needs numbers as its x and y.") from None


def _upright_box(place: _Place, size: ImageSize) -> tuple[float, float, float, float]:
    """Label Studio turns a rectangle about its first corner, in pixels."""
    aspect, turn = size.height / size.width, cmath.rect(1, math.radians(place.rotation))
    corners = [complex(x, y * aspect) * turn for x in (0, place.width) for y in (0, place.height)]
    x = [_fraction(place.x + corner.real) for corner in corners]
    y = [_fraction(place.y + corner.imag / aspect) for corner in corners]
    return min(x), min(y), max(x), max(y)


def _fraction(percent: float) -> float:
    return min(max(percent / 100, 0), 1)
