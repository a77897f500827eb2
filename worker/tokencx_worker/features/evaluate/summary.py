"""An evaluation's scores, averaged and compared: the content of `results.json`."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tokencx_core.methods import METHODS, TOKEN_CX
from tokencx_worker.features.evaluate.columns import COLUMNS, Column
from tokencx_worker.features.evaluate.contenders import BASELINES
from tokencx_worker.features.evaluate.keypoints import PAIRS, mean_nmi
from tokencx_worker.features.evaluate.ledger import Ledger, Score
from tokencx_worker.features.statistics import (
    ByPhoto,
    Estimate,
    Numbers,
    average,
    bootstrap,
    difference,
    spearman,
)

Table = dict[str, dict[str, dict[str, Any]]]  # score -> method -> photo -> value
ByMethod = Mapping[str, ByPhoto]
_LEAST_METHODS = 3  # for a rank transfer


def summarise(ledger: Ledger, others: Sequence[Ledger] = ()) -> dict[str, Any]:
    """Compare each method with the baselines, and with Token-CX or else the first method."""
    setup, scores = ledger.setup, ledger.scores()
    order = [*METHODS, *BASELINES]
    labels = sorted(setup.methods, key=lambda label: order.index(label.partition(":")[0]))
    scored = list(dict.fromkeys(score.method for score in scores))
    banks = [label for label in scored if label.startswith(TOKEN_CX)]
    rivals = [*BASELINES, *(banks or scored[:1])]
    table = _table(scores)
    failed = Counter((s.method, s.metric, s.failure) for s in scores if s.failure)
    examples = {(s.method, s.metric, s.failure): s.photo for s in scores if s.failure}

    def describe(label: str) -> dict[str, Any]:
        cells = {}
        for name, column in COLUMNS.items():
            failures = sum(n for key, n in failed.items() if key[:2] == (label, column.metric))
            if failures or table[name if column.by_photo else PAIRS][label]:
                cells[name] = _cell(column, table[name], label, rivals) | {"failures": failures}
        if agreement := mean_nmi(score for score in scores if score.method == label):
            lost = cells.get("keypoint_nmi", {}).get("failures", 0)
            cells["keypoint_nmi"] = asdict(agreement) | {"versus": {}, "failures": lost}
        unbanked = {s.photo for s in scores if s.method == label and s.in_bank is False}
        return {
            "fits": setup.methods[label] is not None,
            "setup": setup.methods[label] or None,
            "photos_outside_bank": len(unbanked),
            "scores": cells,
            "curves": {
                name: np.mean(list(curves.values()), axis=0).tolist()
                for name in ("deletion", "insertion")
                if (curves := table[f"{name}_curve"][label])
            },
        }

    runs = [(each.setup.model, _table(each.scores())) for each in others]
    return {
        **setup.model_dump(exclude={"methods", "labels"}),
        "photos": len({score.photo for score in scores}),
        "methods": {label: describe(label) for label in labels},
        "failures": [
            dict(zip(("method", "metric", "reason"), key, strict=True))
            | {"count": count, "example": examples[key]}
            for key, count in failed.items()
        ],
        "transfer": rank_transfer([(setup.model, table), *runs]),
    }


def _table(scores: list[Score]) -> Table:
    table: Table = defaultdict(lambda: defaultdict(dict))
    for score in scores:
        for name, value in score.values.items():
            table[name][score.method][score.photo] = value
    return table


def _cell(
    column: Column, scores: dict[str, dict[str, Any]], label: str, rivals: list[str]
) -> dict[str, Any]:
    own: ByPhoto = scores[label]
    if not own:
        return {"photos": 0, "value": None, "interval": None, "versus": {}}
    versus = {
        rival: asdict(gap) | {"verdict": _verdict(gap, column.better)}
        for rival in rivals
        if rival != label and column.better
        if (gap := difference(own, scores[rival], median=column.median))
    }
    return asdict(average(own, median=column.median)) | {"versus": versus}


def _verdict(gap: Estimate, better: int) -> str:
    if gap.interval is None:
        return "too few photos"
    low, high = sorted(better * end for end in gap.interval)
    return "better" if low > 0 else "worse" if high < 0 else "unclear"


def rank_transfer(runs: Sequence[tuple[str, Mapping[str, ByMethod]]]) -> dict[str, Any]:
    """Return, for each score, Spearman's r between each two models' rankings of the methods."""
    transfer = {}
    for name, column in COLUMNS.items():
        pairs = [
            {"models": [one, other], **found}
            for (one, first), (other, second) in combinations(runs, 2)
            if column.better and (found := _pair(first[name], second[name], column.median))
        ]
        if pairs:
            transfer[name] = {"mean": float(np.mean([p["value"] for p in pairs])), "pairs": pairs}
    return transfer


def _pair(first: ByMethod, second: ByMethod, median: bool) -> dict[str, Any] | None:
    """Correlate two rankings on their shared photos, without methods that lack half of them."""
    shared = {m: first[m].keys() & second[m].keys() for m in first if m in second}
    shared = {m: photos for m, photos in shared.items() if photos and m not in BASELINES}
    most = max(map(len, shared.values()), default=0)
    methods = [m for m, photos in shared.items() if 2 * len(photos) >= most]
    if len(methods) < _LEAST_METHODS:
        return None
    if not (photos := sorted(set.intersection(*(shared[m] for m in methods)))):
        return None
    values = np.array([[[run[m][p] for p in photos] for m in methods] for run in (first, second)])
    middle = np.median if median else np.mean

    def agreement(draws: NDArray[np.int64]) -> Numbers:
        return np.array([spearman(*middle(values[..., places], axis=-1)) for places in draws])

    found = bootstrap(len(photos), agreement)
    return None if np.isnan(found.value) else {"methods": methods, **asdict(found)}
