"""Chooses a model's preprocessing among the usual settings, by accuracy on labelled photos."""

import random
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from tokencx_core.catalog import IMAGENET, ModelSpec
from tokencx_core.datasets import Entry, read_dataset
from tokencx_core.errors import InvalidOption, option
from tokencx_core.images import Photo, model_input
from tokencx_worker.engine.methods.backbone import Backbone
from tokencx_worker.engine.networks.heads import give_both_sides, scores
from tokencx_worker.models.checkpoint import Choices
from tokencx_worker.models.converting import ConvertedModel
from tokencx_worker.models.loading import network_of
from tokencx_worker.models.preprocessing import CLIP, centre_crop, triple
from tokencx_worker.passes.progress import OnProgress, Steps
from tokencx_worker.passes.reading import PhotoReader, announce, readable

_LEVELS = (
    (IMAGENET["mean"], IMAGENET["std"]),
    (triple(0.5), triple(0.5)),
    (triple(0), triple(1)),
    (CLIP["image_mean"], CLIP["image_std"]),
)
_GREY_LEVELS = (triple(0.449), triple(0.226)), *_LEVELS[1:3]
_SIDES = 224, 32, 64, 128, 256, 384
_CROPS = 0.0, 0.875, 1.0
_LEAST_PHOTOS, _MOST_PHOTOS = 20, 120


class _Score(NamedTuple):
    right: Tensor  # bool [photos]
    loss: float

    @property
    def rank(self) -> tuple[int, float]:
        return int(self.right.sum()), -self.loss


def choose_preprocessing(
    model: ConvertedModel, choices: Choices, folder: Path, on_progress: OnProgress
) -> tuple[Choices, list[str]]:
    """Return the choices with the most accurate preprocessing, and notes on what was tried.

    One setting is varied at a time: the size, the normalization, and then the crop. The log loss
    breaks ties. A crop hides the photo's border from every explanation, so it must be clearly
    better than the whole photo.
    """
    spec = model.spec
    if not spec.has_head or spec.activation == "regression":
        raise InvalidOption(f"{option('choose_by')} needs a model that chooses among classes.")
    photos = _labelled_photos(spec, folder, on_progress)
    network = network_of(spec, model.weights)
    if spec.sides:
        give_both_sides(network, spec.sides)
    steps = dict(_candidates(model, choices))
    progress = Steps(on_progress, len(photos) * sum(map(len, steps.values())))
    tried: dict[str, _Score] = {}

    def score(own: Choices) -> _Score:
        if (text := _described(own)) not in tried:
            tried[text] = _score(network, _with(spec, own), photos)
        progress.advance(len(photos))
        return tried[text]

    best = replace(
        choices,
        input_size=spec.size,
        mean=spec.mean,
        std=spec.std,
        crop=choices.crop or 0.0,
        resample=spec.resample,
    )
    for step, options in steps.items():
        found = [(score(own := replace(best, **each)), own) for each in options]
        winner = max(found, key=lambda pair: pair[0].rank)
        best = (found[0] if step == "crop" and not _beats(winner[0], found[0][0]) else winner)[1]
    chosen = tried.get(_described(best)) or score(best)
    commonest = max(Counter(entry.class_ids for entry, _ in photos).values())
    if chosen.right.sum() <= commonest < len(photos) or not chosen.right.any():
        raise InvalidOption(
            f"At best the model is right on {int(chosen.right.sum())} of {len(photos)} photos, "
            f"which a constant answer achieves too. Check the order of {option('labels')}, or give "
            f"the {option('mean')} and {option('std')} of its training."
        )
    notes = [
        f"{_described(best)} is chosen: it is right on {int(chosen.right.sum())} of "
        f"{len(photos)} photos."
    ]
    for text, other in sorted(tried.items(), key=lambda pair: pair[1].rank, reverse=True):
        if other is not chosen:
            doubt = "" if _beats(chosen, other) else ", which these photos cannot tell apart"
            notes.append(f"{text} is right on {int(other.right.sum())}{doubt}.")
    return best, notes


def written(values: Sequence[float]) -> str:
    """Return a mean or a std as its flag takes it."""
    return ",".join(f"{value:.4g}" for value in (values[:1] if len({*values}) == 1 else values))


def _candidates(
    model: ConvertedModel, choices: Choices
) -> Iterator[tuple[str, list[dict[str, Any]]]]:
    if "input_size" in model.unknown and model.spec.architecture_args.get("variant") != "recorded":
        yield "size", [{"input_size": (side, side)} for side in _SIDES]
    if not (choices.mean and choices.std):
        usual = (model.spec.mean, model.spec.std), *(_GREY_LEVELS if model.is_grey else _LEVELS)
        yield "levels", [{"mean": choices.mean or m, "std": choices.std or s} for m, s in usual]
    if choices.crop is None:
        yield "crop", [{"crop": crop} for crop in _CROPS]


def _labelled_photos(
    spec: ModelSpec, folder: Path, on_progress: OnProgress
) -> list[tuple[Entry, Photo]]:
    dataset = read_dataset(folder, spec.classes)
    announce(dataset, on_progress)
    entries = [entry for entry in dataset.entries if entry.class_ids]
    entries = random.Random(0).sample(entries, min(len(entries), _MOST_PHOTOS))
    side = max(*_SIDES, spec.photo_side)
    photos = [*readable(entries, lambda e: (e, PhotoReader().photo(e, side)), on_progress)]
    if len(photos) < _LEAST_PHOTOS:
        raise dataset.refusal(
            f"{dataset} has {len(photos)} photos with one of the model's labels, and the choice "
            f"needs {_LEAST_PHOTOS}; add more, and give the model's {option('labels')}."
        )
    return photos


def _with(spec: ModelSpec, choices: Choices) -> ModelSpec:
    assert choices.input_size
    crop = centre_crop(choices.input_size, choices.crop) if choices.crop else None
    size = dict(zip(("input_size", "input_width"), choices.input_size, strict=True))
    return spec.model_copy(update=size | {"crop": crop, "mean": choices.mean, "std": choices.std})


def _score(network: Any, spec: ModelSpec, photos: Sequence[tuple[Entry, Photo]]) -> _Score:
    backbone, likelihoods, right = Backbone(network, spec.mean, spec.std, plain_vit=False), [], []
    for entry, photo in photos:
        image = backbone.normalise(torch.from_numpy(model_input(photo, spec)))
        try:
            own = scores(backbone.logits(image[None])[0], spec.activation)
        except (RuntimeError, AssertionError):  # the network does not take this size
            return _Score(torch.zeros(len(photos), dtype=torch.bool), np.inf)
        right.append(int(own.argmax()) in entry.class_ids)
        likelihoods.append(float(own[[*entry.class_ids]].mean()))
    return _Score(torch.tensor(right), -float(np.log(np.clip(likelihoods, 1e-6, 1)).mean()))


def _beats(first: _Score, second: _Score) -> bool:
    """McNemar's test at the level of 5 %."""
    won, lost = int((first.right & ~second.right).sum()), int((second.right & ~first.right).sum())
    return bool(won - lost > 1.96 * (won + lost) ** 0.5)


def _described(choices: Choices) -> str:
    assert choices.input_size and choices.mean and choices.std
    flags = {
        "input_size": "x".join(map(str, dict.fromkeys(choices.input_size))),
        "mean": written(choices.mean),
        "std": written(choices.std),
        "crop": f"{choices.crop:g}",
    }
    return " ".join(option(name, value) for name, value in flags.items())
