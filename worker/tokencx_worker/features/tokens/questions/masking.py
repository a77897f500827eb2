"""Does blacking out the chosen tokens hurt a judge more than blacking out as many others?"""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Image
from torch import Tensor

from tokencx_core.errors import BucketUnreachable, InvalidOption, TokencxError, option
from tokencx_worker.engine.networks import heads
from tokencx_worker.features.statistics import average, difference
from tokencx_worker.features.tokens.context import draws_from
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.file import TEST, digest_of
from tokencx_worker.features.tokens.pictures import Pictures, masked
from tokencx_worker.features.tokens.questions.importance import (
    Scoring,
    TokenSet,
    ranked,
    require_positions,
    scores_of,
    token_sets,
)
from tokencx_worker.features.tokens.questions.judge import Judge
from tokencx_worker.passes.cache import Tensors
from tokencx_worker.passes.progress import Skipped, Steps
from tokencx_worker.passes.resuming import digest

CHOSEN = "chosen"
SIZES = 5, 20, 50

Masks = dict[tuple[int | None, str], Tensor]  # by size (None: the token set's) and by method
ByImage = dict[str, float]


def check(
    run: ExtractorRun,
    pictures: Pictures,
    judge_name: str,
    scoring: Scoring,
    *,
    sizes: Sequence[int] = (),
    concepts: Sequence[str] = (),
    per_concept: int | None = None,
    pairs: Sequence[str] = (),
) -> dict[str, Any]:
    """Mask the chosen tokens of the test images, and measure how far the judge's score drops."""
    file = run.file
    pictures.require()
    sizes = sorted(set(sizes)) or [size for size in SIZES if size < file.tokens[0].numel()]
    require_positions(run, max(sizes, default=0))
    wanted = list(dict.fromkeys(map(file.concept, concepts))) or range(len(file.concepts))
    wanted = [concept for concept in wanted if len(file.images(TEST, concept=concept))]
    judge = Judge(run.context, judge_name, file, wanted, pairs)
    groups = [file.images(TEST, concept=concept)[:per_concept] for concept in wanted]
    sets = token_sets(run, wanted, scoring)
    scores, controls = (scores_of(each, groups, scoring) for each in (run, run.untrained()))

    def judged(picture: Image, concept: int, masks: Masks) -> Tensor:
        """[1 + masks, 2]: the probability and the logit, first of the whole image."""
        cells, target = torch.stack(list(masks.values())), judge.classes[concept]

        def compute() -> Tensors:
            logits = judge.logits([picture, *(masked(picture, c.view(file.grid)) for c in cells)])
            chances = heads.scores(logits, judge.spec.activation)
            return {"seen": torch.stack([chances, logits], dim=2)[:, target]}

        pixels = torch.frombuffer(bytearray(picture.tobytes()), dtype=torch.uint8)
        key = judge.fingerprint, judge.spec.model_dump_json(), target, digest_of(pixels, cells)
        return run.cache.get(digest((*key, *(judge.spec.sides or ()))), compute)["seen"]

    found: list[_Judged] = []
    steps = Steps(run.context.on_progress, sum(map(len, groups)), "images judged")
    for tokens, group, own, control in zip(sets, groups, scores, controls, strict=True):
        for at, image in enumerate(group.tolist()):
            masks = masks_of(file.tokens[image], own[at], control[at], tokens, sizes, scoring)
            try:
                picture = pictures.image(image)
            except BucketUnreachable:
                raise
            except TokencxError as error:
                run.context.on_progress(Skipped(Path(file.name(image)), error.detail, error.code))
            else:
                found.append((image, masks, judged(picture, tokens.concept, masks)))
            steps.advance()
    if not found:
        raise InvalidOption("No test image of these concepts can be read.")
    probability = sum(float(seen[0, 0]) for *_, seen in found) / len(found)
    if probability < 0.1:
        run.context.say(
            f"{judge_name} gives the unmasked images their class at {probability:.3f}, so it has "
            f"little to lose; check its classes, and {option('as')}."
        )
    firsts = {int(file.labels[image]): (image, masks) for image, masks, _ in reversed(found)}
    return {
        "judge": judge_name,
        "classes": {file.title(concept): judge.label(concept) for concept in wanted},
        "scoring": asdict(scoring),
        "images": len(found),
        "probability": probability,
        "levels": [_level(found, size) for size in (*sizes, None)],
        "examples": [
            {
                "image": image,
                "name": file.name(image),
                "masks": [
                    {"size": size, "method": method, "places": cells.nonzero()[:, 0].tolist()}
                    for (size, method), cells in masks.items()
                ],
            }
            for image, masks in sorted(firsts.values(), key=lambda first: first[0])[:10]
        ],
    }


def masks_of(
    grid: Tensor,
    scores: Tensor,
    control: Tensor,
    found: TokenSet,
    sizes: Sequence[int],
    scoring: Scoring,
) -> Masks:
    """bool [positions] each. At one size, all but `frequency_set` cover the same area."""
    tokens = grid.flatten()
    shuffled = torch.randperm(len(tokens), generator=draws_from(scoring.seed, digest_of(grid), "m"))
    rows, columns = (torch.linspace(1 - side, side - 1, side).square() for side in grid.shape)
    merits = {
        "random": torch.zeros(len(tokens)),
        "frequency": found.seen[tokens],
        "centre": -(rows[:, None] + columns).flatten(),
    }
    # Ties fall at random, or they would favour the top of the image.
    rivals = {name: shuffled[ranked(merit[shuffled])] for name, merit in merits.items()}
    first = partial(_first, len(tokens))
    orders = {CHOSEN: ranked(scores), **rivals, "untrained": ranked(control)}
    masks: Masks = {(n, name): first(order, n) for n in sizes for name, order in orders.items()}
    masks[None, CHOSEN] = in_set = torch.isin(tokens, found.tokens)
    masks |= {(None, name): first(order, int(in_set.sum())) for name, order in rivals.items()}
    masks[None, "frequency_set"] = torch.isin(tokens, found.frequent)
    return masks


def _first(positions: int, order: Tensor, count: int) -> Tensor:
    return torch.isin(torch.arange(positions), order[:count])


_Judged = tuple[int, Masks, Tensor]


def _level(found: list[_Judged], size: int | None) -> dict[str, Any]:
    keys = list(found[0][1])

    def drops(method: str, column: int) -> ByImage:
        row = 1 + keys.index((size, method))
        return {str(image): float(seen[0, column] - seen[row, column]) for image, _, seen in found}

    def describe(method: str) -> dict[str, Any]:
        row: dict[str, Any] = {
            "area": sum(int(masks[size, method].sum()) for _, masks, _ in found) / len(found)
        }
        for column, name in enumerate(("probability", "logit")):
            own = drops(method, column)
            lead = difference(drops(CHOSEN, column), own, median=False)
            row[name] = {
                "drop": asdict(average(own, median=False)),
                "lead": asdict(lead) if lead and method != CHOSEN else None,
            }
        return row

    return {"size": size, "methods": {name: describe(name) for n, name in keys if n == size}}
