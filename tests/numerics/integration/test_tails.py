"""Unbounded priors: data far out in them, heavy tails, and formulas that fail far out."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pymc_mee as mee
from tests.numerics.reference import grid, solve_on_grid

X = np.linspace(0, 3, 12)
WIGGLE = np.sin(37 * X)


def fit_of(curve, observed, noise, **options):
    with pm.Model():
        mee.Balance("y", curve(), noise=noise, observed=observed)
        return mee.fit(random_seed=1, progressbar=False, **options)


@pytest.mark.parametrize(
    ("prior", "law"),
    [
        (lambda: pm.Normal("b", 0, 0.2), stats.norm(0, 0.2)),
        (lambda: pm.Normal("b", 0, 0.07), stats.norm(0, 0.07)),
        (lambda: pm.LogNormal("b", -2, 0.2), stats.lognorm(0.2, scale=np.exp(-2))),
        (lambda: pm.Exponential("b", 50), stats.expon(scale=0.02)),
    ],
)
def test_a_bounded_curve_whose_data_lie_far_out_in_the_prior(prior, law):
    y = special.expit(2 * (X - 1.5))
    fit = fit_of(lambda: pt.sigmoid(prior() * (X - 1.5)), y, 0.05)
    b, weight = grid([np.linspace(law.ppf(1e-30), min(law.isf(1e-290), 6), 400)], 12)
    mass = weight * law.pdf(b[:, 0])
    exact = solve_on_grid(b, mass, special.expit(b * (X - 1.5)), y, 0.05)
    assert fit.mean["b"] == pytest.approx(exact.mean[0], abs=1e-6)
    tree = fit.sample(250, random_seed=0)
    assert tree["posterior"]["b"].mean() == pytest.approx(exact.mean[0], abs=0.15 * exact.sd[0])
    again = fit_of(lambda: pt.sigmoid(prior() * (X - 1.5)), y, 0.05, start=tree)
    assert again.mean["b"] == pytest.approx(exact.mean[0], abs=1e-6)


def test_a_normal_stretched_to_twenty_times_its_sd():
    fit = fit_of(lambda: pm.Normal("b") ** 2, 400.0, 0)
    assert fit.multipliers["y"] == pytest.approx((1 / 400 - 1) / 2, abs=1e-8)


def test_a_peak_that_the_bulk_of_the_prior_does_not_see():
    places = np.linspace(22, 28, 12)
    y = np.exp(-((25 - places) ** 2))
    fit = fit_of(lambda: pt.exp(-((pm.Normal("b") - places) ** 2)), y, 0.05)
    assert np.all(np.abs(fit.fitted["y"] - y) < 0.05)


def test_data_beyond_a_curves_asymptote_are_infeasible():
    with pytest.raises(mee.InfeasibleError) as caught:
        fit_of(lambda: pt.sigmoid(pm.Normal("b", 0, 0.1)), -1.0, 0.1)
    assert 10 < caught.value.noise_factor < 11


@pytest.mark.parametrize("alpha", [1.15, 1.2, 1.4])
def test_the_error_of_a_mean_covers_a_heavy_tail(alpha):
    y = 2 * np.exp(-0.8 * X) + 0.1 * WIGGLE
    fit = fit_of(lambda: 2 * pt.exp(-pm.InverseGamma("b", alpha, 1) * X), y, 0.2)
    log_b, weight = grid([np.r_[np.linspace(-5, 8, 66), 9:300]], 12)
    b = np.exp(log_b)
    mass = weight * np.exp(-alpha * log_b - 1 / b)[:, 0]
    exact = solve_on_grid(b, mass, 2 * np.exp(-b * X), y, 0.2).mean[0]
    assert abs(fit.mean["b"] - exact) <= fit.mean_error["b"] < 1e-3


@pytest.mark.parametrize(
    ("sd", "fragile", "stable"),
    [
        (1, lambda z: pt.log(1 - pt.exp(-pt.exp(z))), lambda z: np.log(-np.expm1(-np.exp(z)))),
        (
            4,
            lambda z: pt.log(1 - 2 ** -pt.exp(z)),
            lambda z: np.log(-np.expm1(-np.log(2) * np.exp(z))),
        ),
        (40, lambda z: 9.0**z / (1 + 9.0**z), lambda z: special.expit(np.log(9) * z)),
    ],
)
def test_a_formula_may_fail_where_the_prior_has_no_mass(sd, fragile, stable):
    y = stable(X - 1) + 0.05 * WIGGLE
    fit = fit_of(lambda: fragile(pm.Normal("z", 0, sd) + X), y, 0.1)
    z, weight = grid([sd * np.linspace(-9, 9, 500)], 12)
    exact = solve_on_grid(z, weight * stats.norm.pdf(z[:, 0] / sd), stable(z + X), y, 0.1)
    assert fit.mean["z"] == pytest.approx(exact.mean[0], abs=1e-5 * sd)


@pytest.mark.parametrize(
    ("curve", "y", "cause"),
    [
        (lambda: pt.exp(pt.exp(pm.Normal("b", 0, 0.9))), 3.0, "grows faster"),
        (lambda: pt.sqrt(pm.Normal("b") + 9), 0.3, "no longer finite"),
    ],
)
def test_a_formula_may_not_fail_where_the_tilt_has_mass(curve, y, cause):
    with pytest.raises(mee.ModelError, match=cause):
        fit_of(curve, y, 0.1)
