"""Says what a concept's region shows in one photo, by a vote among the named concepts of a bank.

A concept's suggested name describes its exemplars, and on another photo the same concept often
lies on something else. But a bank's 120 dog breeds together know what a nose looks like. So the
evidence in the region is compared with the basis vectors of all named concepts, of every class, and
the nearest ones vote with their names. That costs one matrix product and no pass. A fish's fin can
look like a lizard's leg, so a part must also belong to one of the photo's likeliest classes.
"""

from collections import defaultdict
from collections.abc import Collection, Sequence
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
from tokencx_bank_store.suggestions import MemorySuggestions, Suggested, Suggestions
from tokencx_bank_store.words import coarser_words
from tokencx_core.catalog import BUILT_IN
from tokencx_core.errors import InvalidBank
from tokencx_worker.engine.concepts.bases import recipe_of
from tokencx_worker.engine.concepts.recipes import RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.plain import Explanations
from tokencx_worker.models.loaded import LoadedModel

# Similarities are correlations over the channels. These values were tuned on birds and cars.
NEIGHBOURS = 30
_CHANCE = 0.15  # what unrelated concepts reach; a vote weighs the square of the excess over it
_UNNAMED = 0.5  # the weight of a concept with no name, which votes against every word
_MIN_SHARE = 0.72  # of the vote
_SIMILAR = 0.27  # a word needs concepts of two classes that are this similar,
_NEARLY_THE_SAME = 0.42  # or one that is this similar and was named from its exemplar sheet
_FAMILIAR = 0.35  # a photo in which no region is this similar to any concept is out of domain
_LIKELY_CLASSES = 5
_IN_ANY_PHOTO = ("surroundings", "person", "artefact")  # the kinds of word that need no such class

# A home that holds the suggestions, or those of the bank in use if they are only in memory.
SuggestionSource = Path | MemorySuggestions | None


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
        self._words = {
            class_id: {word for guess in own.values() for word in self._votes_of(guess.name)}
            for class_id, own in names.items()
        }
        self._class_ids = torch.tensor([*self._words])

    def shows(self, regions: Tensor, logits: Tensor, target: int) -> tuple[str | None, ...]:
        """Return a word for each region of one photo, or None where the vote is unsure.

        Args:
            regions: The evidence in each region, [regions, channels].
            logits: The photo's, [classes].
            target: The class that is explained. It counts as a likely one.
        """
        places = logits[self._class_ids].topk(min(_LIKELY_CLASSES, len(self._words))).indices
        likely = (target, *self._class_ids[places].tolist())
        possible = {word for class_id in likely for word in self._words.get(class_id, ())}
        similarity = _centred(regions.to(self._directions.device)) @ self._directions.T
        nearest = similarity.topk(min(NEIGHBOURS, len(self._names)))
        if nearest.values.max() < _FAMILIAR:
            return (None,) * len(regions)
        rows = zip(nearest.indices.tolist(), nearest.values.tolist(), strict=True)
        return tuple(self._elect(*row, possible) for row in rows)

    def _votes_of(self, name: str) -> set[str]:
        return {name, self._coarser.get(name, name)}

    def _elect(
        self, voters: Sequence[int], similarities: Sequence[float], possible: Collection[str]
    ) -> str | None:
        votes: dict[str, float] = defaultdict(float)
        classes: dict[str, set[int]] = defaultdict(set)
        total, matched = 0.0, set()
        for voter, similarity in zip(voters, similarities, strict=True):
            guess, weight = self._names[voter], max(similarity - _CHANCE, 0) ** 2
            total += weight if guess else _UNNAMED * weight
            if guess is None:
                continue
            for word in self._votes_of(guess.name):
                if word not in possible and guess.kind not in _IN_ANY_PHOTO:
                    continue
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
    model: LoadedModel, bank: ConceptBank | None, found: Explanations, source: SuggestionSource
) -> list[tuple[str | None, ...]]:
    """Return what each concept's region shows, for each target of each image in turn.

    The voters come from the bank in use or from a bundled bank with the same weights, recipe and
    block, whichever has suggestions for more classes. With neither, each tuple is empty.
    """
    block, named, regions = (bank or model.spec).block, [], found.maps.region_evidence
    for each in (bank, *_bundled_banks(model.fingerprint, recipe_of(bank), block)):
        with suppress(InvalidBank):  # the answer warns of it when it looks up the names
            if each and (names := _suggestions(source, each, is_in_use=each is bank).names()):
                named.append(_Named(each, names))
    if not named:
        return [()] * len(regions)
    voters = _voters(max(named, key=lambda each: len(each.names)), model.network.device)
    logits = found.logits.repeat_interleave(found.targets.shape[1], dim=0)
    rows = zip(regions, logits, found.targets.flatten().tolist(), strict=True)
    return [voters.shows(*row) for row in rows]


def _suggestions(source: SuggestionSource, bank: ConceptBank, *, is_in_use: bool) -> Suggestions:
    if isinstance(source, MemorySuggestions):
        return source if is_in_use else Suggestions(None, bank.model, bank)
    return Suggestions(source, bank.model, bank)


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
