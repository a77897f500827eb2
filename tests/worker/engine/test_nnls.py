import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.problems import assert_optimal, problem, seeds
from tokencx_worker.engine.solvers.nnls import prepare, solve


def solved(evidence, basis):
    return solve(torch.from_numpy(evidence)[None], prepare(torch.from_numpy(basis)[None]))[0].T


@given(seeds, st.integers(1, 32), st.sampled_from([0.2, 0.5, 1, 4, 16]))
def test_activations_match_scipy(seed, rank, power):
    evidence, basis = problem(seed, rank, power=power)
    assert_optimal(solved(evidence, basis), evidence, basis)


@pytest.mark.parametrize("power", [0.3, 1, 8])
@pytest.mark.parametrize("rank", [64, 128])
def test_high_ranks_match_scipy(rank, power):
    evidence, basis = problem(0, rank, channels=768, power=power)
    assert_optimal(solved(evidence, basis), evidence, basis)


@given(seeds, st.integers(3, 24), st.sampled_from([1.0, 2.0, 0.37]))
def test_equal_and_zero_columns_give_scipys_fit(seed, rank, scale):
    evidence, basis = problem(seed, rank)
    basis[:, 2], basis[:, 1] = scale * basis[:, 0], 0
    activations = solved(evidence, basis)
    assert_optimal(activations, evidence, basis, unique=False)
    assert not activations[:, 1].any()


@given(seeds, st.integers(2, 24), st.integers(1, 8))
def test_nearly_parallel_columns_match_scipy(seed, rank, digits):
    evidence, basis = problem(seed, rank)
    basis[:, 1] = basis[:, 0] + 10.0**-digits * basis[:, 1]
    assert_optimal(solved(evidence, basis), evidence, basis, unique=digits <= 3)


@given(seeds, st.integers(7, 40))
def test_more_columns_than_channels_give_scipys_fit(seed, rank):
    evidence, basis = problem(seed, rank, channels=6)
    assert_optimal(solved(evidence, basis), evidence, basis, unique=False)


def test_each_image_of_a_batch_is_solved_on_its_own_basis():
    problems = [problem(seed, 6, power=power) for seed, power in enumerate([4, 0.1, 1, 16])]
    evidence, bases = (torch.from_numpy(np.stack(part)) for part in zip(*problems, strict=True))
    tables = prepare(bases)
    assert tables.regular.tolist() == [True, False, True, True]
    for activations, (rows, basis) in zip(solve(evidence, tables), problems, strict=True):
        assert_optimal(activations.T, rows, basis)


def test_an_all_zero_basis_gives_zero():
    evidence, basis = problem(0, 3)
    assert solved(evidence, 0 * basis).eq(0).all()


def test_a_rank_above_the_limit_is_refused():
    with pytest.raises(ValueError, match="1 to 128"):
        prepare(torch.ones(1, 200, 129))
