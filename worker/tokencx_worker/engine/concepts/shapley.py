"""Shapley values of any game. This file knows nothing of models or photos.

A player's value is what it adds to the others, averaged over every order in which they could
arrive. The values add up to the worth of all players less the worth of none.
"""

from collections.abc import Callable
from itertools import combinations
from math import comb
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

EXACT_PLAYERS = 5
_LEAST_DRAWS = 9  # with six players, as many coalitions as five need

Game = Callable[[Tensor], Tensor]  # who is present, bool [coalitions, players] -> [coalitions, ...]


class ShapleyValues(NamedTuple):
    """On the host, in float64. The trailing axes are those of the game's worth."""

    values: Tensor  # [players, ...]
    errors: Tensor  # [players, ...]: standard errors, and zero where the values are exact
    total: Tensor  # [...]


def shapley_values(
    game: Game, players: int, *, exact_players: int = EXACT_PLAYERS, seed: int = 0
) -> ShapleyValues:
    """It calls `game` once, with all the coalitions that it needs.

    The values solve a weighted regression of the worth on who is present (KernelSHAP; Lundberg
    and Lee, arXiv 1705.07874). Every coalition comes with its complement (Covert and Lee, arXiv
    2012.01536), which makes even a sample exact unless three or more players interact.
    """
    sides, weights, drawn = _splits(players, players <= exact_players, seed)
    everyone = torch.ones(1, players, dtype=torch.bool)
    worth = game(torch.cat([everyone, sides, ~everyone, ~sides])).cpu().double()
    first, second = worth.reshape(len(worth), -1).chunk(2)
    total, gaps = (first - second)[0], (first - second)[1:]
    values = _regress(sides, weights, gaps, total)
    errors = torch.zeros_like(values)
    if drawn:  # the jackknife, with the correction for draws from a finite set
        without = 1 - torch.eye(len(sides), dtype=torch.float64)[-drawn:]
        without[:, -drawn:] *= drawn / (drawn - 1)
        others = torch.stack([_regress(sides, weights * row, gaps, total) for row in without])
        unseen = 1 - drawn / (2 ** (players - 1) - 1 - players)
        errors = (others.var(dim=0, correction=0) * (drawn - 1) * unseen).sqrt()
    shape = worth.shape[1:]
    return ShapleyValues(
        values.view(players, *shape), errors.view(players, *shape), total.view(shape)
    )


def _splits(players: int, exact: bool, seed: int) -> tuple[Tensor, Tensor, int]:
    """Ways to part the players in two: one side of each, its weight, and how many were drawn.

    Those that set one player apart weigh most, so they are all taken. The drawn ones come last.
    """

    def mass(size: int) -> float:
        return 1 / (size * (players - size))

    def with_first(side: set[int]) -> tuple[int, ...]:
        return tuple(at for at in range(players) if (at in side) == (0 in side))

    draws = max(_LEAST_DRAWS, players)
    if exact or 2 ** (players - 1) - 1 <= players + draws:
        sizes, draws = range(1, players), 0
    else:
        sizes = range(1, 2)
    weights = {
        with_first(set(side)): mass(size) / comb(players, size)
        for size in sizes
        for side in combinations(range(players), size)
    }
    random, masses = np.random.default_rng(seed), np.array([*map(mass, range(2, players - 1))])
    wanted = len(weights) + draws
    while len(weights) < wanted:
        size = 2 + random.choice(len(masses), p=masses / masses.sum())
        side = with_first(set(random.permutation(players)[:size].tolist()))
        weights.setdefault(side, masses.sum() / 2 / draws)
    sides = torch.tensor([[at in side for at in range(players)] for side in weights]).bool()
    by_split = torch.tensor([*weights.values()], dtype=torch.float64)
    return sides.view(len(weights), players), by_split, draws


def _regress(sides: Tensor, weights: Tensor, gaps: Tensor, total: Tensor) -> Tensor:
    """The values that add up to `total`, and best give each split's gap as one side less the other.

    sides: [splits, players]; weights: [splits]; gaps: [splits, n]; total: [n] -> [players, n].
    """
    players = sides.shape[1]
    signs = 2 * sides.double() - 1
    system = torch.ones(players + 1, players + 1, dtype=torch.float64)
    system[:-1, :-1], system[-1, -1] = signs.T * weights @ signs, 0
    wanted = torch.cat([signs.T * weights @ gaps, total[None]])
    solution: Tensor = torch.linalg.solve(system, wanted) if players else wanted
    return solution[:-1]
