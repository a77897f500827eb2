"""Draws a bank's exemplars on sheets, from which a person or a vision-language model names them.

Each concept gets a strip of its four strongest exemplars: the whole photo as the model saw it, with
a ring on the concept's peak. `names.csv` beside the sheets has one row for each strip.
"""

from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from PIL import Image, ImageDraw

from tokencx_bank_store import Exemplar
from tokencx_bank_store.name_table import TABLE, blank_table
from tokencx_core.errors import InvalidOption
from tokencx_core.exports.sheet_text import INK, blank, wrap, write
from tokencx_core.writes import write_atomically, writing
from tokencx_worker.features.name.exemplar_views import ExemplarViews, no_pictures
from tokencx_worker.passes.progress import Notice, Progress

EXEMPLARS = 4  # of each concept
_SIDE, _CAPTION, _GAP = 128, 20, 12  # pixels
_COLUMNS, _ROWS = 3, 8  # of strips, so a sheet holds four classes of rank 6
_STRIP = EXEMPLARS * _SIDE, _CAPTION + _SIDE
_RING = 0.085  # its radius, as a fraction of the photo's side


class Strip(NamedTuple):
    class_id: int
    concept: int
    image: Image.Image


def draw_sheets(views: ExemplarViews, folder: Path) -> int:
    """Write the sheets and their table into `folder`, and return the number of sheets."""
    if taken := [*folder.glob(TABLE), *folder.glob("sheet-*.png")]:
        raise InvalidOption(
            f"{taken[0]} exists, and an earlier table may hold names; choose an empty folder."
        )
    listed: list[tuple[str, int, int]] = []
    rows, count = _rows(views), 0
    while page := list(islice(rows, _ROWS)):
        count += 1
        name = f"sheet-{count:04}.png"
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            _sheet(page).save(folder / name, compress_level=1)
        listed += [(name, strip.class_id, strip.concept) for row in page for strip in row]
    if not listed:
        raise no_pictures(views.bank)
    if missing := len(views.bank.class_ids) - len({class_id for _, class_id, _ in listed}):
        views.on_progress(Notice(f"Classes with no pictures, and so on no sheet: {missing:,}."))
    with writing(folder):
        write_atomically(folder / TABLE, blank_table(views.spec, views.bank, listed))
    return count


def _rows(views: ExemplarViews) -> Iterator[list[Strip]]:
    """Each class starts a new row."""
    for done, class_id in enumerate(views.bank.class_ids, 1):
        strips = list(_strips(views, class_id))
        yield from (strips[at : at + _COLUMNS] for at in range(0, len(strips), _COLUMNS))
        views.on_progress(Progress("Drawing", done, len(views.bank.class_ids), "classes"))


def _strips(views: ExemplarViews, class_id: int) -> Iterator[Strip]:
    shown: dict[int, dict[int, Image.Image]] = {}
    for image, exemplars in views.of(class_id, EXEMPLARS):
        small = image.resize((_SIDE, _SIDE), Image.Resampling.LANCZOS)
        for each in exemplars:
            shown.setdefault(each.concept, {})[each.rank] = _ringed(small, each, views.spec.grid)
    for concept, by_rank in sorted(shown.items()):
        strip = blank(*_STRIP)
        caption = f"class {class_id}, concept {concept}: {views.spec.classes[class_id].label}"
        write(strip, (0, 1), wrap(caption, 15, strip.width, 1)[0], 15, INK)
        for at, rank in enumerate(sorted(by_rank)):
            strip.paste(by_rank[rank], (at * _SIDE, _CAPTION))
        yield Strip(class_id, concept, strip)


def _ringed(photo: Image.Image, exemplar: Exemplar, grid: tuple[int, int]) -> Image.Image:
    """A magenta ring with a white edge shows on any background."""
    row, column = divmod(exemplar.patch_id, grid[1])
    centre = (column + 0.5) * _SIDE / grid[1], (row + 0.5) * _SIDE / grid[0]
    ringed = photo.copy()
    pen = ImageDraw.Draw(ringed)
    pen.circle(centre, _RING * _SIDE + 3, outline="white", width=1)
    pen.circle(centre, _RING * _SIDE + 2, outline="magenta", width=2)
    return ringed


def _sheet(rows: Sequence[Sequence[Strip]]) -> Image.Image:
    across, down = _STRIP[0] + _GAP, _STRIP[1] + _GAP // 3
    sheet = blank(max(map(len, rows)) * across - _GAP, len(rows) * down)
    for row, strips in enumerate(rows):
        for column, strip in enumerate(strips):
            sheet.paste(strip.image, (column * across, row * down))
    return sheet
