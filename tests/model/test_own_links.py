"""Links that have no name, and classes that are met in turn, against their maximum likelihood."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_mee as mee
from pymc_mee._graphs.inverse_links import own_link

R = 300
X = np.column_stack([np.ones(R), np.random.default_rng(0).normal(size=(R, 4))])
TRUTH = np.array([0.4, 1.2, -0.7, 0.5, 0])
CHANCES = {
    "cauchit": lambda xp, m: 0.5 + xp.arctan(m) / np.pi,
    "lapses": lambda xp, m: 0.02 + 0.96 / (1 + xp.exp(-m)),
    "guessing": lambda xp, m: 0.5 + 0.5 / (1 + xp.exp(-m)),
}


def wide(rows=R):
    return X[:rows] @ pm.Uniform("b", -1e3, 2e3, shape=len(TRUTH))


def best(log_likelihood):
    return optimize.minimize(lambda b: -log_likelihood(X @ b).sum(), TRUTH).x


@pytest.mark.parametrize("chance", CHANCES.values(), ids=CHANCES)
def test_any_smooth_link_of_trials_gives_the_best_fit_in_a_wide_box(chance):
    y = np.random.default_rng(1).binomial(2, chance(np, X @ TRUTH))
    with pm.Model():
        pm.Binomial("y", 2, chance(pt, wide()), observed=y)
        fit = mee.fit()
    expected = best(lambda m: stats.binom.logpmf(y, 2, chance(np, m)))
    assert_allclose(fit.estimate["b"], expected, atol=1e-4)
    assert_allclose(fit.fitted["y"], 2 * chance(np, X @ expected), atol=1e-3)


def test_a_cauchit_has_the_errors_of_statsmodels():
    y = (X @ TRUTH + np.random.default_rng(2).standard_cauchy(R) > 0).astype(int)
    expected = sm.GLM(y, X, sm.families.Binomial(sm.families.links.Cauchy())).fit()
    with pm.Model():
        pm.Bernoulli("y", CHANCES["cauchit"](pt, wide()), observed=y)
        assert_allclose(mee.fit().stderr["b"], expected.bse, rtol=0.2)


@pytest.mark.parametrize("is_dispersed", [False, True])
def test_counts_under_a_softplus(is_dispersed):
    y = np.random.default_rng(3).poisson(np.logaddexp(0, X @ TRUTH))
    with pm.Model():
        if is_dispersed:
            pm.NegativeBinomial("y", mu=pt.softplus(wide()), alpha=3, observed=y)
            expected = best(lambda m: stats.nbinom.logpmf(y, 3, 3 / (3 + np.logaddexp(0, m))))
        else:
            pm.Poisson("y", pt.logaddexp(0, wide()), observed=y)
            expected = best(lambda m: stats.poisson.logpmf(y, np.logaddexp(0, m)))
        assert_allclose(mee.fit().estimate["b"], expected, atol=1e-4)


def test_scoring_settles_where_its_full_step_overshoots():
    y = (X[:20] @ TRUTH > 0).astype(int)
    with pm.Model():
        m = X[:20] @ pm.Normal("b", 0, 30, shape=len(TRUTH))
        pm.Bernoulli("y", CHANCES["cauchit"](pt, m), observed=y)
        found = mee.fit().estimate["b"].to_numpy()
    margin = (sign := 2 * y - 1) * (X[:20] @ found)
    score = (sign * stats.cauchy.pdf(margin) / stats.cauchy.cdf(margin)) @ X[:20]
    assert_allclose(score, found / 30**2, atol=1e-7)


def test_stopping_ratios_are_a_logit_on_the_stages_that_were_reached():
    stops = np.random.default_rng(4).logistic(size=(R, 2)) < [-1, 0.5] - X[:, 1:2]
    y = np.column_stack([stops, np.ones(R)]).argmax(axis=1)
    with pm.Model():
        m = pm.Normal("a", 0, 300, shape=2) - pm.Normal("b", 0, 300) * X[:, 1:2]
        first, second = (chances := pm.math.sigmoid(m))[:, 0], chances[:, 1]
        shares = [first, (1 - first) * second, (1 - first) * (1 - second)]
        pm.Categorical("y", pt.stack(shares, axis=1), observed=y)
        fit = mee.fit()
    row, stage = np.nonzero(y[:, None] >= np.arange(2))
    design = np.column_stack([np.eye(2)[stage], -X[row, 1]])
    expected = sm.Logit(y[row] == stage, design).fit(disp=False)
    table = fit.summary().loc[["a[0]", "a[1]", "b"]]
    assert_allclose(table["estimate"], expected.params, atol=1e-5)
    assert_allclose(table["stderr"], expected.bse, rtol=1e-3)
    assert_allclose(fit.fitted["y"][:, 0], expected.predict()[stage == 0], atol=1e-5)


@pytest.mark.parametrize(
    "mean",
    [
        lambda m: pt.switch(m < 0, pt.exp(m), 1 + 1.2 * m),
        lambda m: pt.softplus(m) + 0.1 * (m > 1),
        lambda m: pt.maximum(m, 0) + 0.5,
        lambda m: pt.minimum(pt.softplus(m), 400),
        lambda m: m**2 + 1,
    ],
    ids=["kink", "jump", "floor", "far ceiling", "turn"],
)
def test_what_is_not_smooth_and_monotone_is_no_link(mean):
    assert own_link(mean(pm.Normal.dist(size=3)), 0, np.inf) is None
