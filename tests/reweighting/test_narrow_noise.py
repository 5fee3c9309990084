"""Noise so narrow that the last digit of λ shows in the balances."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


@pytest.mark.parametrize("seed", [1, 4, 5, 6, 8, 10, 14, 51])
def test_a_continuation_agrees_with_fit(seed):
    energy, time = np.linspace(-4, 4, 150), np.linspace(0, 8, 25)
    kernel = np.exp(-energy[:, None] * time) / (1 + np.exp(-8 * energy[:, None]))
    truth = np.exp(-((energy - 1) ** 2) * 2) + np.exp(-((energy + 1.5) ** 2))
    cov = 1e-14 * 0.8 ** np.abs(np.arange(25)[:, None] - np.arange(25))
    errors = np.linalg.cholesky(cov) @ np.random.default_rng(seed).normal(size=25)
    observed = truth / truth.sum() @ kernel + errors
    noise = pm.MvNormal.dist(np.zeros(25), cov=cov)
    with pm.Model():
        shares = pm.Multinomial("shares", 1, np.ones(150) / 150)
        mee.Balance("y", shares @ kernel, noise=noise, observed=observed)
        expected = mee.fit().estimate["shares"]

    result = mee.reweight(kernel, observed, noise=noise)

    np.testing.assert_allclose(result.weights, expected, rtol=0, atol=1e-7)
