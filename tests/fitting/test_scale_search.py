"""The search for scales: hard curves, priors, units, budgets and errors."""

import logging
from functools import partial

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_mee as mee
from pymc_mee._fitting.empirical_bayes import maximize_evidence
from pymc_mee._fitting.half_width import choose_half_widths
from pymc_mee._fitting.scale_errors import scale_errors
from pymc_mee._model.read import read_model
from pymc_mee._numerics.solver import solve
from pymc_mee._utils.errors import TimeLimitError

T, GROUP = np.linspace(0, 10, 60), np.arange(60) % 10
NOISE = np.random.default_rng(0).normal(size=60)
EFFECT = np.random.default_rng(1).normal(size=10)[GROUP]
BLACK_BOX = pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])(
    lambda p: p[0] * np.exp(-p[1] * T)
)


def uniform(name, upper, **options):
    return pm.Uniform(name, 0, upper, **options)


def scales_of(model):
    return maximize_evidence(read_model(model), solve)[0]


CURVES = {
    "ringing": (
        lambda: uniform("a", 3) * pt.cos(uniform("w", 18) * T + uniform("phase", 6.3)),
        np.cos(13.3 * T + 0.6),
    ),
    "two waves": (
        lambda: pt.sin(uniform("w", 10, shape=2) * T[:, None]) @ uniform("a", 3, shape=2),
        np.sin(2 * T) + 0.6 * np.sin(7.1 * T),
    ),
    "wide box": (lambda: uniform("a", 5) * pt.exp(-uniform("b", 1e5) * T), 2 * np.exp(-0.3 * T)),
    "change point": (
        lambda: pt.switch(
            np.arange(60) < pm.DiscreteUniform("c", 0, 59), uniform("a", 5), uniform("b", 5)
        ),
        1.0 + (np.arange(60) >= 41),
    ),
    "black box": (lambda: BLACK_BOX(uniform("p", 5, shape=2)), 2 * np.exp(-0.3 * T)),
    "other priors": (
        lambda: pm.LogNormal("a") * pt.exp(-pm.Gamma("b", 2, 1) * T) + pm.Beta("c", 2, 2),
        4 * np.exp(-0.8 * T) + 0.3,
    ),
}


@pytest.mark.parametrize(("curve", "truth"), CURVES.values(), ids=CURVES)
def test_noise_is_what_the_best_curve_leaves(curve, truth):
    with pm.Model() as model:
        pm.Normal("y", curve(), pm.HalfNormal("sigma"), observed=truth + 0.1 * NOISE)
    assert_allclose(scales_of(model)["sigma"], 0.1 * NOISE.std(), rtol=0.06)


def test_mixture_hides_no_misfit_and_is_solved_once(caplog):
    y = np.exp(-3 * T) + np.exp(-0.2 * T) + 0.005 * NOISE
    with pm.Model() as model:
        pm.Normal(
            "y", uniform("a", 5) * pt.exp(-uniform("b", 5) * T), pm.HalfNormal("s"), observed=y
        )
    with caplog.at_level(logging.DEBUG, "pymc_mee"):
        found, _ = maximize_evidence(read_model(model), lambda *_, **__: pytest.fail("a solve"))
    best = optimize.least_squares(lambda p: p[0] * np.exp(-p[1] * T) - y, [1, 1])
    assert_allclose(found["s"], np.sqrt(2 * best.cost / 57), rtol=0.01)
    assert "Scales, round 1" in caplog.text


def hierarchy(prior=pm.HalfNormal, y=EFFECT + 0.3 * NOISE, noise=None):
    with pm.Model() as model:
        effect = prior("tau") * pm.Normal("z", shape=10)
        mee.Balance(
            "y", effect[GROUP], noise=noise or pm.Normal.dist(0, prior("sigma")), observed=y
        )
    return model


@pytest.mark.parametrize("unit", [1e-15, 1e15])
def test_scales_follow_the_units_under_a_flat_prior(unit):
    plain, found = (
        scales_of(hierarchy(pm.HalfFlat, x * (EFFECT + 0.3 * NOISE))) for x in (1, unit)
    )
    assert_allclose([x / unit for x in found.values()], list(plain.values()), rtol=1e-4)


def test_prior_that_vanishes_on_its_bound():
    y = 3 * NOISE
    with pm.Model() as model:
        pm.Normal("y", pm.Normal("a", 0, 1e-9), pm.Beta("s", 2, 50), observed=y)
    best = optimize.minimize_scalar(
        lambda s: -stats.norm.logpdf(y, 0, s).sum() - stats.beta.logpdf(s, 3, 50), bounds=(0, 1)
    )
    assert_allclose(scales_of(model)["s"], best.x, rtol=1e-3)


