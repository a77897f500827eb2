"""The report as one page, with its pictures inside and no script."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tokencx_core.classes import imagenet_classes, named_classes
from tokencx_core.exports import pictures
from tokencx_worker.features.evaluate.contenders import BASELINES
from tokencx_worker.features.evaluate.ledger import Ledger, map_file
from tokencx_worker.features.evaluate.reporting.columns import COLUMNS
from tokencx_worker.features.statistics import LEAST_PHOTOS
from tokencx_worker.reports.frame import fill, inline

_EXAMPLES = 6


def render(results: dict[str, Any], ledger: Ledger) -> str:
    used = {name for method in results["methods"].values() for name in method["scores"]}
    rivals: dict[str, list[str]] = {}
    for label, method in results["methods"].items():
        for rival in dict.fromkeys(r for cell in method["scores"].values() for r in cell["versus"]):
            rivals.setdefault(rival, []).append(label)
    return fill(
        Path(__file__).with_suffix(".html"),
        results=results,
        columns={name: column for name, column in COLUMNS.items() if name in used},
        all_columns=COLUMNS,
        rivals=rivals,
        baselines=BASELINES,
        least=LEAST_PHOTOS,
        is_regression=ledger.setup.activation == "regression",
        axis=_axis(results, ledger),
        losses=list(losses(results)),
        examples=list(_examples(results, ledger)),
    )


def _axis(results: dict[str, Any], ledger: Ledger) -> tuple[float, float]:
    """The ends of the curves' upright axis."""
    curves = [each for method in results["methods"].values() for each in method["curves"].values()]
    if ledger.setup.activation != "regression" or not curves:
        return 0, 1
    low, high = min(map(min, curves)), max(map(max, curves))
    return low, high if high > low else low + 1


def losses(results: dict[str, Any]) -> Iterator[str]:
    """Where a baseline clearly beats a method. Not for steadiness: no constant map can lose it."""
    for name, column in COLUMNS.items():
        for baseline in BASELINES:
            beaten = [
                label
                for label, method in results["methods"].items()
                if label not in BASELINES and name in method["scores"]
                if method["scores"][name]["versus"].get(baseline, {}).get("verdict") == "worse"
            ]
            if beaten and column.metric != "sensitivity":
                yield f"{column.title}: {baseline} beats {', '.join(beaten)}."


def _examples(results: dict[str, Any], ledger: Ledger) -> Iterator[dict[str, Any]]:
    """The first photos of the sample, so none is picked for its looks."""
    labels = ledger.setup.labels
    classes = imagenet_classes() if labels is None else named_classes(labels)
    firsts = {score.photo: score for score in ledger.scores() if score.target is not None}
    for score in list(firsts.values())[:_EXAMPLES]:
        folder = ledger.maps(score.photo, score.stamp)
        try:
            photo = Image.fromarray(np.load(folder / "pixels.npy"))
        except (OSError, ValueError, EOFError):
            continue
        tiles = {"photo": inline(photo)}
        for label, method in results["methods"].items():
            with suppress(OSError, ValueError, EOFError):
                values = np.load(map_file(folder, label, method["setup"] or ""))
                values = pictures.upsample(np.nan_to_num(values, posinf=0).clip(0), photo.size)
                scaled = pictures.minmax(values / (values.max() or 1))
                tiles[label] = inline(pictures.overlay(photo, scaled))
        target = classes[score.target or 0].label
        yield {"name": score.photo, "target": target, "tiles": tiles}
