"""Seeded NNLS problems, and the check that holds a solver to scipy."""

import numpy as np
from hypothesis import strategies as st

from tests.oracles import scipy_activations, unit_columns

seeds = st.integers(0, 2**32 - 1)


def problem(seed, rank, channels=160, patches=12, power=4):
    """Evidence [patches, channels] and a basis. A low `power` makes the columns more alike."""
    rng = np.random.default_rng(seed)
    basis = rng.random((channels, rank)) ** power
    codes = rng.random((patches, rank)) * (rng.random((patches, rank)) < 0.5)
    evidence = codes @ basis.T + rng.random((patches, channels)) ** 8 * rng.random((patches, 1))
    evidence[0] = 0
    evidence[1] = rng.random(channels) ** 30
    return (evidence / evidence.max()).astype("float32"), basis.astype("float32")


def assert_optimal(activations, evidence, basis, *, unique=True):
    """activations: [patches, rank]. Where columns repeat, only the fit is unique."""
    activations = np.asarray(activations, dtype=np.float64)
    expected, columns = scipy_activations(evidence, basis), unit_columns(basis).T
    assert (activations >= 0).all()
    np.testing.assert_allclose(activations @ columns, expected @ columns, atol=2e-5, rtol=0)
    if unique:
        np.testing.assert_allclose(activations, expected, atol=1e-4, rtol=0)