def test_noise_with_a_floor_or_a_correlation():
    lags = np.abs(np.arange(60) - np.arange(60)[:, None])
    y = np.linalg.cholesky(0.6**lags) @ NOISE
    with pm.Model() as floored:
        pm.Normal("y", pm.Normal("a"), pt.sqrt(pm.HalfNormal("s") ** 2 + 0.25), observed=NOISE)
    assert_allclose(np.hypot(scales_of(floored)["s"], 0.5), NOISE.std(), rtol=0.03)
    with pm.Model() as correlated:
        covariance = pm.HalfFlat("s") ** 2 * pm.Uniform("rho", -0.95, 0.95) ** lags
        pm.MvNormal("y", pm.Normal("a") * np.ones(60), covariance, observed=y)
    best = optimize.minimize(
        lambda p: (
            -stats.multivariate_normal.logpdf(y, cov=1 + p[0] ** 2 * p[1] ** lags) - np.log(p[0])
        ),
        [1, 0.5],
        bounds=[(0.5, 2), (0, 0.9)],
    )
    assert_allclose(list(scales_of(correlated).values()), best.x, rtol=1e-3)


def test_informative_prior_settles_noise_that_the_data_cannot_show():
    design = np.random.default_rng(2).normal(size=(12, 30))
    with pm.Model():
        mu = design @ pm.Uniform("beta", -5, 5, shape=30)
        pm.Normal("y", mu, pm.LogNormal("s", np.log(0.2), 0.3), observed=design.sum(axis=1))
        assert_allclose(mee.fit().scales["s"], 0.2, rtol=0.01)


@pytest.mark.parametrize("error", [mee.ConvergenceError, TimeLimitError])
def test_spent_budget_is_not_read_as_infeasibility(error):
    def failing_after(count):
        calls = iter(range(count))

        def solver(problem, **options):
            if next(calls, None) is None:
                raise error("spent")
            return solve(problem, **options)

        return solver

    with pytest.raises(error, match="spent"):
        maximize_evidence(read_model(hierarchy(noise=1.0)), failing_after(2))
    with pytest.raises(error, match="spent"):
        choose_half_widths(
            read_model(hierarchy(noise="auto")), {"tau": np.array(1.0)}, 1, failing_after(8)
        )


def test_errors_of_scales_match_the_closed_form():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 1e-9), pm.LogNormal("s", 0, 0.1), observed=NOISE)
        fit = mee.fit()
    errors, from_data = (
        scale_errors(fit._estimation),
        2 * NOISE @ NOISE / float(fit.scales["s"]) ** 2,
    )
    assert_allclose(errors.rescaling.space.values(errors.point), fit.scales["s"])
    assert_allclose(errors.covariance, 1 / (from_data + 100), rtol=1e-3)
    assert_allclose(errors.prior_share, 100 / (from_data + 100), rtol=1e-3)


def test_errors_of_scales_on_a_bound_and_after_saving():
    with pm.Model():
        mu = uniform("a", 5) * pt.exp(-uniform("b", 3) * T)
        pm.Normal("y", mu, pm.Uniform("s", 0.2, 1), observed=np.exp(-T) + 0.1 * NOISE)
        fit = mee.fit()
        restored = mee.fit(start=fit.sample(1))
    errors = scale_errors(fit._estimation)
    assert_allclose(errors.rescaling.space.values(errors.point - 1), 0.2)
    assert 0 < errors.covariance[0, 0] < 1 / 120
    assert_allclose(scale_errors(restored._estimation).covariance, errors.covariance, rtol=1e-3)


def test_noise_that_grows_along_the_rows():
    y = T + np.exp(0.3 * T - 2) * NOISE
    with pm.Model() as model:
        sd = pt.exp(pm.Flat("level") + pm.Flat("growth") * T)
        pm.Normal("y", pm.Normal("a", 1, 1e-9) * T, sd, observed=y)
    best = optimize.minimize(
        lambda p: -stats.norm.logpdf(y, T, np.exp(p[0] + p[1] * T)).sum(), [0, 0]
    )
    assert_allclose(list(scales_of(model).values()), best.x, rtol=1e-3)


def test_spread_of_truncated_effects_in_a_curve():
    def scales(effects):
        with pm.Model() as model:
            mu = effects("a", 5, pm.HalfNormal("tau"), shape=10)[GROUP] * pt.exp(
                -uniform("b", 1) * T
            )
            pm.Normal("y", mu, 0.1, observed=(5 + EFFECT) * np.exp(-0.1 * T) + 0.1 * NOISE)
        return scales_of(model)["tau"]

    assert_allclose(scales(partial(pm.TruncatedNormal, lower=-50)), scales(pm.Normal), rtol=0.02)


def test_data_that_are_all_zero_show_no_noise():
    with pytest.raises(mee.ModelError, match="they show none"):
        mee.fit(hierarchy(y=0 * T))
