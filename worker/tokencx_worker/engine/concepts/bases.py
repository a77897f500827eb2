"""Solver tables for a bank's classes, made on first use and kept within a budget."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from tokencx_worker.engine.concepts.recipes import RECIPE_WITHOUT_BANK, RECIPES
from tokencx_worker.engine.concepts.recipes.recipe import Recipe
from tokencx_worker.engine.solvers.nnls import Tables, prepare


class BasisSource(Protocol):
    """The engine's view of a bank."""

    @property
    def sha256(self) -> str: ...

    @property
    def rank(self) -> int: ...

    @property
    def recipe(self) -> str: ...

    @property
    def class_ids(self) -> Sequence[int]: ...

    def basis(self, class_id: int) -> NDArray[np.float32] | None:
        """[channels, rank], or None if the bank lacks the class."""


def recipe_of(bank: BasisSource | None) -> Recipe:
    return RECIPES[RECIPE_WITHOUT_BANK if bank is None else bank.recipe]


def load_tables(bank: BasisSource, class_ids: Sequence[int]) -> Tables:
    """Tables, on the host, for classes that the bank has."""
    bases = torch.from_numpy(np.array([bank.basis(class_id) for class_id in class_ids]))
    return prepare(bases, recipe_of(bank).exclusivity)


def size_in_bytes(tables: Tables) -> int:
    return sum(part.nbytes for part in tables)


class TableCache:
    """Drops the least recently used class when it is over its budget."""

    def __init__(self, budget: int) -> None:
        self._budget = budget
        self._tables: OrderedDict[tuple[str, int], Tables] = OrderedDict()
        self.used = 0

    def get(self, bank: BasisSource, class_id: int) -> Tables:
        key = bank.sha256, class_id
        if key not in self._tables:
            self._tables[key] = load_tables(bank, [class_id])
            self.used += size_in_bytes(self._tables[key])
        self._tables.move_to_end(key)
        tables = self._tables[key]
        while self.used > self._budget:
            self.used -= size_in_bytes(self._tables.popitem(last=False)[1])
        return tables


class SeededBank:
    """Random bases about as far from parallel as trained ones, for checks and benchmarks."""

    def __init__(
        self, classes: int, channels: int, rank: int, seed: int = 0, recipe: str = "published"
    ) -> None:
        self.sha256 = f"seeded-{classes}-{channels}-{rank}-{seed}-{recipe}"
        self.rank, self.recipe = rank, recipe
        self.class_ids = range(classes)
        self.bases = np.random.default_rng(seed).random((classes, channels, rank), np.float32) ** 8

    def basis(self, class_id: int) -> NDArray[np.float32] | None:
        return self.bases[class_id] if class_id in self.class_ids else None
