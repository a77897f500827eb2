"""For an error: which of the predicted class's concept groups pulled it from the true class."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from tokencx_worker.engine.concepts.contributions import contributions
from tokencx_worker.engine.networks.vit import SplitViT
from tokencx_worker.features.audit.bank import BankMaps
from tokencx_worker.features.audit.concept_groups import ConceptGroup
from tokencx_worker.features.audit.pasting import Mask, patches_of, widened
from tokencx_worker.features.audit.survey import Survey, Surveyed

_MIN_SHARE = 0.1
_MAX_WEIGHED = 3  # causes of one error, since their exact Shapley values take 2 ** n passes


@dataclass(frozen=True, eq=False)
class Cause:
    concepts: tuple[int, ...]
    share: float
    patches: Mask
    contribution: float | None = None


def causes_of(
    maps: BankMaps, photo: Surveyed, groups: Mapping[tuple[int, ...], ConceptGroup | None]
) -> list[Cause]:
    """Return the causes of an error, by falling share of the evidence.

    `groups` divide the predicted class's concepts, each with its group if the photo shows that. A
    map may peak on one patch of a mark, and the group covers the rest.
    """
    own = maps.of([photo], photo.predicted)[0].numpy()
    if not own.any():
        return []
    shares = {concepts: float(own[list(concepts)].sum() / own.sum()) for concepts in groups}
    least = min(_MIN_SHARE, max(shares.values()))
    found, is_free = [], np.ones(own.shape[1:], bool)
    for concepts in sorted((c for c in groups if shares[c] >= least), key=lambda c: -shares[c]):
        patches = patches_of(own, concepts)
        if group := groups[concepts]:
            patches |= widened(group.patches(maps.survey, photo))
        found.append(Cause(concepts, shares[concepts], patches & is_free))
        is_free &= ~patches
    return found


def with_contributions(survey: Survey, photo: Surveyed, causes: list[Cause]) -> list[Cause]:
    """Give the first causes their Shapley values for the margin, and put them in that order."""

    def margin_without(left_out: Tensor) -> Tensor:
        logits = survey.predict_without(photo, left_out)
        return logits[:, photo.predicted] - logits[:, photo.classes[0]]

    first = causes[:_MAX_WEIGHED]
    patches = torch.from_numpy(np.stack([cause.patches.ravel() for cause in first]))
    is_vit = isinstance(survey.model.network, SplitViT)
    values = contributions(margin_without, patches, drops_tokens=is_vit).values.tolist()
    order = sorted(range(len(first)), key=lambda at: -values[at])
    return [replace(first[at], contribution=values[at]) for at in order] + causes[_MAX_WEIGHED:]
