"""`make results` fills `docs/results.md` from `results.md.j2` and the figures in `results/`."""

import json
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined

from benchmarks.storing import RESULTS

TEMPLATE = Path(__file__).with_name("results.md.j2")
PAGE = Path(__file__).parents[1] / "docs" / "results.md"


def number(value: object, digits: int = 2) -> str:
    return f"{value:.{digits}f}" if isinstance(value, float) else str(value)


def with_interval(figure: Mapping[str, Any], digits: int = 2) -> str:
    low, high = (number(float(edge), digits) for edge in figure["interval"])
    return f"{number(float(figure['value']), digits)} [{low}, {high}]"


def table(figures: Mapping[str, Any]) -> str:
    """Return the method and the Markdown table of figures that were stored as columns and rows."""

    def cell(value: object) -> str:
        if isinstance(value, float) and round(value, 2) == value:
            return number(value)
        return "" if value is None else str(value)

    head = [figures["columns"], ["---"] * len(figures["columns"])]
    rows = (f"| {' | '.join(map(cell, row))} |" for row in head + figures["rows"])
    return "\n".join([figures["method"], "", *rows])


def statuses(figures: Mapping[str, Any], prefix: str) -> list[str]:
    return [row["status"] for key, row in figures.items() if key.startswith(prefix)]


def page() -> str:
    environment = Environment(undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"n": number, "ci": with_interval, "table": table, "statuses": statuses}
    stored = {f.stem: json.loads(f.read_bytes())["figures"] for f in RESULTS.glob("*.json")}
    text = environment.from_string(TEMPLATE.read_text("utf-8")).render(stored)
    return "\n\n".join(map(_wrapped, re.split(r"\n{2,}", text.strip()))) + "\n"


def _wrapped(block: str) -> str:
    if block.startswith(("|", "#", "- ", "<!--")):
        return block
    return textwrap.fill(block, 100, break_long_words=False, break_on_hyphens=False)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
