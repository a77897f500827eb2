import numpy as np
import pytest
import torch
from sklearn.decomposition import NMF

from tests.oracles import scipy_activations, unit_columns
from tokencx_worker.engine.solvers.nmf import factorise, factorise_each


def planted(seed, rank, noise):
    rng = np.random.default_rng(seed)
    basis = rng.random((60, rank)) ** 6
    matrix = rng.random((400, rank)) ** 6 @ basis.T + noise * rng.random((400, 60)) ** 8
    return matrix.astype("float32"), basis


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("rank", [1, 4, 8])
@pytest.mark.parametrize("seed", range(4))
def test_the_error_is_no_higher_than_scikit_learns_at_the_published_settings(seed, rank):
    matrix, _ = planted(seed, 12, noise=0.5)
    basis = factorise(torch.from_numpy(matrix), rank).basis.numpy()
    ours = np.linalg.norm(matrix - scipy_activations(matrix, basis) @ basis.T)
    theirs = NMF(rank, init="nndsvda", solver="mu", max_iter=200, tol=0, random_state=0)
    assert ours <= theirs.fit(matrix.astype("float64")).reconstruction_err_ * (1 + 1e-6)


def test_planted_concepts_are_recovered_with_unit_length():
    matrix, truth = planted(0, 5, noise=0.01)
    basis = factorise(torch.from_numpy(matrix), 5).basis.numpy()
    assert (unit_columns(truth).T @ basis).max(axis=1).min() > 0.999
    np.testing.assert_allclose(np.linalg.norm(basis, axis=0), 1, atol=1e-6)


def test_a_matrix_gets_the_same_basis_alone_and_in_a_batch():
    matrices = torch.from_numpy(np.stack([planted(seed, 4, noise=0.1)[0] for seed in range(3)]))
    together = factorise_each(matrices, 4, epochs=20)
    alone = factorise_each(matrices[1:2], 4, epochs=20)
    torch.testing.assert_close(together[1], alone[0], atol=1e-4, rtol=0)


@pytest.mark.parametrize("rank", [4, 40])
@pytest.mark.parametrize("filled_rows", [0, 1, 2])
def test_a_matrix_of_lower_rank_than_asked_is_fitted_exactly(filled_rows, rank):
    matrix = np.zeros((9, 30), dtype="float32")
    matrix[:filled_rows] = np.random.default_rng(0).random((filled_rows, 30)) ** 4
    basis = factorise(torch.from_numpy(matrix), rank).basis.numpy()
    assert basis.shape == (30, rank)
    assert (basis >= 0).all()
    np.testing.assert_allclose(scipy_activations(matrix, basis) @ basis.T, matrix, atol=1e-2)
