"""Every figure of a test: TCAV, GCAV, their controls and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_worker.features.concept_test.activations import ByLayer, LayerReadings
from tokencx_worker.features.concept_test.statistics import gcav
from tokencx_worker.features.concept_test.statistics.cavs import (
    auc,
    cosines,
    fit_cavs,
    tcav_scores,
)
from tokencx_worker.features.concept_test.statistics.reliance import LEVEL, weigh
from tokencx_worker.features.concept_test.statistics.results import (
    Concept,
    Fusion,
    LayerTest,
    ScoresByLayer,
)
from tokencx_worker.features.concept_test.statistics.verdicts import verdict
from tokencx_worker.features.statistics import holm, welch

RUNS = 10
RANDOM_CONCEPT = "random photos"
AUC_MARGIN = 0.05
_SPREAD_MARGIN = 0.01  # one photo in a hundred


@dataclass(frozen=True)
class Split:
    """A third of the photos is held out of every fit."""

    fitted: LayerReadings
    held_out: LayerReadings

    @classmethod
    def of(cls, photos: LayerReadings) -> "Split":
        return cls(photos[len(photos) // 3 :], photos[: len(photos) // 3])


@dataclass(frozen=True)
class StudiedConcept:
    findings: Concept
    examples: Split
    directions: ByLayer  # the default's, as the mean of its runs: [channels] for each layer


@dataclass(frozen=True)
class _Way:
    directions: ByLayer
    scores: Tensor  # [layers, runs]
    fitted_std: float | None = None


def set_aside(
    random: LayerReadings, concepts: Mapping[str, LayerReadings]
) -> tuple[LayerReadings, LayerReadings]:
    """Split the random photos into a control concept, the size of the largest one, and the rest."""
    kept = len(random) - min(max(map(len, concepts.values())), len(random) // 4)
    return random[kept:], random[:kept]


def random_sets(photos: LayerReadings, seed: int) -> list[LayerReadings]:
    """Return a different set for each run. They overlap only with under 20 photos a run."""
    size = min(max(len(photos) // RUNS, 20), len(photos) // 2)
    generator = torch.Generator().manual_seed(seed)
    sets: dict[frozenset[int], Tensor] = {}
    while len(sets) < RUNS:
        deck = torch.randperm(len(photos), generator=generator)
        sets |= {frozenset(hand.tolist()): hand for hand in deck.split(size) if len(hand) == size}
    return [photos[hand] for hand in sets.values()][:RUNS]


def study(
    layers: Sequence[str],
    label: str,
    images: LayerReadings,
    concepts: Mapping[str, LayerReadings],
    control: LayerReadings,
    random: LayerReadings,
    seed: int,
    advance: Callable[[], None] = lambda: None,
) -> list[StudiedConcept]:
    """The concepts, then the random one. `images` holds gradients; all sets come shuffled.

    `advance` is called once for the work that they share, then once for each.
    """
    subjects, others = [*concepts.values(), control], Split.of(random)
    splits, sets = [*map(Split.of, subjects)], random_sets(others.fitted, seed)
    pairs = fit_cavs([(first.rows, second.rows) for first, second in combinations(sets, 2)])
    cavs = [fit_cavs([(split.fitted.rows, other.rows) for other in sets]) for split in splits]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        coders = gcav.Autoencoders([torch.cat(layer) for layer in zip(pairs, *cavs, strict=True)])
        advance()
        ways = []
        for own in cavs:
            ways.append(_ways(own, pairs, coders, images.rows))
            advance()

    weighed = weigh(images, subjects[:-1], random, seed) + weigh(images, [control], random, seed)
    by_pairs = tcav_scores(images.rows, pairs)
    textbook = [[*map(welch, way["tcav"].scores, by_pairs)] for way in ways]
    textbook_p = iter([*holm([p for row in textbook[:-1] for p in row]), *holm(textbook[-1])])
    studied = []
    for name, split, way, reliance in zip(
        [*concepts, RANDOM_CONCEPT], splits, ways, weighed, strict=True
    ):
        by_chance = None if way is ways[-1] else ways[-1]
        by_layer = _measure(layers, way, by_chance, split, others)
        default, effect = _default(by_layer), reliance.decisive
        findings = Concept(
            name=name,
            significant=effect is not None,
            direction=effect and ("for" if effect.share > 0 else "against"),
            verdict=verdict(name, label, reliance),
            examples=len(split.fitted) + len(split.held_out),
            held_out=len(split.held_out),
            lift=reliance.lift,
            slope=reliance.slope,
            layer_tests=[
                LayerTest(layer=layer, p=p, significant=p < LEVEL, textbook_p=next(textbook_p))
                for layer, p in zip(layers, reliance.layer_p, strict=True)
            ],
            default=default,
            **by_layer,
        )
        directions = [normalize(layer.mean(dim=0), dim=0) for layer in way[default].directions]
        studied.append(StudiedConcept(findings, split, directions))
    return studied


def plain_mean(cavs: ByLayer) -> ByLayer:
    """Average the directions over the layers of equal width, which share a residual stream."""
    alike = ([other for other in cavs if other.shape == layer.shape] for layer in cavs)
    return [normalize(torch.stack(group).mean(dim=0), dim=1) for group in alike]


def spread(scores: Tensor) -> dict[str, float]:
    """Summarize the layers' scores. CV is their deviation over the mean, and RR their range."""
    mean, std = float(scores.mean()), float(scores.std(correction=0))
    span = float(scores.max() - scores.min())
    return {"mean": mean, "std": std, "cv": mean and std / mean, "rr": mean and span / mean}


