"""Logit and Poisson fits beside statsmodels and scikit-learn."""

from functools import partial

import numpy as np
import pymc as pm
import statsmodels.api as sm

from benchmarks.speed.measure import best, duration, times
from benchmarks.speed.models import fit

NEWTON = {"solver": "newton-cholesky", "fit_intercept": False, "tol": 1e-8}


def logit(X, eta, rng):
    from sklearn.linear_model import LogisticRegression

    y = (eta + rng.logistic(size=len(eta)) > 0).astype(int)
    with pm.Model() as model:
        pm.Bernoulli("y", logit_p=X @ pm.Normal("beta", 0, 100, shape=X.shape[1]), observed=y)
    return model, y, sm.Logit, LogisticRegression(alpha=100**-2, **NEWTON)


def poisson(X, eta, rng):
    from sklearn.linear_model import PoissonRegressor

    y = rng.poisson(np.exp(eta))
    with pm.Model() as model:
        pm.Poisson("y", pm.math.exp(X @ pm.Normal("beta", 0, 100, shape=X.shape[1])), observed=y)
    return model, y, sm.Poisson, PoissonRegressor(alpha=0, **NEWTON)


def by_statsmodels(family, X, y):
    return family(y, X, check_rank=False).fit(disp=False)


def beside_glms():
    """`fit` on a logit and a Poisson regression, beside statsmodels and scikit-learn"""
    rng = np.random.default_rng(0)
    for shape in [(1000, 10), (1_000_000, 20)]:
        X = rng.normal(size=shape)
        for build in (logit, poisson):
            model, y, family, learner = build(X, X @ rng.normal(0, 0.2, shape[1]), rng)
            ours, result = best(partial(fit, model), least=3)
            first, expected = best(partial(by_statsmodels, family, X, y), least=2)
            second, _ = best(partial(learner.fit, X, y), least=3)
            gap = np.abs(result.mean["beta"] - expected.params) / expected.bse
            yield {
                "Model": build.__name__.capitalize(),
                "Rows × columns": "{:,} × {:,}".format(*shape),
                "`fit`": duration(ours),
                "Difference, in errors": f"{float(gap.max()):.0e}",
                "statsmodels' time, over `fit`'s": times(first / ours),
                "scikit-learn's": times(second / ours),
            }
