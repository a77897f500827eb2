"""Stores a benchmark's figures in `benchmarks/results/`, which `docs/results.md` quotes."""

import json
import platform
import re
from collections.abc import Mapping
from pathlib import Path

RESULTS = Path(__file__).with_name("results")


def store(name: str, figures: Mapping[str, object]) -> None:
    """Merge `figures` into `results/NAME.json`, so that a partial run updates only its own keys."""
    file = RESULTS / f"{name}.json"
    earlier = json.loads(file.read_bytes())["figures"] if file.exists() else {}
    result = {"format_version": 1, "processor": _processor(), "figures": earlier | dict(figures)}
    RESULTS.mkdir(exist_ok=True)
    file.write_text(json.dumps(result, indent=2) + "\n", "utf-8")


def _processor() -> str:
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return found[1] if found else platform.processor()
