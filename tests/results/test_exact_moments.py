"""What the summary says where exact balances decide the answer."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee

UNMET = "no single curve meets the exact balances"


def from_moments(powers, targets, unit):
    with pm.Model():
        x = pm.Uniform("x", 0, 10 * unit)
        moments = pm.math.stack([x**power for power in powers])
        mee.Balance("m", moments, noise=0, observed=np.multiply(targets, unit ** np.array(powers)))
        return mee.fit().summary().loc["x"]


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_moments_that_no_value_has_point_to_the_ensemble(unit):
    row = from_moments([1, 2], [3, 12], unit)
    assert UNMET in row["note"]
    assert row["ensemble_sd"] == pytest.approx(np.sqrt(3) * unit, rel=1e-5)


@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
@pytest.mark.parametrize("power", [1, 2])
def test_a_value_that_a_balance_fixes_has_no_error(power, unit):
    row = from_moments([power], [3**power], unit)
    assert row["estimate"] == pytest.approx(3 * unit, rel=1e-6)
    assert (row["stderr"], row["prior_share"], row["note"]) == (0, 0, "")


def test_a_quantile_points_to_the_ensemble_though_it_has_no_slope():
    with pm.Model():
        mee.Balance("median", pm.Uniform("x", 0, 8) < 2, noise=0, observed=0.5)
        row = mee.fit().summary().loc["x"]
    assert UNMET in row["note"]
    assert row["ensemble_mean"] == pytest.approx(3, rel=1e-4)


def test_an_exact_total_has_no_error_and_its_parts_keep_theirs():
    with pm.Model():
        share = pm.Uniform("share", 0, 1, shape=3)
        mee.Balance("survey", share, noise=0.15, observed=[0.30, 0.38, 0.45])
        mee.Balance("total", share.sum(), noise=0, observed=1)
        fit = mee.fit()
    assert fit.summary("total")["stderr"].item() == fit.cov("total").to_numpy().item() == 0
    assert (fit.stderr["share"] > 0.01).all()


def test_a_nonlinear_restriction_that_one_curve_meets_has_no_note():
    t = np.linspace(0, 3, 20)
    y = 2 * np.exp(-0.8 * t) + np.random.default_rng(0).uniform(-0.1, 0.1, 20)
    with pm.Model():
        a, b = pm.Uniform("a", 0, 5), pm.Uniform("b", 0.1, 3)
        mee.Balance("y", a * pm.math.exp(-b * t), noise=0.15, observed=y)
        mee.Balance("area", a / b, noise=0, observed=2.5)
        assert UNMET not in repr(mee.fit())
