"""`python -m tokencx_api.openapi`, run in the checkout, rewrites `openapi/openapi.json`."""

import json
from pathlib import Path
from typing import cast

from tokencx_api.app import create_app
from tokencx_core.settings import Settings
from tokencx_core.tasks import Queue


def document() -> str:
    unused = cast(Queue, None)  # the routes are described, never called
    return json.dumps(create_app(Settings(), unused).openapi(), indent=2) + "\n"


if __name__ == "__main__":
    Path("openapi/openapi.json").write_text(document(), "utf-8")
