"""The PNG sheet: for each class the photo, its saliency, and each concept with its score."""

import io
import math
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tokencx_api import pictures
from tokencx_core import images
from tokencx_core.schemas import ExplainAnswer, Explanation

_PAPER, _INK, _MUTED, _TRACK, _BAR = "#ffffff", "#16181d", "#5b6270", "#e6e8ec", "#bc3754"
_MARGIN, _GAP, _HEADING, _CAPTION, _LINE = 24, 12, 60, 70, 19
_MIN_CELL, _MIN_WIDTH = 150, 760  # what the captions and the headings need


@dataclass(frozen=True)
class _Tile:
    picture: Image.Image
    title: str
    note: str = ""
    bar: float | None = None  # from 0 to 1


def render(answer: ExplainAnswer, preview: Image.Image | None) -> bytes:
    assert preview is not None
    buffer = io.BytesIO()
    _draw_sheet(answer, preview).save(buffer, "PNG", compress_level=2)
    return buffer.getvalue()


def render_file(answer: ExplainAnswer, data: bytes) -> bytes:
    """From the photo's file, for those who got the answer from a server."""
    pixels = answer.image.width * answer.image.height
    photo = images.decode(data, max_pixels=pixels, at_least=pictures.PREVIEW_SIDE)
    return render(answer, pictures.preview(photo))


def _draw_sheet(answer: ExplainAnswer, preview: Image.Image) -> Image.Image:
    counts = [len(explanation.concepts) + 2 for explanation in answer.explanations]
    side, most_columns = (pictures.PREVIEW_SIDE, 5) if sum(counts) <= 30 else (_MIN_CELL, 10)
    columns = math.ceil(max(counts) / math.ceil(max(counts) / most_columns))  # even rows
    photo = preview.resize(pictures.fit(answer.image.width, answer.image.height, side))
    cell = max(photo.width, _MIN_CELL)
    row_height = photo.height + _CAPTION
    sections = [_HEADING + math.ceil(count / columns) * row_height + _GAP for count in counts]
    width = max(columns * (cell + _GAP) - _GAP + 2 * _MARGIN, _MIN_WIDTH)
    notes = _notes(answer, characters=(width - 2 * _MARGIN) // 7)
    height = 2 * _MARGIN + sum(sections) + (len(notes) + 1) * _LINE + 6

    sheet = Image.new("RGB", (width, height), _PAPER)
    top = _MARGIN
    for explanation, section in zip(answer.explanations, sections, strict=True):
        _write(sheet, (_MARGIN, top), _title(explanation), 24, _INK)
        _write(sheet, (_MARGIN, top + 32), _subtitle(answer, explanation), 14, _MUTED)
        for index, tile in enumerate(_tiles(answer, explanation, photo)):
            row, column = divmod(index, columns)
            corner = _MARGIN + column * (cell + _GAP), top + _HEADING + row * row_height
            _draw_tile(sheet, tile, corner, cell)
        top += section
    _draw_scale(sheet, top, with_bars=max(counts) > 2)
    for index, line in enumerate(notes, start=1):
        _write(sheet, (_MARGIN, top + 6 + index * _LINE), line, 13, _MUTED)
    return sheet


def _title(explanation: Explanation) -> str:
    return f"{explanation.label}   {_percent(explanation.probability)}"


def _subtitle(answer: ExplainAnswer, explanation: Explanation) -> str:
    named = f"class {explanation.class_id}, {explanation.synset}   |   {answer.model}"
    if explanation.explained_variance is None:
        return f"{named}, {answer.method}"
    source = f"bank {explanation.bank.name}" if explanation.bank else "this photo's own concepts"
    return f"{named}, {source}   |   explained variance {explanation.explained_variance:.0%}"


def _notes(answer: ExplainAnswer, characters: int) -> list[str]:
    likely = ", ".join(f"{p.label} {_percent(p.probability)}" for p in answer.predictions)
    notes = [f"Most likely: {likely}", *(f"Warning: {warning}" for warning in answer.warnings)]
    return [line for note in notes for line in textwrap.wrap(note, characters)]


def _percent(probability: float) -> str:
    return f"{probability:.1%}" if probability >= 0.0005 else "<0.1%"


def _tiles(answer: ExplainAnswer, explanation: Explanation, photo: Image.Image) -> Iterator[_Tile]:
    yield _Tile(photo, "Photo", f"{answer.image.width} x {answer.image.height}")
    saliency = pictures.minmax(pictures.upsample(explanation.saliency, photo.size))
    origin = "where the evidence lies" if explanation.concepts else answer.method
    yield _Tile(pictures.overlay(photo, saliency), "Saliency", origin)
    best = max((concept.score for concept in explanation.concepts), default=0) or 1
    for concept in explanation.concepts:
        note = f"score {concept.score:.2f}, share {concept.share:.0%}"
        if concept.keep is not None:
            separator = ", " if photo.width >= 280 else "\n"
            note += f"{separator}keep {concept.keep:.1f}, drop {concept.drop:.1f}"
        picture = pictures.overlay(photo, pictures.upsample(concept.heatmap, photo.size))
        yield _Tile(picture, concept.name or f"Concept {concept.id}", note, concept.score / best)


def _draw_tile(sheet: Image.Image, tile: _Tile, corner: tuple[int, int], cell: int) -> None:
    left, bottom = corner[0], corner[1] + tile.picture.height
    sheet.paste(tile.picture, corner)
    if tile.bar is not None:
        sheet.paste(_TRACK, (left, bottom + 3, left + cell, bottom + 7))
        sheet.paste(_BAR, (left, bottom + 3, left + round(cell * tile.bar), bottom + 7))
    title = tile.title
    while _font(16).getlength(title) > cell:
        title = title.removesuffix("...")[:-1] + "..."
    _write(sheet, (left, bottom + 11), title, 16, _INK)
    _write(sheet, (left, bottom + 31), tile.note, 13, _MUTED)


def _draw_scale(sheet: Image.Image, top: int, with_bars: bool) -> None:
    ramp = np.tile(np.linspace(0, 1, 160, dtype=np.float32), (12, 1))
    _write(sheet, (_MARGIN, top), "low", 13, _MUTED)
    sheet.paste(pictures.colour(ramp), (_MARGIN + 28, top + 2))
    meaning = "high     Each map has its own scale" + (
        "; the bars compare the scores." if with_bars else "."
    )
    _write(sheet, (_MARGIN + 196, top), meaning, 13, _MUTED)


def _write(sheet: Image.Image, corner: tuple[int, int], text: str, size: int, ink: str) -> None:
    ImageDraw.Draw(sheet).text(corner, text, ink, _font(size), spacing=2)


@cache
def _font(size: int) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    return ImageFont.load_default(size)
