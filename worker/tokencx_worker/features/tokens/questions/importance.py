"""Which tokens of an image speak for a concept, and which do so across the concept's images."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption
from tokencx_worker.engine.methods.gradients.noise import under_noise
from tokencx_worker.features.tokens.context import draws_from
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.file import TRAIN, digest_of
from tokencx_worker.passes.progress import Steps
from tokencx_worker.passes.resuming import digest

_AT_ONCE = 10  # noisy grids in a pass
_KEPT_TOGETHER = 64  # images whose scores share a file


@dataclass(frozen=True)
class Scoring:
    top: int = 20  # positions that explain an image
    keep: int = 100  # tokens that explain a concept
    samples: int = 20
    noise: float = 0.2  # as a share of the range of the image's embedding
    seed: int = 0


@dataclass(frozen=True)
class TokenSet:
    concept: int
    chosen: Tensor  # [entries]: how often each was among an image's top positions
    seen: Tensor  # [entries]: how often each occurs in the concept's training images
    keep: int

    @property
    def tokens(self) -> Tensor:
        return commonest(self.chosen, self.keep)

    @property
    def frequent(self) -> Tensor:
        """Return a concept's most frequent tokens, which are the baseline."""
        return commonest(self.seen, self.keep)


def importance(run: ExtractorRun, grid: Tensor, concept: int, scoring: Scoring) -> Tensor:
    """TIS: the largest channel of the concept logit's smoothed gradient. [rows, columns]."""

    def gradients_of(points: Iterator[Tensor]) -> Iterator[Tensor]:
        while batch := list(islice(points, _AT_ONCE)):
            with torch.enable_grad():
                noisy = torch.stack(batch).requires_grad_()
                logits = run.network(noisy.permute(0, 3, 1, 2))
                gradients = torch.autograd.grad(logits[:, concept].sum(), noisy)[0]
            yield from gradients

    point = run.codebook[grid.to(run.context.device)]
    sigma = scoring.noise * float(point.max() - point.min())
    draws = draws_from(scoring.seed, digest_of(grid))
    found = under_noise(gradients_of, point, scoring.samples, draws, sigma)
    return found.mean.amax(dim=-1).float().cpu()


def scores_of(run: ExtractorRun, groups: Sequence[Tensor], scoring: Scoring) -> list[Tensor]:
    """For each group of image numbers, [images, positions], each image for its own concept."""
    file = run.file
    steps = Steps(run.context.on_progress, sum(map(len, groups)), "images scored")

    def of_part(images: list[int]) -> Tensor:
        key = digest((run.identity, scoring.samples, scoring.noise, scoring.seed, images))
        if found := run.cache.find(key):
            steps.advance(len(images))
            return found["scores"]
        maps = []
        for image in images:
            maps.append(importance(run, file.tokens[image], int(file.labels[image]), scoring))
            steps.advance()
        return run.cache.put(key, {"scores": torch.stack(maps).flatten(1)})["scores"]

    return [
        torch.cat([of_part(part.tolist()) for part in group.split(_KEPT_TOGETHER)])
        for group in groups
    ]


def token_sets(run: ExtractorRun, concepts: Sequence[int], scoring: Scoring) -> list[TokenSet]:
    """Return each concept's token set, from the training images alone."""
    require_positions(run, scoring.top)
    file = run.file
    groups = [file.images(TRAIN, concept=concept) for concept in concepts]
    count = partial(torch.bincount, minlength=len(file.codebook))
    sets = []
    for concept, images, scores in zip(
        concepts, groups, scores_of(run, groups, scoring), strict=True
    ):
        tokens = file.tokens[images].flatten(1)
        chosen = tokens.gather(1, ranked(scores)[:, : scoring.top])
        sets.append(
            TokenSet(concept, count(chosen.flatten()), count(tokens.flatten()), scoring.keep)
        )
    return sets


def ranked(values: Tensor) -> Tensor:
    """Return the indices along the last axis by falling value. The lower index wins a tie."""
    return values.argsort(dim=-1, descending=True, stable=True)


def commonest(counts: Tensor, keep: int) -> Tensor:
    order = ranked(counts)[:keep]
    return order[counts[order] > 0]


def require_positions(run: ExtractorRun, count: int) -> None:
    if count >= (positions := math.prod(run.file.grid)):
        raise InvalidOption(
            f"An image has {positions} positions, so {count} of them choose nothing; ask for fewer."
        )


def explain_concepts(run: ExtractorRun, names: Sequence[str], scoring: Scoring) -> dict[str, Any]:
    file = run.file
    concepts = list(dict.fromkeys(map(file.concept, names))) or range(len(file.concepts))

    def rows(found: TokenSet, tokens: Tensor) -> list[dict[str, int]]:
        return [
            {
                "token": token,
                "chosen": int(found.chosen[token]),
                "in_concept": int(found.seen[token]),
                "in_all": int(run.counts[token]),
            }
            for token in tokens.tolist()
        ]

    return {
        "scoring": asdict(scoring),
        "concepts": [
            {
                "concept": file.title(found.concept),
                "images": len(file.images(TRAIN, concept=found.concept)),
                "accuracy": run.record.accuracy_by_concept[found.concept],
                "tokens": rows(found, found.tokens),
                "frequent": rows(found, found.frequent),
                "shared": int(torch.isin(found.tokens, found.frequent).sum()),
            }
            for found in token_sets(run, concepts, scoring)
        ],
    }
