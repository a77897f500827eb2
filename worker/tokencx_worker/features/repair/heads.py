"""Refitting a model's last linear layer on balanced groups, and on counterfactual photos.

This is deep feature reweighting (Kirichenko and others, ICLR 2023), with weights in place of
subsets. Each setting is fitted once for each fold, and the new head is the mean of those fits.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor, nn

from tokencx_core.schemas.repair import RemedyName
from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.features.repair.examples import Candidate, Examples, in_chunks
from tokencx_worker.features.repair.offsets import GroupOffsets, HeadsByFold, mean_head
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.linear_heads import Head, fit_logistic

_INVERSE_PENALTIES = 0.03, 0.3, 0.003  # scikit-learn's C. The first is the default.
_EDITED_SHARES = 0.5, 0.9  # of all weight
_LARGE = 2e7  # photos times features times classes, beyond which fewer settings are tried
_SAMPLE = 4096  # photos, from which the old head's usual logits are taken


@dataclass(frozen=True)
class HeadLayer:
    """The layer that turns a survey's `features` into its `logits`.

    Attributes:
        head: Its present values, with a row for each class.
        signs: For a model with one logit, each class's logit as a multiple of it.
    """

    name: str
    layer: nn.Linear | nn.Conv2d
    head: Head
    signs: tuple[int, ...] | None = None

    def parameters(self, head: Head) -> dict[str, Tensor]:
        """Return a head as this layer's parameters, by their names in the network."""
        has_one_row = self.signs and len(self.layer.weight) == 1
        rows = [self.signs.index(1)] if self.signs and has_one_row else slice(None)
        return {
            f"{self.name}.weight": torch.tensor(head.weight[rows]).view(self.layer.weight.shape),
            f"{self.name}.bias": torch.tensor(head.bias[rows]),
        }


def head_layer(survey: Survey) -> HeadLayer | None:
    """Return the linear layer with a bias that gives the model's logits, if there is one."""
    features, logits, signs = survey.features[:32], survey.logits[:32], survey.model.spec.sides
    for name, layer in survey.model.network.network.named_modules():
        if not isinstance(layer, nn.Linear | nn.Conv2d) or layer.bias is None:
            continue
        if layer.weight[0].numel() != features.shape[1]:
            continue
        weight, bias = (own.detach().float().cpu().numpy() for own in (layer.weight, layer.bias))
        head = Head(weight.reshape(len(bias), -1), bias)
        if signs and len(bias) == 1:
            factors = np.array(signs, np.float32)
            head = Head(factors[:, None] * head.weight, factors * bias)
        tolerance = 0.02 * np.abs(logits).max()  # the survey may have run in a lower precision
        if (
            len(head.bias) == logits.shape[1]
            and abs(head.logits(features) - logits).max() <= tolerance
        ):
            return HeadLayer(name, layer, head, signs)
    return None


def refitted_heads(
    examples: Examples, features: Floats, layer: HeadLayer, reach: Callable[[float], None]
) -> Iterator[Candidate]:
    """Yield a cross-validated candidate for each setting that applies to these examples."""
    is_large = features.size * len(examples.known) > _LARGE
    shares = [0.0] * examples.can_be_balanced
    shares += _EDITED_SHARES[: 1 if is_large else None] * (not examples.is_real.all())
    settings = [*product(shares, _INVERSE_PENALTIES[: 1 if is_large else None])]
    offsets, candidate = (
        GroupOffsets(examples, features),
        partial(_candidate, examples, features, layer),
    )
    for done, (share, inverse_penalty) in enumerate(settings, start=1):
        heads = {
            fold: _fit(
                examples,
                features,
                examples.weights(examples.without([fold]), share),
                inverse_penalty,
            )
            for fold in examples.training_folds
        }
        name: RemedyName = "counterfactual_head" if share else "balanced_head"
        words = "Refit the head on balanced groups" + " and counterfactual photos" * bool(share)
        setting = f"(C = {inverse_penalty:g})"
        is_default, can_correct = inverse_penalty == _INVERSE_PENALTIES[0], examples.can_be_balanced
        plain = candidate(name, f"{words} {setting}", heads, mean_head(heads))
        yield replace(plain, is_default=is_default and not can_correct)
        if can_correct:
            even = {fold: offsets.removed(heads, fold) for fold in heads}
            words += f", and remove the groups' offsets {setting}"
            yield replace(
                candidate(name, words, even, offsets.removed(heads)), is_default=is_default
            )
        reach(done / len(settings))


