"""Shapley values of any game, within a budget. This file knows nothing of models or photos.

A player's value is what it adds to the others, averaged over every order in which they could
arrive. The values add up to the worth of all players less the worth of none.

If the budget covers every coalition, the values are exact. Otherwise they are the posterior mean
of a Gaussian process. Any game's drop in worth without the players M can be written as

    drop(M) = sum of a_T over the non-empty subsets T of M,

where a_T is lost once all of T are absent. A player's Shapley value is the sum of a_T / |T| over
the T that hold it. The prior takes each a_T to be normal, with a variance that is the product of
its players' weights. That suits players that stand in for each other, as the parts of an object do.
The coalitions are chosen one by one, each for the most variance removed per unit of cost.
"""

from collections.abc import Callable
from math import comb
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

Game = Callable[[Tensor], Tensor]  # who is present, bool [coalitions, players] -> [coalitions, ...]

# The players' weights add up to these two: one part goes by their sizes, and one is shared equally.
_BY_SIZE, _EQUALLY = 7.0, 0.6
_CANDIDATES = 512  # a larger game's coalitions are chosen among about as many random ones
_JITTER = 1e-9


class ShapleyValues(NamedTuple):
    """On the host, in float64. The trailing axes are those of the game's worth."""

    values: Tensor  # [players, ...]
    errors: Tensor  # [players, ...]: standard errors, and zero where the values are exact
    total: Tensor  # [...]


class Design(NamedTuple):
    """The coalitions to play, and how their worths give the Shapley values."""

    present: Tensor  # bool [coalitions, players]: all players first, and none second
    cost: float
    to_values: Tensor  # [players, coalitions - 1]: from the drops against the first coalition
    unit_errors: Tensor  # [players]: the standard errors of a game that has the prior's scale
    whitening: Tensor  # from the drops to independent values, whose size is the game's scale

    def play(self, game: Game) -> ShapleyValues:
        """Call `game` once, with all the coalitions, and return its Shapley values."""
        worth = game(self.present).cpu().double()
        drops = (worth[0] - worth[1:]).reshape(len(worth) - 1, -1)
        scale = (self.whitening @ drops).square().mean(dim=0).sqrt()
        shape = len(self.to_values), *worth.shape[1:]
        values, errors = self.to_values @ drops, self.unit_errors[:, None] * scale
        return ShapleyValues(values.view(shape), errors.view(shape), worth[0] - worth[1])


def design(sizes: Tensor, cost_of: Game, budget: float) -> Design:
    """Choose the coalitions that say most about the Shapley values.

    Args:
        sizes: [players], positive. A larger player is expected to matter and to interact more.
        cost_of: Gives each coalition's cost, which is positive.
        budget: The most that the coalitions may cost together. Those of all players and of none
            are always played, and infinity gives exact values.
    """
    players = len(sizes)
    can_list_all = 2**players <= _CANDIDATES or budget == torch.inf
    present = _all_coalitions(players) if can_list_all else _random_coalitions(players)
    costs = cost_of(present).double()
    if players < 2 or (can_list_all and costs.sum() <= budget):
        return _exact_design(present, float(costs.sum()))

    weights = _BY_SIZE * sizes.double() / sizes.sum() + _EQUALLY / players
    of_drops, with_values, variances = _prior(weights, (~present[1:]).double())
    chosen = _most_informative(of_drops, with_values, costs[1:], budget - float(costs[0]))
    factor = torch.linalg.cholesky(of_drops[chosen][:, chosen])
    whitening = torch.linalg.inv(factor)
    explained = with_values[:, chosen] @ whitening.T
    unit_errors = (variances - explained.square().sum(dim=1)).clamp_min(0).sqrt()
    played = [0, *(at + 1 for at in chosen)]
    cost = float(costs[played].sum())
    return Design(present[played], cost, explained @ whitening, unit_errors, whitening)


def _all_coalitions(players: int) -> Tensor:
    numbers = torch.tensor([2**players - 1, 0, *range(1, 2**players - 1)])
    return (numbers[:, None] >> torch.arange(players)) % 2 == 1


def _random_coalitions(players: int) -> Tensor:
    """All players, none, each alone, all but each, and random coalitions of every size."""
    draws = torch.rand(_CANDIDATES, players + 1, generator=torch.Generator().manual_seed(0))
    alone = torch.eye(players, dtype=torch.bool)
    others = torch.cat([alone, ~alone, draws[:, 1:] < draws[:, :1]]).unique(dim=0)
    ends = torch.tensor([[True], [False]]).expand(-1, players)
    return torch.cat([ends, others[others.any(dim=1) & ~others.all(dim=1)]])


def _exact_design(present: Tensor, cost: float) -> Design:
    """Shapley's formula: a player's gain in joining k others has the weight 1 / (n C(n - 1, k))."""
    players, rest = present.shape[1], present[1:]
    by_others = torch.tensor([players * comb(players - 1, k) for k in range(players)]).double()
    others = rest.sum(dim=1, keepdim=True) - rest.long()
    to_values = ((1 - 2 * rest.double()) / by_others[others]).T
    no_errors = to_values.new_zeros(players), to_values.new_zeros(1, len(rest))
    return Design(present, cost, to_values, *no_errors)


def _prior(weights: Tensor, absent: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The covariances of the drops, [n, n], and with the values, [players, n], and the values'
    variances, [players]. absent: [n, players].

    The sums over all T are products over the players, once 1 / |T| is written as the integral of
    t^(|T| - 1) from 0 to 1.
    """
    of_drops = (absent * weights.log1p() @ absent.T).expm1() + _JITTER * torch.eye(len(absent))
    nodes, spans = (torch.from_numpy(each) for each in np.polynomial.legendre.leggauss(12))
    nodes, spans = (nodes + 1) / 2, spans / 2

    def integral(points: Tensor, widths: Tensor, absent: Tensor) -> Tensor:
        factors = 1 + points[:, None] * weights  # [points, players]
        products = (factors.log() @ absent.T).exp()  # [points, n]
        return (widths[:, None] * weights / factors).T @ products * absent.T

    squared = nodes.outer(nodes).flatten(), spans.outer(spans).flatten()
    variances = integral(*squared, torch.ones_like(weights)[None])[:, 0]
    return of_drops, integral(nodes, spans, absent), variances


def _most_informative(
    of_drops: Tensor, with_values: Tensor, costs: Tensor, budget: float
) -> list[int]:
    """Pick drops greedily, starting with the first, and condition the covariances on each."""
    chosen, is_open = [0], torch.ones(len(costs), dtype=torch.bool)
    while True:
        last = chosen[-1]
        budget -= float(costs[last])
        is_open[last] = False
        is_open &= costs <= budget
        if not is_open.any():
            return chosen
        step = of_drops[last] / of_drops[last, last]
        with_values = with_values - with_values[:, last].outer(step)
        of_drops = of_drops - of_drops[last].outer(step)
        gains = with_values.square().sum(dim=0) / of_drops.diagonal() / costs
        chosen.append(int(gains.where(is_open, -1).argmax()))
