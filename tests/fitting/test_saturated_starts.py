import numpy as np
import pymc as pm
from scipy import optimize, special, stats

import pymc_mee as mee


def test_the_search_leaves_starts_whose_probabilities_round_to_one():
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(40), rng.normal(size=40)])
    y = rng.random(40) < special.expit(X @ [1, 0.5]) ** 2
    with pm.Model():
        b = pm.Uniform("b", -300, 300, shape=2)
        pm.Bernoulli("y", pm.math.sigmoid(b[0] + b[1] * X[:, 1]) ** 2, observed=y)
        fit = mee.fit(random_seed=1)
    likeliest = optimize.minimize(
        lambda b: -stats.bernoulli.logpmf(y, special.expit(X @ b) ** 2).sum(), [0, 0]
    ).x
    assert (abs(fit.estimate["b"] - likeliest) < 0.5 * fit.stderr["b"]).all()
    assert (fit.stderr["b"] < 1).all()
