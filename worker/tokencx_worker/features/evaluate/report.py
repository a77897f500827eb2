"""An evaluation's files: `results.json`, tables, and one page with its pictures inside."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tokencx_core.classes import imagenet_classes, named_classes
from tokencx_core.exports import pictures
from tokencx_core.exports.spreadsheets import table
from tokencx_core.outputs import output_folder
from tokencx_worker.features.evaluate.columns import COLUMNS
from tokencx_worker.features.evaluate.contenders import BASELINES
from tokencx_worker.features.evaluate.ledger import Ledger, map_file
from tokencx_worker.features.evaluate.summary import summarise
from tokencx_worker.features.statistics import LEAST_PHOTOS
from tokencx_worker.reports.frame import fill, inline, write_files

_EXAMPLES = 6
_RESULTS = "method", "score", "value", "low", "high", "photos", "failures"
_PHOTOS = "photo", "target", "method", "score", "value", "failure"


@dataclass(frozen=True)
class Report:
    """The result of an evaluation of either kind."""

    results: dict[str, Any]  # the content of `results.json`
    page: str
    tables: dict[str, bytes]  # CSV files by name
    findings: Sequence[str] = ()  # what a command prints beside the report's path
    failure: str | None = None  # why there is no score at all

    @property
    def warnings(self) -> list[str]:
        return list(self.results["warnings"])

    def write(self, folder: Path) -> None:
        """Write the files into `folder`, where they replace only an earlier evaluation's."""
        stored = json.dumps(self.results, indent=2, allow_nan=False)
        files: dict[str, str | bytes] = {
            "results.json": stored,
            **self.tables,
            "report.html": self.page,
        }
        with output_folder(folder, "evaluate", files):
            write_files(folder, files)


def map_report(ledger: Ledger, others: Sequence[Ledger] = ()) -> Report:
    """Report the scores of maps, and compare the ranking with the runs on other models."""
    results, failure = summarise(ledger, others), None
    findings = [*losses(results)]
    if others and not results["transfer"]:
        findings.append(
            "No rank transfer: the runs need three methods that differ, on the same photos."
        )
    if failures := sum(each["count"] for each in results["failures"]):
        findings.append(f"{failures} scores failed; the report says why.")
    if not any(score.values for score in ledger.scores()):
        cause = results["failures"][0]["reason"] if failures else ""
        failure = f"No photo got a score. {cause}".strip()
    tables = {
        "results.csv": table(_RESULTS, _result_rows(results)),
        "photos.csv": table(_PHOTOS, _photo_rows(ledger)),
    }
    return Report(results, _page(results, ledger), tables, findings, failure)


def _result_rows(results: dict[str, Any]) -> Iterator[Sequence[object]]:
    for label, method in results["methods"].items():
        if not method["fits"]:
            yield label, "", "n/a", "", "", 0, 0
        for name, cell in method["scores"].items():
            low, high = cell["interval"] or (None, None)
            yield label, name, cell["value"], low, high, cell["photos"], cell["failures"]


def _photo_rows(ledger: Ledger) -> Iterator[Sequence[object]]:
    names = [name for name, column in COLUMNS.items() if column.by_photo]
    for score in ledger.scores():
        for name in (name for name in names if COLUMNS[name].metric == score.metric):
            yield (
                score.photo,
                score.target,
                score.method,
                name,
                score.values.get(name),
                score.failure,
            )


def _page(results: dict[str, Any], ledger: Ledger) -> str:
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
    """Return the limits of the curves' vertical axis."""
    curves = [each for method in results["methods"].values() for each in method["curves"].values()]
    if ledger.setup.activation != "regression" or not curves:
        return 0, 1
    low, high = min(map(min, curves)), max(map(max, curves))
    return low, high if high > low else low + 1


def losses(results: dict[str, Any]) -> Iterator[str]:
    """Yield where a baseline clearly beats a method, except in sensitivity, where it must."""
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
    """Yield the first photos of the sample with their maps, so that none is cherry-picked."""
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
