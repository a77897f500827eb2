"""A PLACE evaluation's files: `results.json`, `results.csv`, `trials.csv` and `report.html`."""

import json
from pathlib import Path
from typing import Any

from tokencx_core.exports.spreadsheets import table
from tokencx_worker.features.evaluate.place.ledger import PlaceLedger
from tokencx_worker.features.evaluate.place.summary import COLUMNS, LEVEL, summarise
from tokencx_worker.reports.frame import fill, write_files

_RESULTS = "method", "score", "value", "deviation", "seeds", "p_holm_against_it"
_TRIALS = "class_id", "label", "seed", "method", "score", "value"


def write_place_report(found: PlaceLedger, folder: Path) -> dict[str, Any]:
    results = summarise(found)
    tests = {(test["rival"], test["score"]): test for test in results["tests"]}
    averages = [
        (method, name, cell["value"], cell["deviation"], cell["seeds"], test.get("p_holm"))
        for method, cells in results["methods"].items()
        for name, cell in cells.items()
        for test in [tests.get((method, name), {})]
    ]
    trials = [
        (record.class_id, record.label, record.seed, record.method, *score)
        for record in found.records
        for score in record.values.items()
    ]
    used = {row[1] for row in averages}
    columns = {name: column for name, column in COLUMNS.items() if name in used}
    page = fill(
        Path(__file__).with_suffix(".html"),
        results=results,
        columns=columns,
        tests=tests,
        level=LEVEL,
    )
    files: dict[str, str | bytes] = {
        "results.json": json.dumps(results, indent=2, allow_nan=False),
        "results.csv": table(_RESULTS, averages),
        "trials.csv": table(_TRIALS, trials),
        "report.html": page,
    }
    write_files(folder, files)
    return results
