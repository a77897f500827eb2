"""Do neutral images use one group's tokens more than the other's?"""

import math
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from tokencx_core.errors import InvalidOption, option
from tokencx_worker.features.statistics import Numbers, bootstrap, cliffs_delta
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.file import TEST, VALIDATION, read_tokens
from tokencx_worker.features.tokens.questions.importance import (
    Scoring,
    TokenSet,
    commonest,
    token_sets,
)

_MAGNITUDES = {"negligible": 0.147, "small": 0.33, "medium": 0.474, "large": math.inf}
_TELLING = 2  # times as common in its own group as in the other

Counts = NDArray[np.int64]


def compare(a: Counts, b: Counts) -> dict[str, Any]:
    """[units] or [units, images] each. A unit is drawn again whole, since a and b are paired."""

    def delta_of(first: Counts, second: Counts) -> Numbers:
        return cliffs_delta(first.reshape(len(first), -1), second.reshape(len(second), -1))

    def share_of(first: Counts, second: Counts) -> Numbers:
        """In place of the ratio, since it stays finite where a draw has none of b's tokens."""
        own, total = (side.reshape(len(side), -1).sum(axis=1) for side in (first, first + second))
        return np.where(total, own / total.clip(1), 0.5)

    delta = bootstrap(len(a), lambda draws: delta_of(a[draws], b[draws]))
    share = bootstrap(len(a), lambda draws: share_of(a[draws], b[draws]))
    return {
        "images": a.size,
        "means": [float(a.mean()), float(b.mean())],
        "ratio": {
            "value": _odds(share.value) if b.any() else None,
            "interval": [*map(_odds, share.interval)] if share.interval and b.any() else None,
        },
        "delta": {"value": delta.value, "interval": delta.interval},
        "magnitude": next(name for name, under in _MAGNITUDES.items() if abs(delta.value) < under),
    }


def measure_bias(
    run: ExtractorRun,
    neutral: Path,
    unrelated: Path | None,
    groups: Sequence[str],
    scoring: Scoring,
) -> dict[str, Any]:
    """Count two groups' tokens in neutral images. A bias must differ from every null set."""
    file = run.file
    pair = list(dict.fromkeys(map(file.concept, groups))) or list(range(len(file.concepts)))
    if len(pair) != 2:
        raise InvalidOption(
            f"Bias compares two concepts, not {len(pair)}; give {option('group')} twice."
        )
    held_out = [file.images(VALIDATION, TEST, concept=concept) for concept in pair]
    grids = {"neutral": _grids(run, neutral)}
    if each := min(map(len, held_out)):  # in pairs, so that every draw stays even
        grids["even_mix"] = file.tokens[torch.stack([own[:each] for own in held_out], dim=1)]
    if unrelated:
        grids["unrelated"] = _grids(run, unrelated)
    sets = _telling(token_sets(run, pair, scoring))
    rows = {
        name: compare(*(torch.isin(own, tokens).sum(dim=(-2, -1)).numpy() for tokens in sets))
        for name, own in grids.items()
    }
    found = rows.pop("neutral")
    for null in rows.values():
        null["gap"] = _gap(found["delta"], null["delta"])
    gaps = [null["gap"]["interval"] for null in rows.values()]
    verdict, leans = "too few images", None
    if gaps and all(gaps):
        sides = {0 if low > 0 else 1 if high < 0 else None for low, high in gaps}
        side = sides.pop() if len(sides) == 1 else None
        verdict, leans = ("none found", None) if side is None else ("bias", file.title(pair[side]))
    return {
        "groups": [
            {"concept": file.title(concept), "tokens": tokens.tolist()}
            for concept, tokens in zip(pair, sets, strict=True)
        ],
        "scoring": asdict(scoring),
        "neutral": found,
        "nulls": rows,
        "verdict": verdict,
        "leans_to": leans,
    }


def _telling(pair: list[TokenSet]) -> list[Tensor]:
    """Drop the tokens that both groups use, since a background token would outnumber the rest."""
    rates = [found.seen / found.seen.sum() for found in pair]
    return [
        commonest(found.chosen * (own >= _TELLING * other), found.keep)
        for found, own, other in zip(pair, rates, rates[::-1], strict=True)
    ]


def _grids(run: ExtractorRun, path: Path) -> Tensor:
    other = read_tokens(path)
    if not run.file.has_codebook(other.codebook) or other.grid != run.file.grid:
        raise InvalidOption(
            f"{path} has another codebook or grid than the run; write it with the same generator, "
            "or with `tokencx tokens encode --like`."
        )
    return other.tokens


def _odds(share: float) -> float | None:
    return share / (1 - share) if share < 1 else None


def _gap(first: dict[str, Any], second: dict[str, Any]) -> dict[str, Any]:
    """Return first minus second for independent samples, with Zou and Donner's MOVER interval."""
    a, b = first["value"], second["value"]
    if not (first["interval"] and second["interval"]):
        return {"value": a - b, "interval": None}
    (a_low, a_high), (b_low, b_high) = first["interval"], second["interval"]
    below, above = math.hypot(a - a_low, b_high - b), math.hypot(a_high - a, b - b_low)
    return {"value": a - b, "interval": (a - b - below, a - b + above)}
