"""One class and one seed: the photos in five folds, each method's fits, and their scores."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tokencx_worker.engine.concepts.place.autoencoders import Autoencoder, train_autoencoder
from tokencx_worker.engine.concepts.place.dictionary import Dictionary
from tokencx_worker.engine.concepts.place.factorise import Fit, fit_plain, refine
from tokencx_worker.engine.concepts.place.importance import deletion_and_insertion, dimmed
from tokencx_worker.engine.concepts.place.tokens import Split, Tokens
from tokencx_worker.engine.networks.heads import divergence
from tokencx_worker.features.build.place import IMPORTANCE_PHOTOS, importance_of, targets_of
from tokencx_worker.features.evaluate.place import formulas
from tokencx_worker.features.statistics import gini

FOLDS = 5
METHODS = ("plain", "gram", "kl", "sae", "gated_sae")
_CURVE_PHOTOS = 20

Values = dict[str, float]


@dataclass(frozen=True)
class Fitted:
    concepts: Dictionary | Autoencoder
    seconds: float  # of CPU time


class Trial:
    """Fold 0 is held out for every score but stability, which leaves out each fold in turn."""

    def __init__(
        self, split: Split, tokens: Tokens, neutral: Tensor, class_id: int, rank: int, seed: int
    ) -> None:
        self._split, self._tokens, self._neutral = split, tokens, neutral
        self._class_id, self._rank, self._seed = class_id, rank, seed
        order = torch.randperm(len(tokens.groups), generator=torch.Generator().manual_seed(seed))
        self._folds = [order[fold::FOLDS] for fold in range(FOLDS)]
        self._held = tokens.take(self._folds[0])
        self._fitted, self._plain = cache(self._fit), cache(self._fit_plain)

    def cost(self, method: str) -> Values:
        return {"fit_seconds": self._fitted(method, 0).seconds}

    def reconstruction(self, method: str) -> Values:
        held, split = self._held, self._split
        rebuilt = self._fitted(method, 0).concepts.decode(self._codes(method, held))
        error = float((held.groups - rebuilt).square().mean())
        values = {"mse": error, "relative_mse": error / float(held.groups.square().mean())}
        if split.network.classes:
            sides = held, Tokens(held.prefix, rebuilt)
            own, other = (
                torch.cat([split.logits(*part) for part in side.parts(8)]) for side in sides
            )
            values["divergence"] = float(divergence(own, other, split.activation))
        return values

    def sparsity(self, method: str) -> Values:
        return {"code_gini": gini(self._codes(method, self._held))}

    def stability(self, method: str) -> Values:
        bases = [self._fitted(method, fold).concepts.rows for fold in range(FOLDS)]
        return {"stability": formulas.stability(bases)}

    def agreement(self, method: str) -> Values:
        rows = (self._fitted(each, 0).concepts.rows for each in ("kl", method))
        codes = (self._codes(each, self._held) for each in ("kl", method))
        return {"mcs": formulas.max_cosine(*rows), "cmcs": formulas.code_agreement(*codes)}

    def importance(self, method: str) -> Values:
        split, decode = self._split, self._fitted(method, 0).concepts.decode
        samples = (
            self._training(0).take(slice(IMPORTANCE_PHOTOS)),
            self._held.take(slice(_CURVE_PHOTOS)),
        )
        seen, unseen = (
            (
                dimmed(split, self._neutral, self._codes(method, sample), decode),
                targets_of(split, sample, self._class_id),
            )
            for sample in samples
        )
        indices = importance_of(*seen, self._rank, self._seed)
        if split.activation == "regression":  # it has no accuracy to lose
            return {"importance_gini": gini(indices)}
        deletion, insertion = deletion_and_insertion(*unseen, indices)
        return {"importance_gini": gini(indices), "deletion": deletion, "insertion": insertion}

    def _codes(self, method: str, tokens: Tokens) -> Tensor:
        return self._fitted(method, 0).concepts.encode(tokens.groups)

    def _training(self, fold: int) -> Tokens:
        return self._tokens.take(torch.cat(self._folds[:fold] + self._folds[fold + 1 :]))

    def _fit_plain(self, fold: int) -> tuple[Fit, float]:
        tokens, started = self._training(fold), time.process_time()
        return fit_plain(tokens, self._rank, self._seed + fold), time.process_time() - started

    def _fit(self, method: str, fold: int) -> Fitted:
        """Fit one method. The objectives share their initial fit, whose time counts for each."""
        if method.endswith("sae"):
            groups, started = self._training(fold).groups, time.process_time()
            model = train_autoencoder(groups, self._rank, self._seed + fold, gated=method != "sae")
            return Fitted(model, time.process_time() - started)
        plain, seconds = self._plain(fold)
        started = time.process_time()
        split = self._split
        rows = refine(plain, method, split.logits, self._seed, activation=split.activation).basis()
        seconds += time.process_time() - started
        return Fitted(Dictionary(rows), seconds)


METRICS: dict[str, Callable[[Trial, str], Values]] = {
    "cost": Trial.cost,
    "reconstruction": Trial.reconstruction,
    "sparsity": Trial.sparsity,
    "stability": Trial.stability,
    "agreement": Trial.agreement,
    "importance": Trial.importance,
}
