"""Tables whose empty rows and empty columns cross."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


@pytest.mark.parametrize("seed", [8, 9, 16, 24, 28])
def test_they_agree_with_iterative_proportional_fitting(seed):
    rng = np.random.default_rng(seed)
    prior = rng.lognormal(1, 1, rng.integers(3, 9, 2))
    truth = prior * rng.lognormal(0, 0.5, prior.shape)
    truth[:2], truth[:, : 1 + (seed % 5 == 4)] = 0, 0
    with pm.Model():
        cells = pm.Poisson("cells", prior)
        mee.Balance("rows", cells.sum(1), noise=0, observed=truth.sum(1))
        mee.Balance("columns", cells.sum(0), noise=0, observed=truth.sum(0))
        found = mee.fit().estimate["cells"]

    expected = prior.copy()
    for axis in [0, 1] * 200:
        sums = expected.sum(axis, keepdims=True)
        expected *= truth.sum(axis, keepdims=True) / np.where(sums > 0, sums, 1)
    np.testing.assert_allclose(found, expected, rtol=0, atol=1e-8)
