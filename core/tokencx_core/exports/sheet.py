"""The PNG sheet: for each class one sentence, an overlay of its concepts, and a tile for each."""

import io
import math
from pathlib import Path

from PIL import Image, ImageOps
from PIL.PngImagePlugin import PngInfo

from tokencx_core import images
from tokencx_core.errors import InvalidOption
from tokencx_core.exports import pictures
from tokencx_core.exports.sheet_content import MOST_LARGE, Section, Tile, notes, sections
from tokencx_core.exports.sheet_crops import CROPS_SHOWN, ExemplarCrops
from tokencx_core.exports.sheet_text import INK, MUTED, blank, paragraph, wrap, write
from tokencx_core.schemas.answer import ExplainAnswer
from tokencx_core.settings import Settings

_TRACK = "#e6e8ec"
_FOR, _AGAINST = "#bc3754", INK
_MARGIN, _GAP, _CAPTION = 24, 12, 52
_MIN_CELL, _MIN_WIDTH = 150, 760  # what the captions and the headings need
_MOST_LINES = 4  # of a heading, since a name may be long
_DRAWN_WITH = "tokencx max_concepts"


def render(
    answer: ExplainAnswer,
    preview: Image.Image | None,
    max_concepts: int | None = None,
    crops: ExemplarCrops | None = None,
) -> bytes:
    assert preview is not None
    buffer, text = io.BytesIO(), PngInfo()
    if max_concepts:
        text.add_text(_DRAWN_WITH, str(max_concepts))
    drawn = _draw_sheet(answer, preview, list(sections(answer, max_concepts)), crops or {})
    drawn.save(buffer, "PNG", compress_level=2, pnginfo=text)
    return buffer.getvalue()


def is_drawn(path: Path, max_concepts: int | None) -> bool:
    """Whether there is a sheet here, and it was drawn with this option."""
    try:
        with Image.open(path, formats=["PNG"]) as earlier:
            return bool(earlier.info.get(_DRAWN_WITH, "None") == str(max_concepts))
    except OSError:
        return False


def render_file(
    answer: ExplainAnswer,
    data: bytes,
    max_concepts: int | None = None,
    crops: ExemplarCrops | None = None,
) -> bytes:
    """From the photo's file or a resized copy, for those who got the answer from a server."""
    width, height = answer.image.width, answer.image.height
    most = max(width * height, Settings.model_fields["max_pixels"].default)
    photo = images.decode(data, max_pixels=most, at_least=pictures.PREVIEW_SIDE)
    if abs(photo.width * height - photo.height * width) > max(width, height):  # more than rounding
        raise InvalidOption(
            f"The photo is {photo.width} x {photo.height}, but the answer is for one of {width} x "
            f"{height}; give the photo that was explained."
        )
    return render(answer, pictures.preview(photo), max_concepts, crops)


def _draw_sheet(
    answer: ExplainAnswer, preview: Image.Image, parts: list[Section], crops: ExemplarCrops
) -> Image.Image:
    counts = [len(section.tiles) for section in parts]
    is_large = sum(counts) <= MOST_LARGE
    side, most_columns = (pictures.PREVIEW_SIDE, 5) if is_large else (_MIN_CELL, 10)
    columns = math.ceil(max(counts) / math.ceil(max(counts) / most_columns))  # even rows
    photo = preview.resize(pictures.fit(answer.image.width, answer.image.height, side))
    cell = max(photo.width, _MIN_CELL)
    room = max(columns * (cell + _GAP) - _GAP, _MIN_WIDTH - 2 * _MARGIN)

    bands = []
    for section in parts:
        bands.append(paragraph(section.title, 26 if is_large else 20, INK, room, _MOST_LINES))
        bands.append(paragraph(section.subtitle, 14, MUTED, room, _MOST_LINES))
        bands.append(paragraph(section.meaning, 14, INK, room))
        bands.append(blank(room, _GAP))
        drawn = [_draw_tile(t, _picture(t, photo), crops, cell) for t in section.tiles]
        for start in range(0, len(drawn), columns):
            row = drawn[start : start + columns]
            bands.append(band := blank(room, max(tile.height for tile in row) + _GAP))
            for column, tile in enumerate(row):
                band.paste(tile, (column * (cell + _GAP), 0))
    said = notes(answer, with_crops=any(crops.values()))
    bands += (paragraph(note, 13, MUTED, room) for note in said)

    sheet = blank(room + 2 * _MARGIN, sum(band.height for band in bands) + 2 * _MARGIN)
    top = _MARGIN
    for band in bands:
        sheet.paste(band, (_MARGIN, top))
        top += band.height
    return sheet


def _picture(tile: Tile, photo: Image.Image) -> Image.Image:
    if tile.layer is None:
        return photo
    return Image.alpha_composite(photo.convert("RGBA"), tile.layer(photo.size)).convert("RGB")


def _draw_tile(tile: Tile, picture: Image.Image, crops: ExemplarCrops, cell: int) -> Image.Image:
    own = crops.get(tile.concept, ())[:CROPS_SHOWN] if tile.concept else ()
    bottom, step = picture.height, (cell + 3) // CROPS_SHOWN
    below_text = bottom + _CAPTION + 16 * tile.note.count("\n")
    drawn = blank(cell, below_text + (step if own else 0))
    drawn.paste(picture)
    if tile.bar is not None:
        drawn.paste(_TRACK, (0, bottom + 3, cell, bottom + 7))
        ink = (tile.colour or _FOR) if tile.bar > 0 else _AGAINST
        drawn.paste(ink, (0, bottom + 3, round(cell * abs(tile.bar)), bottom + 7))
    write(drawn, (0, bottom + 10), wrap(tile.title, 17, cell, 1)[0], 17, INK)
    write(drawn, (0, bottom + 31), tile.note, 14, MUTED)
    for at, data in enumerate(own):
        crop = Image.open(io.BytesIO(data), formats=["JPEG"])
        drawn.paste(ImageOps.fit(crop, (step - 3, step - 3)), (at * step, below_text))
    return drawn
