"""Derivatives in the predictors of counts and choices, against differences of refits."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pymc_mee as mee

RNG = np.random.default_rng(0)
X, DIRECTION = RNG.uniform(-1, 1, (2, 24))
COUNTS = RNG.poisson(np.exp(0.5 + X))
RANKS = np.minimum(COUNTS, 2)
LIKELIHOODS = {
    "poisson": lambda m: pm.Poisson("y", pt.exp(m), observed=COUNTS),
    "no link": lambda m: pm.Poisson("y", 7 + m, observed=COUNTS + 5),
    "probit": lambda m: pm.Bernoulli("y", pm.math.invprobit(m), observed=COUNTS > 1),
    "dispersed": lambda m: pm.NegativeBinomial("y", mu=pt.exp(m), alpha=2, observed=COUNTS),
    "gamma": lambda m: pm.Gamma("y", 2, 2 / pt.exp(m), observed=COUNTS + 0.5),
    "tobit": lambda m: pm.Censored("y", pm.Normal.dist(m, 1), 0, None, observed=1.0 * COUNTS),
    "ranks": lambda m: pm.OrderedLogistic("y", m, np.arange(2.0), observed=RANKS, compute_p=False),
    "choice": lambda m: pm.Categorical("y", logit_p=m[:, None] * np.arange(3), observed=RANKS),
    "nonlinear": lambda m: pm.Poisson("y", pt.exp(pt.sin(m)), observed=COUNTS),
}


def fit_of(likelihood, x=X):
    with pm.Model():
        likelihood(pm.Uniform("a", -1, 2) + pm.Uniform("b", 0, 3) * pm.Data("x", x))
        return mee.fit(tol=1e-8, progressbar=False)


@pytest.mark.parametrize("name", LIKELIHOODS)
def test_derivatives_in_a_predictor_are_those_of_refits(name):
    found, step = fit_of(LIKELIHOODS[name]).sensitivity("x"), 1e-3
    above, below = (fit_of(LIKELIHOODS[name], X + h * DIRECTION) for h in (step, -step))
    for key in "ab":
        expected = (above.mean[key] - below.mean[key]) / (2 * step)
        assert_allclose(found.mean["x"][key].values @ DIRECTION, expected, atol=2 * step**2)
    if name != "choice":  # whose λ is not unique
        expected = (above.multipliers["y"] - below.multipliers["y"]) / (2 * step)
        assert_allclose(found.along("x", DIRECTION)["y"], expected, atol=1e-4)


def test_what_moves_the_likelihood_itself_is_refused():
    fit = fit_of(
        lambda m: pm.Binomial(
            "y", pm.Data("n", COUNTS + 1), logit_p=m, observed=pm.Data("k", COUNTS)
        )
    )
    for name in (None, "y", "n", "k"):
        with pytest.raises(mee.ModelError, match=r"no derivative.* offers 'x'\.$"):
            fit.sensitivity(name)
    with pytest.raises(mee.ModelError, match="cloglog link"):
        fit_of(lambda m: pm.Poisson("y", pt.softplus(m), observed=COUNTS)).sensitivity("x")


@pytest.mark.parametrize("is_passed", [True, False])
def test_a_predictor_that_is_also_a_weight_is_refused(is_passed):
    def weighted(m):
        size = pm.Data("size", 1 + X**2)

        def logp(value, mu, passed):
            return (passed if is_passed else size) * pm.logp(pm.Poisson.dist(mu), value)

        def dist(mu, _, size):
            return pm.Poisson.dist(mu, size=size)

        pm.CustomDist("y", size * pt.exp(m), size, dist=dist, logp=logp, observed=COUNTS)

    with pytest.raises(mee.ModelError, match=r"no derivative in 'size'.* offers 'x'\.$"):
        fit_of(weighted).sensitivity("size")
