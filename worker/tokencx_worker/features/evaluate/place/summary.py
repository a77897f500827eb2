"""A PLACE evaluation's report: its scores over the seeds, and tests between its methods."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tokencx_core.exports.spreadsheets import table
from tokencx_worker.features.evaluate.columns import Column
from tokencx_worker.features.evaluate.ledger import PlaceLedger
from tokencx_worker.features.evaluate.place.trial import METHODS
from tokencx_worker.features.evaluate.report import Report
from tokencx_worker.features.statistics import holm, welch
from tokencx_worker.reports.frame import fill

LEVEL = 0.05
COLUMNS = {
    "stability": Column(
        "stability", "W-Stab", 1, "The mean cosine of matched concepts, over five folds' banks."
    ),
    "mcs": Column("agreement", "MCS", 1, "Each KL concept's best cosine with any of this bank's."),
    "cmcs": Column(
        "agreement", "CMCS", 1, "Pearson's r of the KL codes with a Lasso on this bank's codes."
    ),
    "code_gini": Column(
        "sparsity", "C-Gini, codes", 1, "The Gini index of a token's codes, averaged over tokens."
    ),
    "importance_gini": Column(
        "importance", "C-Gini, importance", 1, "The Gini index of the concepts' Sobol indices."
    ),
    "deletion": Column(
        "importance", "C-Del", 1, "The area under the accuracy lost as the important concepts go."
    ),
    "insertion": Column("importance", "C-Ins", 1, "The area under the accuracy as they come."),
    "mse": Column(
        "reconstruction", "MSE", -1, "Of the rebuilt tokens, on the backbone's scale.", digits=4
    ),
    "relative_mse": Column(
        "reconstruction", "Relative MSE", -1, "The same, over the tokens' mean square."
    ),
    "divergence": Column(
        "reconstruction", "D_KL", -1, "Of the predictions from the tokens and the rebuilt tokens."
    ),
    "fit_seconds": Column("cost", "Fit, s", 0, "The CPU time of one fit.", digits=2),
}

ByTrial = dict[tuple[int, int], float]  # class and seed -> value
_RESULTS = "method", "score", "value", "deviation", "seeds", "p_holm_against_it"
_TRIALS = "class_id", "label", "seed", "method", "score", "value"


def place_report(found: PlaceLedger) -> Report:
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
        Path(__file__).parent.with_suffix(".html"),
        results=results,
        columns=columns,
        tests=tests,
        level=LEVEL,
    )
    tables = {"results.csv": table(_RESULTS, averages), "trials.csv": table(_TRIALS, trials)}
    return Report(results, page, tables)


def summarise(found: PlaceLedger) -> dict[str, Any]:
    """Average over the classes for each seed, and test Gram against each other method."""
    scores: dict[str, dict[str, ByTrial]] = defaultdict(lambda: defaultdict(dict))
    for record in found.records:
        for name, value in record.values.items():
            scores[record.method][name][record.class_id, record.seed] = value
    classes = {r.class_id: {"label": r.label, "photos": r.photos} for r in found.records}
    methods: dict[str, dict[str, Any]] = {
        method: {name: _cell(scores[method][name]) for name in COLUMNS if name in scores[method]}
        for method in METHODS
        if method in scores
    }
    tested = "gram" if "gram" in methods else next(iter(methods), "")
    tests = [
        _test(name, tested, rival, scores[tested][name], scores[rival][name])
        for name in methods.get(tested, ())
        for rival in methods
        if rival != tested and COLUMNS[name].better and name in methods[rival]
    ]
    tests = [test for test in tests if test["seeds"] > 1]
    for test, adjusted in zip(tests, holm([test["p"] for test in tests]), strict=True):
        is_better = test["difference"] * COLUMNS[test["score"]].better > 0
        verdict = "unclear" if adjusted >= LEVEL else "better" if is_better else "worse"
        test |= {"p_holm": adjusted, "verdict": verdict}
    return {
        **found.model_dump(exclude={"setup", "records"}),
        **found.setup.model_dump(),
        "classes": {str(class_id): facts for class_id, facts in classes.items()},
        "methods": methods,
        "tests": tests,
    }


def _by_seed(values: ByTrial) -> list[float]:
    """Return each seed's mean over the classes, and leave out seeds that lack a class."""
    classes, seeds = (
        (sorted(set(side)) for side in zip(*values, strict=True)) if values else ((), ())
    )
    whole = [seed for seed in seeds if all((each, seed) in values for each in classes)]
    return [float(np.mean([values[each, seed] for each in classes])) for seed in whole]


def _cell(values: ByTrial) -> dict[str, Any]:
    by_seed, by_class = _by_seed(values), defaultdict(list)
    for (class_id, _), value in values.items():
        by_class[str(class_id)].append(value)
    return {
        "value": float(np.mean(by_seed or list(values.values()))),
        "deviation": float(np.std(by_seed, ddof=1)) if len(by_seed) > 1 else None,
        "seeds": len(by_seed),
        "by_class": {class_id: float(np.mean(own)) for class_id, own in by_class.items()},
    }


def _test(name: str, method: str, rival: str, own: ByTrial, other: ByTrial) -> dict[str, Any]:
    shared = own.keys() & other.keys()
    first, second = (_by_seed({key: side[key] for key in shared}) for side in (own, other))
    test = {"score": name, "method": method, "rival": rival, "seeds": len(first)}
    if len(first) < 2:
        return test
    return test | {"difference": float(np.mean(first) - np.mean(second)), "p": welch(first, second)}
