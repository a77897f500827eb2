from itertools import permutations

import numpy as np
import pytest
import torch

from tokencx_worker.engine.concepts.contributions import contributions, patches_of_concepts
from tokencx_worker.engine.concepts.shapley import shapley_values


def saturating(players, seed):
    """Players that stand in for each other, as concepts do, and two worths at once."""
    weights = torch.from_numpy(np.random.default_rng(seed).exponential(size=(players, 2)))
    return lambda present: 8 * (present.double() @ weights / 2).tanh() + 3


def over_all_orders(game, players):
    """The definition: what each player adds when it arrives, averaged over every order."""
    orders = torch.tensor(list(permutations(range(players))))
    arrived = orders.argsort(dim=1)[:, None] < torch.arange(players + 1)[:, None]
    steps = game(arrived.flatten(0, 1)).view(len(orders), players + 1, -1).diff(dim=1)
    return steps[torch.arange(len(orders))[:, None], orders.argsort(dim=1)].mean(dim=0)


@pytest.mark.parametrize("players", [1, 2, 3, 4, 5, 7])
def test_exact_values_are_the_mean_over_all_orders(players):
    table = torch.randn(2**players, 2, generator=torch.Generator().manual_seed(players)).double()

    def game(present):
        return table[present.long() @ 2 ** torch.arange(players)]

    found = shapley_values(game, players, **({"exact_players": 7} if players > 5 else {}))
    torch.testing.assert_close(found.values, over_all_orders(game, players))
    torch.testing.assert_close(found.total, table[-1] - table[0])
    assert not found.errors.any()


@pytest.mark.parametrize("players", [6, 8])
def test_sampled_values_add_up_and_their_stated_error_is_about_the_true_one(players):
    misses, stated = [], []
    for seed in range(15):
        game = saturating(players, seed)
        found = shapley_values(game, players, seed=seed)
        torch.testing.assert_close(found.values.sum(dim=0), found.total)
        misses.append(found.values - shapley_values(game, players, exact_players=8).values)
        stated.append(found.errors)
    assert torch.cat(stated).min() > 0
    assert 0.5 < torch.cat(misses).norm() / torch.cat(stated).norm() < 1.5


@pytest.mark.parametrize(("players", "most"), [(5, 32), (6, 32), (40, 162)])
def test_a_sample_is_small_has_no_repeats_and_is_exact_for_players_that_act_in_pairs(players, most):
    pairs = torch.randn(players, players, generator=torch.Generator().manual_seed(0)).double()
    asked = []

    def game(present):
        asked.append(present)
        return (present.double() @ pairs * present).sum(dim=1)

    found = shapley_values(game, players)
    assert len(asked) == 1 and len(asked[0].unique(dim=0)) == len(asked[0]) == most
    torch.testing.assert_close(found.values, (pairs.sum(dim=0) + pairs.sum(dim=1)) / 2)


def test_a_patch_goes_to_its_strongest_concept_or_if_that_is_faint_with_its_neighbour():
    heatmaps = torch.tensor([[1, 0.2, 0.05, 0, 0], [0.9, 1, 0, 0.3, 0], [0] * 5])[:, None]
    patches = patches_of_concepts(torch.tensor([2, 0.6, 0]), heatmaps)
    assert patches.int().tolist() == [[1, 0, 0, 0, 0], [0, 1, 1, 0, 0], [0] * 5]
    assert not patches_of_concepts(torch.zeros(3), heatmaps).any()


def test_concepts_that_repeat_each_other_share_what_no_single_drop_shows():
    patches = torch.zeros(8, 4, dtype=torch.bool)
    patches[0, 0] = patches[3, 1] = patches[7, 2] = True
    found = contributions(lambda left_out: 6.0 * ~left_out[:, :2].all(dim=1), patches)
    assert found.values.tolist() == pytest.approx([3, 0, 0, 3, 0, 0, 0, 0])
    assert found.total == 6 and not found.errors.any()  # three players, although the rank is 8

    nothing = contributions(lambda left_out: left_out.sum(dim=1) + 1.0, patches & False)
    assert (nothing.values.tolist(), nothing.total) == ([0] * 8, 0)
