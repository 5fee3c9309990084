import numpy as np
import pymc as pm
import pytest
from scipy import stats

import pymc_mee as mee


def test_hansens_test_allows_for_clusters():
    rng, group = np.random.default_rng(0), np.arange(1500) // 50
    Z = np.column_stack([np.ones(1500), rng.normal(size=(30, 4))[group]])
    errors = rng.normal(size=30)[group] + rng.normal(0, 0.3, 1500)
    X = np.column_stack([Z[:, 0], Z[:, 1:].sum(axis=1) + errors])
    y = X @ [1, -2] + errors
    with pm.Model():
        line = X @ pm.Normal("b", 0, 100, shape=2)
        mee.Balance("y", line, noise=pm.Normal.dist(0, 1), observed=y, instruments=Z)
        fit = mee.fit()

    # The minimum of the two-step GMM objective.
    scores = (Z * (y - X @ fit.estimate["b"].values)[:, None]).reshape(30, 50, 5).sum(axis=1)
    whitened = np.linalg.solve(np.linalg.cholesky(scores.T @ scores), Z.T)
    [statistic] = np.linalg.lstsq(whitened @ X, whitened @ y)[1]
    p_value = fit.goodness_of_fit(cluster=group)["p_value"].item()
    assert p_value == pytest.approx(stats.chi2.sf(statistic, 3), rel=1e-5)
    assert "disagree" in fit.summary()["note"].iloc[0]
    assert not fit.summary(cluster=group)["note"].any()
