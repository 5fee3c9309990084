"""Densities from moments that are infinite on a face of the box."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import stats
from scipy.special import digamma

import pymc_mee as mee


def from_moments(prior, statistics, targets):
    with pm.Model():
        mee.Balance("m", pt.stack(statistics(prior("x"))), noise=0, observed=np.array(targets))
        return mee.fit()


def up_to(upper):
    return lambda name: pm.Uniform(name, 0, upper)


@pytest.mark.parametrize(
    ("prior", "a", "b"),
    [
        *((up_to(1), a, b) for a, b in [(2, 5), (0.5, 0.5), (0.1, 3), (40, 3)]),
        (lambda name: pm.Beta(name, 1, 1), 2, 5),
    ],
)
def test_two_logarithms_give_the_beta(prior, a, b):
    targets, twin = digamma([a, b]) - digamma(a + b), stats.beta(a, b)
    fit = from_moments(prior, lambda x: [pt.log(x), pt.log(1 - x)], targets)
    assert_allclose(fit.multipliers["m"], [1 - a, 1 - b], rtol=1e-4)
    assert_allclose([fit.mean["x"], fit.sd["x"]], [twin.mean(), twin.std()], atol=1e-6)
    assert fit.entropy == pytest.approx(twin.entropy(), abs=1e-5)
    draws = fit.sample(1000, random_seed=1).posterior["x"].values.ravel()
    assert stats.kstest(draws, twin.cdf).pvalue > 0.01


@pytest.mark.parametrize(
    ("prior", "statistics", "targets", "multipliers"),
    [
        (up_to(60), lambda x: [x, pt.log(x)], [3, digamma(3)], [1, -2]),
        (up_to(60), lambda x: [x, pt.log(x)], [0.1, digamma(0.1)], [1, 0.9]),
        (up_to(200), lambda x: [pt.log(x), pt.log(x) ** 2], [0, 0.25], [1, 2]),
        (up_to(200), lambda x: [pt.log(x), 1 / x], [-digamma(4), 4], [5, 1]),
        (pm.HalfNormal, lambda x: [pt.log(x)], [(digamma(1.5) + np.log(2)) / 2], [-2]),
    ],
    ids=["gamma", "gamma near 0", "lognormal", "inverse gamma", "Maxwell"],
)
def test_textbook_densities(prior, statistics, targets, multipliers):
    assert_allclose(from_moments(prior, statistics, targets).multipliers["m"], multipliers, 1e-5)


def test_the_dirichlet_and_a_normalised_density():
    shape = np.array([2.0, 3, 4])
    with pm.Model():
        logs = pt.log(pm.Dirichlet("x", np.ones(3)))
        mee.Balance("m", logs, noise=0, observed=digamma(shape) - digamma(9))
        assert_allclose(mee.fit().multipliers["m"], 1 - shape, rtol=1e-5)
    fit = from_moments(up_to(1), lambda x: [pt.log(x), pt.log1p(-x)], digamma([2, 5]) - digamma(7))
    density = fit.model.compile_logp(jacobian=False)(fit.model.initial_point())
    assert density == pytest.approx(stats.beta(2, 5).logpdf(2 / 7), abs=1e-5)


@pytest.mark.parametrize(
    ("statistic", "target", "face"),
    [(lambda x: [x**-0.5], 3, 0), (lambda x: [pt.log(1 - x)], -10, 1)],
    ids=["no tilt is integrable", "the mass lies within rounding of 1"],
)
def test_mass_on_the_face_is_refused(statistic, target, face):
    with pytest.raises(mee.ModelError, match=f"unbounded at x = {face}, .*Narrow the bounds"):
        from_moments(up_to(1), statistic, [target])


def test_a_moment_out_of_reach_is_infeasible():
    with pytest.raises(mee.InfeasibleError):
        from_moments(up_to(1), lambda x: [pt.log(x)], [2])


TIMES = np.linspace(0.1, 3, 25)
ERRORS = np.random.default_rng(1).normal(0, 0.05, 25)


def regression(curve, lowest=0):
    with pm.Model():
        mean = pm.Uniform("a", 0, 5) + curve(pm.Uniform("x", lowest, 4))
        pm.Normal("y", mean, 0.05, observed=2 + curve(1.5) + ERRORS)
        return mee.fit(time_limit=10)


@pytest.mark.parametrize("power", [1, 4, 6, 12])
def test_a_regression_beside_a_steep_pole(power):
    fit = regression(lambda x: TIMES * (1.5 / x) ** power)
    slope, level = np.polyfit(TIMES, ERRORS, 1)
    assert fit.estimate["a"] == pytest.approx(2 + level, abs=2e-3)
    assert fit.estimate["x"] == pytest.approx(1.5 * (1 + slope) ** (-1 / power), abs=2e-3)
    assert 1.5 < fit.mean["x"] < 4


def test_a_pole_of_another_order_in_each_row():
    whole, apart = (regression(lambda x: x**-TIMES, lowest) for lowest in (0, 0.3))
    assert_allclose(whole.estimate["x"], apart.estimate["x"], 1e-3)


def test_poles_that_cancel_on_the_face_are_named():
    with pytest.raises(mee.ConvergenceError, match=r"times the noise near x = \S+e-1"):
        regression(lambda x: TIMES / x**12 - TIMES**2 / x**6)


def test_a_curve_that_is_vast_on_a_face_is_fitted_or_refused_but_never_wrong():
    levels, refusals = [], []
    for rate in (14, 16, 18, 22, 25):
        try:
            fit = regression(lambda x, rate=rate: TIMES * np.exp(rate * (x - 1.5)))
            levels.append(fit.mean["a"].item())
        except mee.ConvergenceError as error:
            refusals.append(str(error))
    assert len(levels) >= 3
    assert_allclose(levels, 2 + np.polyfit(TIMES, ERRORS, 1)[1], atol=2e-3)
    assert all("times the noise near x = 4" in x for x in refusals)
