"""An evaluation's files: `results.json`, `results.csv`, `photos.csv` and `report.html`."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from tokencx_core.exports.spreadsheets import table
from tokencx_worker.features.evaluate.ledger import Ledger
from tokencx_worker.features.evaluate.reporting.columns import COLUMNS
from tokencx_worker.features.evaluate.reporting.page import render
from tokencx_worker.features.evaluate.reporting.summary import summarise
from tokencx_worker.reports.frame import write_files

_RESULTS = "method", "score", "value", "low", "high", "photos", "failures"
_PHOTOS = "photo", "target", "method", "score", "value", "failure"


def write_report(ledger: Ledger, others: Sequence[Ledger] = ()) -> dict[str, Any]:
    results = summarise(ledger, others)
    files: dict[str, str | bytes] = {
        "results.json": json.dumps(results, indent=2, allow_nan=False),
        "results.csv": table(_RESULTS, _result_rows(results)),
        "photos.csv": table(_PHOTOS, _photo_rows(ledger)),
        "report.html": render(results, ledger),
    }
    write_files(ledger.folder, files)
    return results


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
