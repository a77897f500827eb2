"""What every report shares: one page with its pictures inside, and no script."""

import base64
import io

from jinja2 import Environment, PackageLoader, StrictUndefined
from PIL import Image


def fill(template: str, /, **values: object) -> str:
    """A template of this folder, which extends `frame.html`. Every value is escaped."""
    pages = Environment(
        loader=PackageLoader("tokencx.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return pages.get_template(template).render(values)


def inline(picture: Image.Image) -> str:
    """The picture as the value of a `src`."""
    picture.save(data := io.BytesIO(), "JPEG", quality=80)
    return f"data:image/jpeg;base64,{base64.b64encode(data.getvalue()).decode()}"
