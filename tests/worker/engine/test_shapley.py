from itertools import permutations, product

import numpy as np
import pytest
import torch

from tokencx_worker.engine.concepts.contributions import (
    coalitions_to_play,
    contributions,
    patches_of_concepts,
)
from tokencx_worker.engine.concepts.shapley import design


def ones(present):
    return torch.ones(len(present))


def saturating(players, seed):
    """Players that stand in for each other, as concepts do: their sizes, and two worths at once."""
    random = np.random.default_rng(seed)
    sizes = torch.from_numpy(random.exponential(size=players))
    weights = sizes[:, None] * torch.from_numpy(random.lognormal(0, 0.7, (players, 2)))
    return sizes, lambda present: 8 * (3 * present.double() @ weights / weights.sum(0)).tanh() + 3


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

    found = design(torch.ones(players), ones, budget=2**players).play(game)
    torch.testing.assert_close(found.values, over_all_orders(game, players))
    torch.testing.assert_close(found.total, table[-1] - table[0])
    assert not found.errors.any()


@pytest.mark.parametrize("players", [6, 8, 11])
def test_estimates_add_up_and_their_stated_error_is_about_the_true_one(players):
    exact, misses, stated = [], [], []
    for seed in range(15):
        sizes, game = saturating(players, seed)
        found = design(sizes, ones, budget=2.5 * players).play(game)
        torch.testing.assert_close(found.values.sum(dim=0), found.total)
        exact.append(design(sizes, ones, torch.inf).play(game).values)
        misses.append(found.values - exact[-1])
        stated.append(found.errors)
    assert torch.cat(stated).min() > 0
    assert torch.cat(misses).norm() < 0.1 * torch.cat(exact).norm()
    assert 0.3 < torch.cat(misses).norm() / torch.cat(stated).norm() < 1.5


def test_estimates_are_the_posterior_of_the_prior_written_out():
    """With one normal term for each set of players that are all absent."""
    sizes, game = saturating(5, seed=0)
    chosen = design(sizes, ones, budget=12)
    sets = torch.tensor([*product([False, True], repeat=5)][1:])
    spread = torch.where(sets, 7 * sizes / sizes.sum() + 0.6 / 5, 1).prod(dim=1).sqrt()
    to_drops = ~(sets & chosen.present[1:, None]).any(dim=2) * spread
    to_values = sets.T * spread / sets.sum(dim=1)
    worth, inverse = game(chosen.present), torch.linalg.pinv(to_drops)
    torch.testing.assert_close(
        chosen.play(game).values, to_values @ inverse @ (worth[0] - worth[1:])
    )
    unknown = to_values - to_values @ inverse @ to_drops
    torch.testing.assert_close(chosen.unit_errors, unknown.norm(dim=1))


@pytest.mark.parametrize(
    ("concepts", "drops_tokens", "budget"),
    [(5, True, 10.5), (6, True, 10.5), (6, False, 32), (48, True, 84)],
)
def test_a_design_uses_its_budget_and_repeats_no_coalition(concepts, drops_tokens, budget):
    owners = torch.randint(2 * concepts, (784,), generator=torch.Generator().manual_seed(0))
    patches = owners == torch.arange(concepts)[:, None]
    present = coalitions_to_play(patches, drops_tokens=drops_tokens).present
    tokens = 784 - drops_tokens * ((~present).float() @ patches.float()).sum(dim=1)
    assert 0.85 * budget < tokens.sum() / 784 <= budget
    assert len(present.unique(dim=0)) == len(present)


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
