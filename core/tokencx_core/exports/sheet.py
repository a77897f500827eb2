"""The PNG sheet: for each class the photo, its saliency, and each concept with its score.

The saved concepts follow in a section of their own.
"""

import io
import math
import textwrap
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image, ImageDraw, ImageFont
from PIL.PngImagePlugin import PngInfo

from tokencx_core import images
from tokencx_core.errors import InvalidOption
from tokencx_core.exports import pictures
from tokencx_core.regions import is_for_all, pixels_within, strongest
from tokencx_core.schemas import STRONGEST_CONCEPTS, Concept, ExplainAnswer, Explanation
from tokencx_core.settings import Settings

_PAPER, _INK, _MUTED, _TRACK, _BAR = "#ffffff", "#16181d", "#5b6270", "#e6e8ec", "#bc3754"
_MARGIN, _GAP, _HEADING, _CAPTION, _LINE = 24, 12, 60, 70, 19
_MIN_CELL, _MIN_WIDTH = 150, 760  # what the captions and the headings need
_DRAWN_WITH = "tokencx max_concepts"
# Pillow's own font has little beyond ASCII. For other text, the first of these that the system has.
_WIDER_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf", "arial.ttf")

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


@dataclass(frozen=True)
class _Tile:
    title: str
    note: str = ""
    values: ArrayLike | None = None  # the map; None: the photo alone
    bar: float | None = None  # from 0 to 1
    is_stretched: bool = False  # to the whole colour scale, after upsampling


@dataclass(frozen=True)
class _Section:
    title: str
    subtitle: str
    tiles: list[_Tile]


def render(
    answer: ExplainAnswer, preview: Image.Image | None, max_concepts: int | None = None
) -> bytes:
    assert preview is not None
    buffer = io.BytesIO()
    notes = PngInfo()
    if max_concepts:
        notes.add_text(_DRAWN_WITH, str(max_concepts))
    _draw_sheet(answer, preview, max_concepts).save(buffer, "PNG", compress_level=2, pnginfo=notes)
    return buffer.getvalue()


def is_drawn(path: Path, max_concepts: int | None) -> bool:
    """Whether there is a sheet here, and it was drawn with this option."""
    try:
        with Image.open(path, formats=["PNG"]) as earlier:
            return bool(earlier.info.get(_DRAWN_WITH, "None") == str(max_concepts))
    except OSError:
        return False


def render_file(answer: ExplainAnswer, data: bytes, max_concepts: int | None = None) -> bytes:
    """From the photo's file or a resized copy, for those who got the answer from a server."""
    width, height = answer.image.width, answer.image.height
    most = max(width * height, Settings.model_fields["max_pixels"].default)
    photo = images.decode(data, max_pixels=most, at_least=pictures.PREVIEW_SIDE)
    if abs(photo.width * height - photo.height * width) > max(width, height):  # more than rounding
        raise InvalidOption(
            f"The photo is {photo.width} x {photo.height}, but the answer is for one of {width} x "
            f"{height}; give the photo that was explained."
        )
    return render(answer, pictures.preview(photo), max_concepts)


