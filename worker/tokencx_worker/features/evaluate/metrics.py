"""The metrics that `--metric` names. Each gives one or more scores for one map of one photo."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tokencx_core.datasets import Entry
from tokencx_core.methods import TOKEN_CX
from tokencx_core.schemas.evaluate import EvaluateOptions
from tokencx_worker.engine.maps import upsample
from tokencx_worker.engine.networks.heads import scores
from tokencx_worker.features.evaluate import formulas
from tokencx_worker.features.evaluate.case import Case, NoScore
from tokencx_worker.features.evaluate.contenders import Contender
from tokencx_worker.features.evaluate.keypoints import PAIRS
from tokencx_worker.features.statistics import gini, pearson, spearman

Values = dict[str, Any]  # numbers, and lists for curves
_DRAWS, _RADIUS = 3, 0.2


@dataclass(frozen=True)
class Metric:
    measure: Callable[[Case, Contender], Values]
    setup: Callable[[EvaluateOptions], str] = lambda options: (
        ""
    )  # the options that change its scores
    applies: Callable[[Entry], bool] = lambda entry: True
    takes: Callable[[Contender], bool] = lambda contender: True


def _cost(case: Case, contender: Contender) -> Values:
    wall, cpu = case.time(contender)
    return {"wall_ms": wall * 1e3, "cpu_ms": cpu * 1e3}


def _boxes(case: Case, contender: Contender) -> Values:
    inside, found = case.boxes, case.saliency(contender)
    return {
        "box_pointing": formulas.pointing(found, inside),
        "box_energy": formulas.energy(found, inside),
    }


def _masks(case: Case, contender: Contender) -> Values:
    inside, found = case.mask, case.saliency(contender)
    return {
        "mask_pointing": formulas.pointing(found, inside),
        "mask_energy": formulas.energy(found, inside),
        "mask_box_pointing": formulas.pointing(found, formulas.tight_box(inside)),
    }


def _keypoints(case: Case, contender: Contender) -> Values:
    points, found = case.keypoints, case.mapper.concepts(contender, case.probe())
    strongest = upsample(found, case.size).argmax(dim=0)
    return {PAIRS: [(part, int(strongest[row, column])) for part, row, column in points]}


def _sparseness(case: Case, contender: Contender) -> Values:
    return {"sparseness": gini(case.saliency(contender).abs().flatten())}


def _curves(case: Case, contender: Contender) -> Values:
    found = case.saliency(contender).to(case.image.device)

    def curve(first: Tensor, last: Tensor, *, keep: bool) -> list[float]:
        tops = formulas.top_pixels(found, case.options.steps)
        images = (case.image * (top == keep) for top in tops)
        between = torch.cat([*map(case.mapper.curve_logits, case.probe().batches(images))])
        logits = torch.cat([first[None], between, last[None]])
        return scores(logits, case.mapper.spec.activation)[:, case.target].tolist()

    deletion = curve(case.logits, case.blank_logits, keep=False)
    insertion = curve(case.blank_logits, case.logits, keep=True)
    return {
        "deletion": formulas.area(deletion),
        "insertion": formulas.area(insertion),
        "deletion_curve": deletion,
        "insertion_curve": insertion,
    }


def _faithfulness(case: Case, contender: Contender) -> Values:
    by_feature = case.saliency(contender).expand_as(case.image).flatten().double()
    subsets, drops = case.subsets
    groups = list(by_feature.argsort(descending=True, stable=True).split(2 * case.size[1]))
    taken = np.linspace(0, len(groups) - 1, min(case.options.groups or len(groups), len(groups)))
    groups = [groups[round(at)] for at in taken]
    sums = [float(by_feature[group].sum()) for group in groups]
    return {
        "faithfulness_correlation": pearson(by_feature[subsets].sum(dim=1), drops),
        "faithfulness_estimate": pearson(sums, case.drops(groups)),
    }


def _sensitivity(case: Case, contender: Contender) -> Values:
    found, draws = case.saliency(contender), case.probe().generator()
    changes = []
    for draw in range(_DRAWS):
        noise = (2 * torch.rand(case.image.shape, generator=draws) - 1) * _RADIUS
        probe = case.probe(("noisy", draw), case.image + noise.to(case.image))
        changes.append((case.at_full_size(case.mapper.map(contender, probe)) - found).norm())
    return {"max_sensitivity": float(torch.stack(changes).max() / found.norm())}


def _randomisation(case: Case, contender: Contender) -> Values:
    found, mapper = case.saliency(contender), case.mapper.randomised
    other = mapper.map(contender, case.probe("randomised", mapper=mapper))
    if not other.isfinite().all():
        raise NoScore("The map on random weights is not finite.")
    if other.min() == other.max():  # nothing of the map is left
        return {"randomised_correlation": 0.0}
    return {"randomised_correlation": abs(spearman(found, case.at_full_size(other)))}


# Cost comes first, so that the map that it times serves the others.
METRICS = {
    "cost": Metric(_cost),
    "boxes": Metric(_boxes, applies=lambda entry: bool(entry.boxes)),
    "masks": Metric(
        _masks,
        lambda options: ",".join(map(str, sorted(options.mask_value))),
        lambda entry: entry.mask is not None,
    ),
    "keypoints": Metric(
        _keypoints,
        applies=lambda entry: bool(entry.keypoints),
        takes=lambda contender: contender.method == TOKEN_CX,
    ),
    "sparseness": Metric(_sparseness),
    "curves": Metric(_curves, lambda options: f"{options.steps} steps"),
    "faithfulness": Metric(_faithfulness, lambda options: f"{options.groups or 'all'} groups"),
    "sensitivity": Metric(_sensitivity),
    "randomisation": Metric(_randomisation),
}
