"""Fills a report's template, inside the one frame."""

import base64
import io
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from PIL import Image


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
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
