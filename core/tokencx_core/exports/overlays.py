"""The coloured layers over a photo. The PNG sheet and the web page show these same pictures.

A layer never darkens the photo. A region gets a translucent tint, an outline in the same colour and
a thin dark casing around that, so it can be seen on a black, a white or a colourful photo.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageColor, ImageDraw

from tokencx_core.exports import pictures
from tokencx_core.exports.sheet_text import INK, text_width, wrap, write
from tokencx_core.positions import REGION
from tokencx_core.regions import pixels_within
from tokencx_core.schemas.answer import ExplainAnswer, Explanation
from tokencx_core.summaries import Group, group_concepts, summarise
from tokencx_core.tasks import Floats

# Okabe and Ito's colours, which stay apart for colour-blind readers. A concept's id picks one.
COLOURS = ("#e69f00", "#56b4e9", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00", "#999999")
_PLAIN = "#ff4fa3"  # for a map that belongs to no concept of a bank
_MAX_GROUPS = 8  # in the overview
_MIN_WEIGHT = 0.1  # of the largest figure; the overview leaves out smaller groups
_TINT = 0.55  # the opacity at the peak of the leading group
_CASING_OPACITY = 190
_UNSEEN = (255, 255, 255, 165)  # covers what the model's crop cuts off

Size = tuple[int, int]


class _Region(NamedTuple):
    values: Floats  # [height, width] of the model's view, from 0 to 1
    inside: NDArray[np.bool_]
    colour: str
    weight: float = 1  # from 0 to 1; it scales the tint
    label: str = ""


def group_colour(group: Group) -> str:
    return COLOURS[group.concepts[0] % len(COLOURS)]


def overview_layer(answer: ExplainAnswer, explanation: Explanation, size: Size) -> Image.Image:
    """Return an RGBA layer for the whole photo, with each leading group's region and label.

    The tint follows the group's figure, so with contributions the strongest colour lies on what
    mattered most. A group that speaks against the class has an outline and no tint.
    """
    groups, seen = group_concepts(explanation), _seen(answer, size)
    mentioned = {words.concepts for words in summarise(explanation)}
    groups = [group for group in groups if not group.faint or group.contribution is not None]
    largest = max((abs(group.value) for group in groups), default=0) or 1
    least = _MIN_WEIGHT * largest
    shown = [
        group
        for at, group in enumerate(groups)
        if group.concepts in mentioned or (at < _MAX_GROUPS and abs(group.value) >= least)
    ]
    strengths = [pictures.upsample(_strength(explanation, group), seen) for group in shown]
    owners = np.argmax(strengths, axis=0) if shown else None
    regions = []
    for at, (group, strength) in enumerate(zip(shown, strengths, strict=True)):
        values = _scaled(strength)
        has_word = group.concepts in mentioned and group.title_from
        label = group.title if has_word else "+".join(map(str, sorted(group.concepts)))
        inside, weight = (owners == at) & (values >= REGION), max(group.value, 0) / largest
        regions.append(_Region(values, inside, group_colour(group), weight, label))
    return _layer(answer, size, regions)


def group_layer(
    answer: ExplainAnswer, explanation: Explanation, group: Group, size: Size
) -> Image.Image:
    """Return an RGBA layer for the whole photo, with one group's map on a scale of its own."""
    values = _scaled(pictures.upsample(_strength(explanation, group), _seen(answer, size)))
    return _layer(answer, size, [_Region(values, values >= REGION, group_colour(group))])


def map_layer(
    answer: ExplainAnswer, heatmap: ArrayLike, size: Size, *, stretch: bool
) -> Image.Image:
    """Return an RGBA layer for a saliency or a saved concept. `stretch` scales it from 0 to 1."""
    values = pictures.upsample(heatmap, _seen(answer, size))
    values = pictures.minmax(values) if stretch else values
    return _layer(answer, size, [_Region(values, values >= REGION, _PLAIN)])


