"""Refitting a model's last linear layer on balanced groups, and on counterfactual photos.

This is deep feature reweighting (Kirichenko and others, ICLR 2023). With few counter-examples a
head memorizes them, and equal weights leave part of the shortcut. So their groups may also be
upweighted, as in JTT (Liu and others, ICML 2021). Cross-validation chooses both settings.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import optimize
from torch import Tensor, nn

from tokencx_core.tasks import Floats
from tokencx_worker.features.audit.survey import Survey
from tokencx_worker.features.repair.examples import MIN_AGAINST, Candidate, Examples
from tokencx_worker.validation.duplicates import Indices
from tokencx_worker.validation.linear_heads import Head, fit_logistic

_INVERSE_PENALTIES = 0.3, 0.03, 0.01, 0.003, 0.001  # scikit-learn's C
# Pairs of the counter-examples' extra weight and the edited photos' share of all weight.
_BALANCED = (1, 0), (2, 0), (4, 0), (8, 0)
_COUNTERFACTUAL = (1, 0.5), (1, 0.9), (2, 0.5), (4, 0.5)
_LARGE = 2e7  # photos times features times classes, beyond which fewer settings are tried
_CHUNK = 4096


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
            head = Head(np.float32(signs)[:, None] * head.weight, np.float32(signs) * bias)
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
    is_real = examples.is_training & examples.is_real
    has_groups = (is_real & examples.is_against).sum() >= MIN_AGAINST
    is_large = features.size * len(examples.known) > _LARGE
    step = 2 if is_large else 1
    mixes = [*_BALANCED[::step]] if has_groups else []
    mixes += _COUNTERFACTUAL[: 4 if has_groups and not is_large else 2] * (
        not examples.is_real.all()
    )
    settings = [*product(mixes, _INVERSE_PENALTIES[:: step + is_large])]
    held_out = np.flatnonzero(~examples.is_training)
    for done, ((upweight, share), inverse_penalty) in enumerate(settings, start=1):

        def fit(folds: list[int], mix: tuple[float, float], inverse_penalty: float) -> Head:
            weights = examples.weights(examples.without(folds), *mix)
            return _fit(examples, features, weights, inverse_penalty, layer.head)

        own = partial(fit, mix=(upweight, share), inverse_penalty=inverse_penalty)
        margins = np.zeros(len(features), np.float32)
        for fold in np.unique(examples.folds[examples.is_training]).tolist():
            rows = np.flatnonzero(examples.folds == fold)
            margins[rows] = _margins(examples, features, own([fold]), rows)

        def final(
            fit: Callable[[list[int]], Head] = own, margins: Floats = margins
        ) -> tuple[dict[str, Tensor], Floats]:
            head = fit([])
            if len(examples.known) == len(head.bias):
                scale = _temperature(margins[is_real], examples.weights(is_real)[is_real])
                scale *= 2 if layer.signs else 1  # one logit is the whole difference of two
                head = Head(scale * head.weight, scale * head.bias)
            return layer.parameters(head), _margins(examples, features, head, held_out)

        words = "Refit the head on balanced groups" + " and counterfactual photos" * bool(share)
        words += f" (C = {inverse_penalty:g}" + f", counter-examples count {upweight} times" * (
            upweight > 1
        )
        name = "counterfactual_head" if share else "balanced_head"
        yield Candidate(name, f"{words})", margins, final)  # type: ignore[arg-type]
        reach(done / len(settings))


def _fit(
    examples: Examples,
    features: Floats,
    weights: NDArray[np.float64],
    inverse_penalty: float,
    old: Head,
) -> Head:
    """Return a whole head. The rows of classes with no photo stay exactly as they were."""
    known, weight, bias = examples.known, old.weight.copy(), old.bias.copy()
    if examples.is_multi_label:
        for class_id in known:
            has_it = np.array([class_id in own for own in examples.labels], np.intp)
            totals = np.bincount(has_it, weights, 2).clip(min=1e-9)
            balanced = weights * weights.sum() / 2 / totals[has_it]
            own = fit_logistic(features, has_it, balanced, inverse_penalty)
            weight[class_id], bias[class_id] = (part[1] - part[0] for part in own)
        return Head(weight, bias)
    targets = np.searchsorted(known, examples.classes).clip(max=len(known) - 1)
    new = fit_logistic(features, targets, weights, inverse_penalty)
    if len(known) == len(bias):
        return new
    # The refitted classes must compete with the others as they did. So they keep their mean logit,
    # and the usual distance of the highest from it.
    sample = features[np.flatnonzero(weights)[:: -(-len(features) // _CHUNK)]]
    before, after = (own.logits(sample) for own in (Head(weight[known], bias[known]), new))
    old_lead, new_lead = ((own.max(axis=1) - own.mean(axis=1)).mean() for own in (before, after))
    for whole, part in zip((weight, bias), new, strict=True):
        centred = (part - part.mean(axis=0)) * old_lead / max(new_lead, 1e-9)
        whole[known] = whole[known].mean(axis=0) + centred
    return Head(weight, bias)


def _margins(examples: Examples, features: Floats, head: Head, rows: Indices) -> Floats:
    parts = np.array_split(rows, len(rows) // _CHUNK + 1)
    return np.concatenate([examples.margins(own, head.logits(features[own])) for own in parts])


def _temperature(margins: Floats, weights: NDArray[np.float64]) -> float:
    """Return the factor that calibrates held-out margins, since a strong penalty shrinks them."""
    slack = 1 / (len(margins) + 2)  # Platt's, so that a perfect head gets a finite factor

    def loss(log_scale: float) -> float:
        scaled = np.exp(log_scale) * margins
        return float(weights @ (np.logaddexp(0, -scaled) + slack * scaled))

    return float(np.exp(optimize.minimize_scalar(loss, bounds=(-2, 5), method="bounded").x))
