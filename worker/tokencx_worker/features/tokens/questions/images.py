"""Single images and single tokens."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import cache
from typing import Any

import torch
from torch import Tensor

from tokencx_core.errors import InvalidOption
from tokencx_core.images.files import is_file
from tokencx_core.storage.buckets import as_path
from tokencx_worker.features.tokens.extractor.run import ExtractorRun
from tokencx_worker.features.tokens.inputs.encoding import encoder_of, quantise
from tokencx_worker.features.tokens.inputs.file import NO_CONCEPT
from tokencx_worker.features.tokens.pictures import Pictures
from tokencx_worker.features.tokens.questions.importance import (
    Scoring,
    importance,
    ranked,
    require_positions,
)

NEAREST = 12  # patches that show a token


def explain_images(
    run: ExtractorRun, names: Sequence[str], concept: str | None, scoring: Scoring
) -> dict[str, Any]:
    """Score each token of the named images, which are in the token file or are new photos."""
    file, found = run.file, []
    require_positions(run, scoring.top)
    asked = None if concept is None else file.concept(concept)
    encoder, untrained = cache(lambda: encoder_of(run.context, file)), run.untrained()
    for name in names:
        if name not in file.photos and is_file(as_path(name)):
            pixels = encoder().pixels(
                run.context.photo(as_path(name), encoder().side, encoder().bit_depth)
            )
            grid, _ = quantise(encoder(), encoder().features(pixels), file.codebook)
            image, own = None, NO_CONCEPT
        else:
            image = file.image(name)
            grid, own, name = file.tokens[image], int(file.labels[image]), file.name(image)
        explained = _explain(run, untrained, grid, own if asked is None else asked, scoring)
        found.append({"name": name, "image": image, **explained})
    return {"scoring": asdict(scoring), "images": found}


def describe_tokens(run: ExtractorRun, pictures: Pictures, tokens: Sequence[int]) -> dict[str, Any]:
    file = run.file
    pictures.require()
    if outside := [token for token in tokens if not 0 <= token < len(file.codebook)]:
        raise InvalidOption(f"There is no token {outside[0]}; use 0 to {len(file.codebook) - 1}.")

    def describe(token: int) -> dict[str, Any]:
        counts = (file.tokens == token).sum(dim=(1, 2))
        by_concept = [int(counts[file.labels == at].sum()) for at in range(len(file.concepts))]
        order = sorted(range(len(by_concept)), key=lambda at: -by_concept[at])
        return {
            "token": token,
            "count": int(counts.sum()),
            "by_concept": {file.title(at): by_concept[at] for at in order if by_concept[at]},
            "nearest": [
                {"image": image, "name": file.name(image), "row": row, "column": column}
                for image, row, column in pictures.nearest(token, NEAREST)
            ],
        }

    return {"tokens": [describe(token) for token in dict.fromkeys(tokens)]}


def _explain(
    run: ExtractorRun, untrained: ExtractorRun, grid: Tensor, concept: int, scoring: Scoring
) -> dict[str, Any]:
    probabilities = run.logits(grid[None])[0].softmax(dim=0)
    predicted = int(probabilities.argmax())
    concept = predicted if concept == NO_CONCEPT else concept
    scores = importance(run, grid, concept, scoring)
    control = importance(untrained, grid, concept, scoring)
    places, others = (ranked(each.flatten())[: scoring.top] for each in (scores, control))
    return {
        "concept": run.file.title(concept),
        "probability": float(probabilities[concept]),
        "predicted": run.file.title(predicted),
        "top": [
            {"row": r, "column": c, "token": int(grid[r, c]), "score": float(scores[r, c])}
            for r, c in (divmod(place, grid.shape[1]) for place in places.tolist())
        ],
        "shared_with_untrained": int(torch.isin(places, others).sum()),
        "tokens": grid.tolist(),
        "scores": scores.tolist(),
    }