def _draw_sheet(answer: ExplainAnswer, preview: Image.Image, most: int | None) -> Image.Image:
    shown = [_shown(explanation, most) for explanation in answer.explanations]
    counts = [len(concepts) + 2 for concepts in shown] + [len(answer.saved_concepts)]
    side, most_columns = (pictures.PREVIEW_SIDE, 5) if sum(counts) <= 30 else (_MIN_CELL, 10)
    columns = math.ceil(max(counts) / math.ceil(max(counts) / most_columns))  # even rows
    photo = preview.resize(pictures.fit(answer.image.width, answer.image.height, side))
    sections = list(_sections(answer, shown, is_wide=photo.width >= 280))
    cell = max(photo.width, _MIN_CELL)
    row_height = photo.height + _CAPTION
    heights = [_HEADING + math.ceil(len(s.tiles) / columns) * row_height + _GAP for s in sections]
    width = max(columns * (cell + _GAP) - _GAP + 2 * _MARGIN, _MIN_WIDTH)
    room = width - 2 * _MARGIN
    notes = _notes(answer, characters=room // 7)
    height = 2 * _MARGIN + sum(heights) + (len(notes) + 1) * _LINE + 6

    sheet = Image.new("RGB", (width, height), _PAPER)
    top = _MARGIN
    for section, section_height in zip(sections, heights, strict=True):
        _write(sheet, (_MARGIN, top), _shortened(section.title, 24, room), 24, _INK)
        _write(sheet, (_MARGIN, top + 32), _shortened(section.subtitle, 14, room), 14, _MUTED)
        for index, tile in enumerate(section.tiles):
            row, column = divmod(index, columns)
            corner = _MARGIN + column * (cell + _GAP), top + _HEADING + row * row_height
            _draw_tile(sheet, tile, _picture(tile, answer, photo), corner, cell)
        top += section_height
    _draw_scale(sheet, top, any(shown), bool(answer.saved_concepts))
    for index, line in enumerate(notes, start=1):
        _write(sheet, (_MARGIN, top + 6 + index * _LINE), line, 13, _MUTED)
    return sheet


def _shown(explanation: Explanation, most: int | None) -> list[Concept]:
    """A few concepts are all drawn, even those that are absent."""
    if most is None and len(explanation.concepts) <= STRONGEST_CONCEPTS:
        return explanation.concepts
    return strongest(explanation, most)


def _sections(
    answer: ExplainAnswer, shown: list[list[Concept]], *, is_wide: bool
) -> Iterator[_Section]:
    for explanation, concepts in zip(answer.explanations, shown, strict=True):
        subtitle = _subtitle(answer, explanation)
        if len(concepts) < len(explanation.concepts):
            subtitle += f"   |   the {len(concepts)} strongest of {len(explanation.concepts)}"
        tiles = list(_tiles(answer, explanation, concepts, ", " if is_wide else "\n"))
        yield _Section(_title(explanation), subtitle, tiles)
    if answer.saved_concepts:
        tiles = [
            _Tile(saved.name, f"score {saved.score:.2f}", saved.heatmap, saved.score)
            for saved in answer.saved_concepts
        ]
        meaning = "How much the photo, and each place in it, is like the examples: from 0 to 1."
        yield _Section("Saved concepts", meaning, tiles)


def _title(explanation: Explanation) -> str:
    if is_for_all(explanation):
        return "Concepts in this photo"
    if explanation.probability is None:
        return f"{_one_line(explanation.label)}   {explanation.logit:.4g}"
    return f"{_one_line(explanation.label)}   {_percent(explanation.probability)}"


def _subtitle(answer: ExplainAnswer, explanation: Explanation) -> str:
    named = answer.model
    if not is_for_all(explanation):
        synset = explanation.synset and f", {explanation.synset}"
        named = f"class {explanation.class_id}{synset}   |   {named}"
    if explanation.explained_variance is None:
        return f"{named}, {answer.method}"
    source = f"bank {explanation.bank.name}" if explanation.bank else "this photo's own concepts"
    return f"{named}, {source}   |   explained variance {explanation.explained_variance:.0%}"


def _notes(answer: ExplainAnswer, characters: int) -> list[str]:
    likely = ", ".join(f"{p.label} {_percent(p.probability)}" for p in answer.predictions)
    notes = [f"Most likely: {likely}"] if likely else []
    if answer.outputs:
        values = ", ".join(f"{each.label} {each.value:.4g}" for each in answer.outputs[:10])
        notes.append(f"Outputs: {values}. The maps show what raises an output.")
    if answer.view != (0, 0, answer.image.width, answer.image.height):
        notes.append("The model crops: it did not see the pale parts of the photo.")
    notes += (f"Warning: {warning}" for warning in answer.warnings)
    return [line for note in notes for line in textwrap.wrap(note, characters)]


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"


def _tiles(
    answer: ExplainAnswer, explanation: Explanation, concepts: list[Concept], separator: str
) -> Iterator[_Tile]:
    yield _Tile("Photo", f"{answer.image.width} x {answer.image.height}")
    origin = "where the evidence lies" if explanation.concepts else answer.method
    if is_for_all(explanation):
        origin = "the leading concepts"
    yield _Tile("Saliency", origin, explanation.saliency, is_stretched=True)
    best = max((concept.score for concept in concepts), default=0) or 1
    for concept in concepts:
        note = f"score {concept.score:.2f}, share {concept.share:.0%}"
        if concept.keep is not None:
            note += f"{separator}keep {concept.keep:.1f}, drop {concept.drop:.1f}"
        title = concept.name or f"Concept {concept.id}"
        yield _Tile(title, note, concept.heatmap, concept.score / best)


def _picture(tile: _Tile, answer: ExplainAnswer, photo: Image.Image) -> Image.Image:
    """The map over the model's view, and the rest of the photo pale."""
    box = pixels_within(pictures.view_at(answer, photo.size))
    seen = photo.crop(box)
    if tile.values is not None and min(seen.size) > 0:
        values = pictures.upsample(tile.values, seen.size)
        seen = pictures.overlay(seen, pictures.minmax(values) if tile.is_stretched else values)
    picture = Image.blend(photo, Image.new("RGB", photo.size, _PAPER), 0.65)
    picture.paste(seen, box[:2])
    return picture


def _draw_tile(
    sheet: Image.Image, tile: _Tile, picture: Image.Image, corner: tuple[int, int], cell: int
) -> None:
    left, bottom = corner[0], corner[1] + picture.height
    sheet.paste(picture, corner)
    if tile.bar is not None:
        sheet.paste(_TRACK, (left, bottom + 3, left + cell, bottom + 7))
        sheet.paste(_BAR, (left, bottom + 3, left + round(cell * tile.bar), bottom + 7))
    _write(sheet, (left, bottom + 11), _shortened(_one_line(tile.title), 16, cell), 16, _INK)
    _write(sheet, (left, bottom + 31), tile.note, 13, _MUTED)


def _draw_scale(sheet: Image.Image, top: int, with_bars: bool, with_saved: bool) -> None:
    ramp = np.tile(np.linspace(0, 1, 160, dtype=np.float32), (12, 1))
    _write(sheet, (_MARGIN, top), "low", 13, _MUTED)
    sheet.paste(pictures.colour(ramp), (_MARGIN + 28, top + 2))
    which = "Each map but a saved concept's" if with_saved else "Each map"
    bars = "; the bars compare the scores" if with_bars else ""
    meaning = f"high     {which} has its own scale{bars}."
    _write(sheet, (_MARGIN + 196, top), meaning, 13, _MUTED)


def _one_line(text: str) -> str:
    return " ".join(text[:100].split())


def _shortened(text: str, size: int, room: int) -> str:
    while _font(size, text.isascii()).getlength(text) > room:
        text = text.removesuffix("...")[:-1] + "..."
    return text


def _write(sheet: Image.Image, corner: tuple[int, int], text: str, size: int, ink: str) -> None:
    ImageDraw.Draw(sheet).text(corner, text, ink, _font(size, text.isascii()), spacing=2)


@cache
def _font(size: int, is_ascii: bool) -> Font:
    for name in () if is_ascii else _WIDER_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size - 1)  # they run wider
    return ImageFont.load_default(size)
