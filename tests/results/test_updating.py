import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq
from scipy.special import softmax

import pymc_mee as mee

PRIORS = {
    "Uniform": lambda: pm.Uniform("x", 0, [3, 4]),
    "Normal": lambda: pm.Normal("x", 1, [1, 2]),
    "TruncatedNormal": lambda: pm.TruncatedNormal("x", 1, [1, 2], upper=3),
    "HalfNormal": lambda: pm.HalfNormal("x", [1, 2]),
    "MvNormal": lambda: pm.MvNormal("x", [0, 1], [[1, 0.5], [0.5, 2]]),
    "Exponential": lambda: pm.Exponential("x", [1, 2]),
    "Gamma": lambda: pm.Gamma("x", 2, [1, 2]),
    "Laplace": lambda: pm.Laplace("x", 0, [1, 2]),
    "Poisson": lambda: pm.Poisson("x", [1, 2]),
    "Bernoulli": lambda: pm.Bernoulli("x", [0.2, 0.5]),
    "Binomial": lambda: pm.Binomial("x", 3, [0.2, 0.5]),
    "Multinomial": lambda: pm.Multinomial("x", 2, [0.2, 0.8]),
    "Categorical": lambda: pm.Categorical("x", [0.2, 0.3, 0.5], shape=2),
    "Points": lambda: mee.Points("x", [0, 0.5, 3], shape=2),
}


def fit_to(variables, curve, target):
    with pm.Model():
        mee.Balance("y", curve(**variables()), noise=0, observed=target)
        return mee.fit()


@pytest.mark.parametrize("prior", PRIORS.values(), ids=PRIORS)
def test_tilts_of_one_statistic_add_up(prior):
    def curve(x):
        return x[0] + 2 * x[1]

    direct = fit = fit_to(lambda: {"x": prior()}, curve, 2.3)
    total = direct.multipliers["y"]
    for target in (2.7, 2.3):
        fit = fit_to(fit.as_prior, curve, target)
        total = total + fit.multipliers["y"]
    assert_allclose(total, direct.multipliers["y"], rtol=1e-6)
    assert_allclose(fit.mean["x"], direct.mean["x"], rtol=1e-6)
    assert_allclose(fit.sd["x"], direct.sd["x"], rtol=1e-6)


def test_nonlinear_updates_keep_the_names_and_match_a_grid():
    steps = [(lambda a, b: a + b, 1.2), (lambda a, b: a * b, 0.4), (lambda a, b: a**2 - b, -0.3)]
    a, b = (x.ravel() for x in np.meshgrid(*2 * [(np.arange(300) + 0.5) / 300]))
    log_density = np.zeros(len(a))

    def variables():
        return {"a": pm.Uniform("a", 0, 1), "b": pm.Uniform("b", 0, 1)}

    for curve, target in steps:
        fit = fit_to(variables, curve, target)
        variables, gap = fit.as_prior, curve(a, b) - target
        lam = brentq(lambda x, gap=gap, old=log_density: softmax(old - x * gap) @ gap, -50, 50)
        log_density = log_density - lam * gap
        assert list(fit.mean) == list(fit.sample(2)["posterior"]) == ["a", "b"]
        assert_allclose(fit.mean.to_dataarray(), [a, b] @ softmax(log_density), atol=1e-4)


def test_a_prior_that_needs_a_potential_is_refused_with_the_remedy():
    fit = fit_to(lambda: {"x": pm.Beta("x", 2, 2)}, lambda x: x, 0.6)
    with pytest.raises(mee.ModelError, match="both sets of data in one model"):
        fit_to(fit.as_prior, lambda x: x, 0.7)
