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
