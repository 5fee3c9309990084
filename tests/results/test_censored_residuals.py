import numpy as np
import pymc as pm

import pymc_mee as mee


def test_a_reading_rightly_predicted_to_be_censored_is_no_miss():
    x = np.linspace(-10, 3, 60)
    y = np.maximum(2 * x + np.random.default_rng(0).normal(0, 0.3, 60), 0)
    with pm.Model():
        whole = pm.Normal.dist(pm.Normal("slope", 0, 10) * x, 0.3)
        pm.Censored("y", whole, lower=0, upper=None, observed=y)
        held_out = mee.fit().loo(folds=3, random_seed=1)
    assert held_out.predicted["y"][0] < -15
    assert not held_out.residuals["y"][x < 0].any()
    assert held_out.rmse["y"] < 0.3