def _strength(explanation: Explanation, group: Group) -> Floats:
    """Return the activation of the group's strongest concept in each patch."""
    members = (concept for concept in explanation.concepts if concept.id in group.concepts)
    return np.asarray(np.max([c.score * np.array(c.heatmap) for c in members], axis=0), np.float32)


def _scaled(values: Floats) -> Floats:
    return values / max(float(values.max()), 1e-30)


def _seen(answer: ExplainAnswer, size: Size) -> Size:
    left, top, right, bottom = pixels_within(pictures.view_at(answer, size))
    return max(right - left, 1), max(bottom - top, 1)


def _layer(answer: ExplainAnswer, size: Size, regions: Sequence[_Region]) -> Image.Image:
    unit = max(size) / pictures.PREVIEW_SIDE
    line = max(round(unit), 1)
    # One number holds a pixel's four bytes, so each step below moves a quarter of the elements.
    pixels = np.zeros(_seen(answer, size)[::-1], "<u4")
    for region in regions:
        np.putmask(pixels, _grown(region.inside, line), _CASING_OPACITY << 24)
    for region in regions:
        colour = int.from_bytes(bytes(ImageColor.getrgb(region.colour)), "little")
        opacity = _TINT * region.weight**0.5 * region.values.clip(0, 1)
        alpha = (255 * opacity).astype("<u4")
        np.putmask(alpha, _grown(~region.inside, 2 * line), 255)  # the outline
        np.putmask(pixels, region.inside, alpha << 24 | colour)
    seen = Image.frombytes("RGBA", pixels.shape[::-1], pixels.tobytes())
    _draw_labels(seen, regions, unit)
    layer = Image.new("RGBA", size, _UNSEEN)
    layer.paste(seen, pixels_within(pictures.view_at(answer, size))[:2])
    return layer


def _grown(mask: NDArray[np.bool_], pixels: int) -> NDArray[np.bool_]:
    """Dilate a mask by a square that reaches this many pixels each way."""
    grown = mask.copy()
    for axis in (grown, grown.T) * pixels:
        axis[1:] |= axis[:-1]
        axis[:-1] |= axis[1:]
    return grown


def _draw_labels(layer: Image.Image, regions: Sequence[_Region], unit: float) -> None:
    """Put each label on its region's upper edge, or at the nearest place that no other covers."""
    font = max(min(round(12 * unit), layer.width // 6), 10)  # a tall photo may be very narrow
    taken = list[tuple[int, int, int, int]]()
    for region in regions:
        if not (region.label and region.inside.any()):
            continue
        text = wrap(region.label, font, max(min(9 * font, layer.width - font), 3 * font), 1)[0]
        width, height = round(text_width(text, font)) + font * 2 // 3, font * 4 // 3
        row, column = divmod(int((region.values * region.inside).argmax()), layer.width)
        gaps = np.flatnonzero(~region.inside[:row, column])
        edge = max(int(gaps[-1]) if len(gaps) else 0, row - 2 * height)
        places = []
        for down, across in sorted(np.ndindex(7, 3), key=lambda s: abs(s[0] - 3) + abs(s[1] - 1)):
            x = column - width // 2 + (across - 1) * width
            y = edge - height // 2 + (down - 3) * (height + 1)
            x, y = max(min(x, layer.width - width), 0), max(min(y, layer.height - height), 0)
            places.append((x, y, x + width, y + height))
        box = min(places, key=lambda box: sum(_overlap(box, other) for other in taken))
        taken.append(box)
        ImageDraw.Draw(layer).rounded_rectangle(box, height // 3, region.colour, INK)
        is_dark = ImageColor.getcolor(region.colour, "L") < 100  # type: ignore[operator]
        write(layer, (box[0] + font // 3, box[1] + 1), text, font, "white" if is_dark else "black")


def _overlap(a: tuple[int, int, int, int], b: tuple[int, int, int, int]) -> bool:
    return a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
