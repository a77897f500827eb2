"""For an error: which of the predicted class's things pulled it away from the true class."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from tokencx_worker.auditing.survey import Survey, Surveyed
from tokencx_worker.engine.contributions import LEAST_STRENGTH, contributions

_LEAST_SHARE = 0.1


@dataclass(frozen=True)
class Pulling:
    concepts: tuple[int, ...]
    share: float
    contribution: float | None


def pulls(
    survey: Survey, photo: Surveyed, groups: Sequence[tuple[int, ...]], *, weighed: bool
) -> list[Pulling]:
    """The strongest first. `groups` part the predicted class's concepts into things.

    To be `weighed` costs up to 32 passes through the model.
    """
    maps = survey.maps(photo, photo.predicted).reshape(survey.bank.rank, -1)
    if not maps.any():
        return []
    joint = np.stack([maps[list(group)].sum(axis=0) for group in groups])
    shares = joint.sum(axis=1) / joint.sum()
    kept = np.flatnonzero(shares >= min(_LEAST_SHARE, shares.max()))
    if not weighed:
        found = [Pulling(groups[at], float(shares[at]), None) for at in kept]
        return sorted(found, key=lambda pull: -pull.share)

    pixels = photo.subject.pixels()

    def margin_without(left_out: Tensor) -> Tensor:
        logits = survey.passes.logits_without(pixels, left_out)
        return logits[:, photo.predicted] - logits[:, photo.classes[0]]

    owned = (joint.argmax(axis=0) == kept[:, None]) & (joint[kept] >= LEAST_STRENGTH * joint.max())
    values = contributions(margin_without, torch.from_numpy(owned)).values.tolist()
    by_value = sorted(zip(values, kept.tolist(), strict=True), reverse=True)
    return [Pulling(groups[at], float(shares[at]), value) for value, at in by_value]
