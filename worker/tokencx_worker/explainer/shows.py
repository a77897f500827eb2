"""Says what a concept's region shows in one photo, by a vote among the named concepts of a bank.

A concept's suggested name describes its exemplars, and on another photo the same concept often
lies on something else. But a bank's 120 dog breeds together know what a nose looks like. So the
evidence in the region is compared with the basis vectors of all named concepts, of every class, and
the nearest ones vote with their names. That costs one matrix product and no pass.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import normalize

from tokencx_bank_store import Bank
from tokencx_bank_store.config import CONFIG, BankConfig
from tokencx_bank_store.memory import ConceptBank
from tokencx_bank_store.paths import BUNDLED
from tokencx_bank_store.suggestions import Suggested, Suggestions
from tokencx_bank_store.words import coarser_words
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidBank
from tokencx_worker.engine.concepts.bases import recipe_of
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.models.loaded import LoadedModel

# Similarities are correlations over the channels. These values were tuned on birds and cars.
NEIGHBOURS = 30
_CHANCE = 0.15  # what unrelated concepts reach; a vote weighs the square of the excess over it
_UNNAMED = 0.5  # the weight of a concept with no name, which votes against every word
_MIN_SHARE = 0.72  # of the vote
_SIMILAR = 0.27  # a word needs concepts of two classes that are this similar,
_NEARLY_THE_SAME = 0.42  # or one that is this similar and was named from its exemplar sheet


class Voters:
    """All concepts of one bank, with their suggested names."""

    def __init__(self, bank: ConceptBank, names: Suggested, device: torch.device) -> None:
        bases = torch.from_numpy(np.array([bank.basis(at) for at in bank.class_ids]))
        self._directions = _centred(bases.mT.flatten(0, 1)).to(device)
        self._rank, self._coarser = bank.rank, coarser_words()
        self._names = [
            names.get(class_id, {}).get(concept)
            for class_id in bank.class_ids
            for concept in range(bank.rank)
        ]

    def shows(self, regions: Tensor) -> list[str | None]:
        """regions: the evidence of [n, channels] regions -> a word for each, or None if unsure."""
        similarity = _centred(regions.to(self._directions.device)) @ self._directions.T
        nearest = similarity.topk(min(NEIGHBOURS, len(self._names)))
        rows = zip(nearest.indices.tolist(), nearest.values.tolist(), strict=True)
        return [self._elect(*row) for row in rows]

    def _elect(self, voters: Sequence[int], similarities: Sequence[float]) -> str | None:
        votes: dict[str, float] = defaultdict(float)
        classes: dict[str, set[int]] = defaultdict(set)
        total, matched = 0.0, set()
        for voter, similarity in zip(voters, similarities, strict=True):
            guess, weight = self._names[voter], max(similarity - _CHANCE, 0) ** 2
            total += weight if guess else _UNNAMED * weight
            if guess is None:
                continue
            for word in {guess.name, self._coarser.get(guess.name, guess.name)}:
                votes[word] += weight
                if similarity >= _SIMILAR:
                    classes[word].add(voter // self._rank)
                # SigLIP's names, which have a confidence, are wrong too often to stand alone.
                if similarity >= _NEARLY_THE_SAME and guess.confidence is None:
                    matched.add(word)
        elected = [
            word
            for word, weight in votes.items()
            if weight >= _MIN_SHARE * total and (len(classes[word]) > 1 or word in matched)
        ]
        return min(elected, key=lambda word: word not in self._coarser, default=None)  # the finer


def vote_on_regions(
    model: LoadedModel, bank: ConceptBank | None, regions: Tensor, home: Path | None
) -> list[tuple[str | None, ...]]:
    """Return what each concept's region shows, for evidence of [n, rank, channels] regions.

    The voters come from the bank in use or from a bundled bank with the same weights, recipe and
    block, whichever has suggestions for more classes. With neither, each tuple is empty. `home`
    holds the suggestions that are not bundled.
    """
    block, named = (bank or model.spec).block, []
    for each in (bank, *_bundled_banks(model.fingerprint, recipe_of(bank), block)):
        with suppress(InvalidBank):  # the answer warns of it when it looks up the names
            if each and (names := Suggestions(home, each.model, each).names()):
                named.append(_Named(each, names))
    if not named:
        return [()] * len(regions)
    voters = _voters(max(named, key=lambda each: len(each.names)), model.network.device)
    words, rank = voters.shows(regions.flatten(0, 1)), regions.shape[1]
    return [tuple(words[at : at + rank]) for at in range(0, len(words), rank)]


class _Named:
    """A cache key. `Suggestions.names` returns the same object until its file changes."""

    def __init__(self, bank: ConceptBank, names: Suggested) -> None:
        self.bank, self.names = bank, names

    def __hash__(self) -> int:
        return id(self.names)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Named) and other.names is self.names


@lru_cache(maxsize=4)
def _voters(named: _Named, device: torch.device) -> Voters:
    return Voters(named.bank, named.names, device)


@lru_cache(maxsize=16)
def _bundled_banks(fingerprint: str, recipe: Recipe, block: int) -> list[Bank]:
    configs = {
        file.parent: BankConfig.model_validate_json(file.read_bytes())
        for file in sorted(BUNDLED.glob(f"*/*/{CONFIG}"))
    }
    return [
        Bank(BUILT_IN[config.model], folder.name, folder)
        for folder, config in configs.items()
        if (config.fingerprint, RECIPES[config.recipe], config.block)
        == (fingerprint, recipe, block)
    ]


def _centred(rows: Tensor) -> Tensor:
    """Evidence is never negative, so any two rows are alike until their means are subtracted."""
    return normalize(rows - rows.mean(dim=-1, keepdim=True), dim=-1)
