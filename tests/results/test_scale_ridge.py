"""Scales that the data tell only in combination."""

import numpy as np
import pymc as pm

import pymc_mee as mee


def test_a_scale_on_a_ridge_stays_near_its_prior():
    """A slow AR(1) beside a free level tells only σ²(1 − ρ)."""
    lags = np.abs(np.subtract.outer(range(25), range(25)))
    y = np.linalg.cholesky(0.1 * 0.9**lags) @ np.random.default_rng(0).normal(size=25)
    with pm.Model():
        rho, sigma = pm.Uniform("rho", 0, 0.99), pm.HalfNormal("sigma", 1)
        pm.MvNormal("y", pm.Normal("level", 0, 100) * np.ones(25), sigma**2 * rho**lags, observed=y)
        table = mee.fit().summary()
    assert table.loc["rho", "lower"] < 0.9
    row = table.loc["sigma"]
    assert 0.1 < row.lower < 0.1**0.5
    assert row.upper < 5
