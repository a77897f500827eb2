"""The manual's pages, and the examples in them."""

import re
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
_FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.M | re.S)


def prose(page):
    return _FENCED.sub("", page.read_text("utf-8"))


def blocks(page, language):
    return [text for kind, text in _FENCED.findall(page.read_text("utf-8")) if kind == language]


def needs_fiftyone(example):
    """Such an example runs in `make test-fiftyone`."""
    return "import fiftyone" in example
