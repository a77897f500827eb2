"""Draws text on the PNG sheets: fonts, line breaks and paragraphs."""

from collections.abc import Iterator
from contextlib import suppress
from functools import cache, lru_cache

from PIL import Image, ImageDraw, ImageFont

PAPER, INK, MUTED = "#ffffff", "#16181d", "#5b6270"
# Pillow's own font has little beyond ASCII. Other text takes the first of these that is installed.
_WIDER_FONTS = ("DejaVuSans.ttf", "Arial Unicode.ttf", "NotoSans-Regular.ttf", "arial.ttf")


def blank(width: int, height: int) -> Image.Image:
    return Image.new("RGB", (width, height), PAPER)


@lru_cache(32)  # the legend and most notes are the same on every sheet
def paragraph(text: str, size: int, ink: str, width: int, max_lines: int = 50) -> Image.Image:
    """Return the wrapped text as a band that is as tall as it needs. Do not draw on it."""
    lines, leading = wrap(text, size, width, max_lines) if text else [], round(1.4 * size)
    band = blank(width, len(lines) * leading)
    for at, line in enumerate(lines):
        write(band, (0, at * leading), line, size, ink)
    return band


def wrap(text: str, size: int, width: int, max_lines: int) -> list[str]:
    """Break the text between words. A line that still does not fit ends in an ellipsis."""

    def fits(line: str) -> bool:
        return text_width(line, size) <= width

    def broken() -> Iterator[str]:
        line, *words = text.replace("\n", " ").split(" ")
        for word in words:
            if fits(f"{line} {word}"):
                line += f" {word}"
            else:
                yield line
                line = word
        yield line

    def shortened(line: str) -> str:
        line = line[: width // 2]
        while not fits(line):
            line = line.removesuffix("...")[:-1] + "..."
        return line

    lines = list(broken())
    lines[max_lines - 1 :] = [" ".join(lines[max_lines - 1 :])] if len(lines) >= max_lines else []
    return [shortened(line) for line in lines]


@lru_cache(4096)
def text_width(text: str, size: int) -> float:
    return _font(size, text.isascii()).getlength(text)


def write(image: Image.Image, corner: tuple[int, int], text: str, size: int, ink: str) -> None:
    ImageDraw.Draw(image).text(corner, text, ink, _font(size, text.isascii()), spacing=2)


@cache
def _font(size: int, is_ascii: bool) -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    for name in () if is_ascii else _WIDER_FONTS:
        with suppress(OSError):
            return ImageFont.truetype(name, size - 1)  # these fonts are wider
    return ImageFont.load_default(size)