def _ways(
    cavs: ByLayer, pairs: ByLayer, coders: gcav.Autoencoders, gradients: ByLayer
) -> dict[str, _Way]:
    aligned = gcav.align(coders.encode(cavs), coders.encode(pairs))

    def fused(photos: ByLayer, variance_weight: float) -> ByLayer:
        return coders.decode(gcav.fuse(aligned, coders, photos, variance_weight))

    # Stage 3 sees gradients, so each half of the photos is scored by the fusion of the other half.
    even, odd = ([layer[start::2] for layer in gradients] for start in (0, 1))
    by_even, by_odd = fused(even, gcav.VARIANCE_WEIGHT), fused(odd, gcav.VARIANCE_WEIGHT)
    rises = tcav_scores(odd, by_even) * len(odd[0]) + tcav_scores(even, by_odd) * len(even[0])
    fitted = (tcav_scores(even, by_even) + tcav_scores(odd, by_odd)).mean(dim=1) / 2
    both = [torch.cat(halves) for halves in zip(by_even, by_odd, strict=True)]
    blind = {
        "tcav": cavs,
        "plain_mean": plain_mean(cavs),
        "gcav_without_variance_loss": fused(gradients, 0),
        "mean_embedding": coders.decode(aligned.mean(dim=0)),
    }
    ways = {name: _Way(found, tcav_scores(gradients, found)) for name, found in blind.items()}
    return ways | {"gcav": _Way(both, rises / len(gradients[0]), spread(fitted)["std"])}


def _measure(
    layers: Sequence[str],
    ways: Mapping[str, _Way],
    by_chance: Mapping[str, _Way] | None,
    examples: Split,
    others: Split,
) -> dict[str, ScoresByLayer]:
    sides = zip(examples.fitted.rows, others.fitted.rows, strict=True)
    centres = [(first.mean(dim=0) + second.mean(dim=0)) / 2 for first, second in sides]

    def held_out_aucs(way: _Way) -> Tensor:
        ranked = (cosines(s.held_out.rows, centres, way.directions) for s in (examples, others))
        return auc(*ranked).mean(dim=1)

    aucs = {name: held_out_aucs(way) for name, way in ways.items()}
    return {
        name: ScoresByLayer(
            scores=way.scores.mean(dim=1).tolist(),
            deviations=way.scores.std(dim=1).tolist(),
            **spread(way.scores.mean(dim=1)),
            fitted_std=way.fitted_std,
            aucs=aucs[name].tolist(),
            auc=float(aucs[name].mean()),
            weak_layers=[
                layer
                for layer, loss in zip(layers, aucs["tcav"] - aucs[name], strict=True)
                if loss > AUC_MARGIN
            ],
            p_against_random_concept=(
                welch(way.scores.mean(dim=0), by_chance[name].scores.mean(dim=0))
                if by_chance
                else None
            ),
        )
        for name, way in ways.items()
    }


def _default(by_layer: Mapping[str, ScoresByLayer]) -> Fusion:
    """The plain mean, unless GCAV keeps the concept and is steadier, or alone keeps it."""
    fused, plain, least = (
        by_layer["gcav"],
        by_layer["plain_mean"],
        by_layer["tcav"].auc - AUC_MARGIN,
    )
    is_better = plain.auc < least or fused.std < plain.std - _SPREAD_MARGIN
    return "gcav" if fused.auc >= least and is_better else "plain_mean"
