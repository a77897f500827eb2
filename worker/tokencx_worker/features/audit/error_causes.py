"""For an error: which of the predicted class's things pulled it away from the true class."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokencx_worker.engine.concepts.contributions import contributions
from tokencx_worker.features.audit.concept_groups import Thing
from tokencx_worker.features.audit.pasting import Mask, patches_of, widened
from tokencx_worker.features.audit.survey import Survey, Surveyed

_LEAST_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Pulling:
    concepts: tuple[int, ...]
    share: float
    patches: Mask
    contribution: float | None = None


def pulls(
    survey: Survey, photo: Surveyed, groups: Mapping[tuple[int, ...], Thing | None]
) -> list[Pulling]:
    """By falling share. `groups` part the predicted class's concepts, each with its thing if the
    photo shows that: a map may peak on one patch of a mark, and the thing covers the rest."""
    maps = survey.maps(photo, photo.predicted)
    if not maps.any():
        return []
    shares = {group: float(maps[list(group)].sum() / maps.sum()) for group in groups}
    least = min(_LEAST_SHARE, max(shares.values()))
    found, is_free = [], np.ones(maps.shape[1:], bool)
    for group in sorted((g for g in groups if shares[g] >= least), key=lambda g: -shares[g]):
        patches = patches_of(maps, group)
        if thing := groups[group]:
            patches |= widened(thing.patches(survey, photo))
        found.append(Pulling(group, shares[group], patches & is_free))
        is_free &= ~patches
    return found


def weighed(survey: Survey, photo: Surveyed, found: list[Pulling]) -> list[Pulling]:
    """With their contributions, and in that order. It costs about 32 passes at most."""
    pixels = photo.subject.pixels()

    def margin_without(left_out: Tensor) -> Tensor:
        logits = survey.passes.logits_without(pixels, left_out)
        return logits[:, photo.predicted] - logits[:, photo.classes[0]]

    patches = torch.from_numpy(np.stack([pull.patches.ravel() for pull in found]))
    values = contributions(margin_without, patches).values.tolist()
    order = sorted(range(len(found)), key=lambda at: -values[at])
    return [replace(found[at], contribution=values[at]) for at in order]