def _candidate(
    examples: Examples,
    features: Floats,
    layer: HeadLayer,
    name: RemedyName,
    description: str,
    heads: HeadsByFold,
    final: Head,
) -> Candidate:
    """Score `heads` on their folds. They and `final` have a row for each of `examples.known`."""
    margins = np.zeros(len(features), np.float32)
    for fold, head in heads.items():
        rows = np.flatnonzero(examples.folds == fold)
        margins[rows] = _margins(
            examples, features, _whole(examples, features, head, layer.head), rows
        )

    def fit() -> tuple[dict[str, Tensor], Floats]:
        head, is_real = (
            _whole(examples, features, final, layer.head),
            examples.is_training & examples.is_real,
        )
        if len(examples.known) == examples.class_count:
            scale = _temperature(margins[is_real], examples.weights(is_real)[is_real])
            scale *= 2 if layer.signs else 1  # one logit is the whole difference of two
            head = Head(scale * head.weight, scale * head.bias)
        held_out = np.flatnonzero(~examples.is_training)
        return layer.parameters(head), _margins(examples, features, head, held_out)

    return Candidate(name, description, margins, fit)


def _fit(
    examples: Examples, features: Floats, weights: NDArray[np.float64], inverse_penalty: float
) -> Head:
    """Return a head with a row for each of `examples.known`."""
    known = examples.known
    if not examples.is_multi_label:
        targets = np.searchsorted(known, examples.classes).clip(max=len(known) - 1)
        return fit_logistic(features, targets, weights, inverse_penalty)
    rows = []
    for class_id in known:
        has_it = np.array([class_id in own for own in examples.labels], np.intp)
        totals = np.bincount(has_it, weights, 2).clip(min=1e-9)
        balanced = weights * weights.sum() / 2 / totals[has_it]
        own = fit_logistic(features, has_it, balanced, inverse_penalty)
        rows.append([part[1] - part[0] for part in own])
    return Head(*map(np.array, zip(*rows, strict=True)))


def _whole(examples: Examples, features: Floats, new: Head, old: Head) -> Head:
    """Return a head for all classes. The rows that `new` lacks stay exactly as they were."""
    known, weight, bias = examples.known, old.weight.copy(), old.bias.copy()
    if examples.is_multi_label or len(known) == len(bias):
        weight[known], bias[known] = new
        return Head(weight, bias)
    # The refitted classes must compete with the others as they did. So they keep their mean logit,
    # and the usual distance of the highest from it.
    rows = np.flatnonzero(examples.is_training & examples.is_real)
    sample = features[rows[:: len(rows) // _SAMPLE + 1]]
    before, after = (own.logits(sample) for own in (Head(weight[known], bias[known]), new))
    old_lead, new_lead = ((own.max(axis=1) - own.mean(axis=1)).mean() for own in (before, after))
    for whole, part in zip((weight, bias), new, strict=True):
        centred = (part - part.mean(axis=0)) * old_lead / max(new_lead, 1e-9)
        whole[known] = whole[known].mean(axis=0) + centred
    return Head(weight, bias)


def _margins(examples: Examples, features: Floats, head: Head, rows: Indices) -> Floats:
    parts = in_chunks(rows)
    return np.concatenate([examples.margins(own, head.logits(features[own])) for own in parts])


def _temperature(margins: Floats, weights: NDArray[np.float64]) -> float:
    """Return the factor that calibrates held-out margins, since a strong penalty shrinks them."""
    slack = 1 / (len(margins) + 2)  # Platt's, so that a perfect head gets a finite factor

    def loss(log_scale: float) -> float:
        scaled = np.exp(log_scale) * margins
        return float(weights @ (np.logaddexp(0, -scaled) + slack * scaled))

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-2, 5), method="bounded").x))
