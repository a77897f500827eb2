"""What a thing does to the model: pasted on other classes' photos, and painted over in its own."""

import random
from collections.abc import Container, Mapping
from dataclasses import dataclass
from itertools import chain, cycle, islice, zip_longest

import numpy as np
import torch
from torch import Tensor

from tokencx_core.schemas.audit import Rate
from tokencx_worker.features.audit.concept_groups import LEAST_PHOTOS, Thing
from tokencx_worker.features.audit.pasting import Cutout, erase, paste, widened
from tokencx_worker.features.audit.survey import Survey, Surveyed
from tokencx_worker.validation.rates import rate, sure_gap

_PHOTOS = 20  # to paste on, and to paint over
_DONORS = 8
_NO_LIFT = 0.05
_HOST_CLASSES = 3  # or more, where those have too few photos


@dataclass(frozen=True)
class Trial:
    signs: Mapping[str, float | None]  # fields of `Signs`
    accuracy: Mapping[str, Rate | None]  # and of `Accuracies`


def try_out(
    survey: Survey,
    thing: Thing,
    shown: Mapping[Surveyed, float],
    others: Mapping[Thing, Container[Surveyed]],
    seed: int,
) -> Trial:
    """`others` are the class's other things, with the photos that show each."""

    def cut(photo: Surveyed) -> Cutout:
        """With a rim, but for what is another thing's: a background must not bring a logo along."""
        patches = thing.patches(survey, photo)
        taken = [other.patches(survey, photo) for other in others if photo in others[other]]
        rim = widened(patches) & ~np.any(taken, axis=0)
        return Cutout(photo.subject.pixels(), patches | rim)

    draws, own = random.Random(seed), thing.class_id
    carriers = [photo for photo in survey.by_class.get(own, []) if photo in shown]
    carriers = draws.sample(carriers, min(len(carriers), _PHOTOS))
    wiped = survey.passes.logits([erase(cut(photo)) for photo in carriers])
    erased = rate(_are_right(carriers, wiped))
    loss = sure_gap(rate(photo.is_right for photo in carriers), erased)
    if len(hosts := _hosts(survey, own, shown, draws)) < LEAST_PHOTOS:
        return Trial({"loss": loss}, {"erased": erased})

    cutouts = [*map(cut, thing.examples[:_DONORS])]
    pixels = [host.subject.pixels() for host in hosts]
    pasted = survey.passes.logits([*map(paste, cycle(cutouts), pixels)])
    rivals = torch.tensor([host.classes[0] for host in hosts])[:, None]

    def margin(logits: Tensor) -> float:
        """Of the class over each host's own. logits: [hosts, classes]."""
        return float((logits[:, own] - logits.gather(1, rivals)[:, 0]).mean())

    before = torch.stack([host.logits for host in hosts])
    typical = torch.stack([photo.logits for photo in thing.examples]).mean(dim=0)
    way = margin(typical.expand_as(before)) - margin(before)
    control, has_flipped = before, (pasted.argmax(dim=1) == own) & (before.argmax(dim=1) != own)
    if has_flipped.any() or margin(pasted) - margin(before) > _NO_LIFT * way:
        # A paste also hides part of its host, and that alone may be what moved the model.
        places = (cutout.patches for cutout in cycle(cutouts))
        control = survey.passes.logits([*map(erase, map(Cutout, pixels, places))])
    lift = (margin(pasted) - max(margin(control), margin(before))) / way if way > 0 else 0
    is_free = (before.argmax(dim=1) != own) & (control.argmax(dim=1) != own)
    flips = has_flipped[is_free]
    signs = {
        "lift": min(max(lift, 0.0), 1.0),
        "flips": float(flips.float().mean()) if len(flips) >= LEAST_PHOTOS else None,
        "loss": loss,
    }
    accuracy = {
        "before_pasting": rate(host.is_right for host in hosts),
        "pasted": rate(_are_right(hosts, pasted)),
        "erased": erased,
    }
    return Trial(signs, accuracy)


def _are_right(photos: list[Surveyed], logits: Tensor) -> list[bool]:
    predicted = logits.argmax(dim=1).tolist()
    return [best in photo.classes for photo, best in zip(photos, predicted, strict=True)]


def _hosts(
    survey: Survey, class_id: int, shown: Mapping[Surveyed, float], draws: random.Random
) -> list[Surveyed]:
    """Photos without the thing, from the likest classes in turn."""
    classes: list[list[Surveyed]] = []
    for other in survey.likest(class_id):
        if len(classes) >= _HOST_CLASSES and sum(map(len, classes)) >= _PHOTOS:
            break
        free = [p for p in survey.by_class[other] if p not in shown and class_id not in p.classes]
        classes.append(draws.sample(free, len(free)))
    in_turns = dict.fromkeys(filter(None, chain(*zip_longest(*classes))))
    return list(islice(in_turns, _PHOTOS))
