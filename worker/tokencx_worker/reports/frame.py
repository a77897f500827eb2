"""Fills a report's template, inside the one frame, and writes a report's files."""

import base64
import io
from collections.abc import Mapping
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image

from tokencx_core.writes import write_atomically, writing


def fill(template: Path, /, **values: object) -> str:
    """The template extends `frame.html`, and may use those in its own folder.

    Every value is escaped.
    """
    pages = Environment(
        loader=FileSystemLoader([template.parent, Path(__file__).parent]),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(template.name).render(values)


def inline(picture: Image.Image) -> str:
    """The picture as the value of a `src`."""
    picture.save(data := io.BytesIO(), "JPEG", quality=80)
    return data_url(data.getvalue())


def data_url(jpeg: bytes) -> str:
    """A JPEG file as the value of a `src`."""
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg).decode()}"


def write_files(folder: Path, files: Mapping[str, str | bytes]) -> None:
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            encoded = data.encode(errors="replace") if isinstance(data, str) else data
            write_atomically(folder / name, encoded)
