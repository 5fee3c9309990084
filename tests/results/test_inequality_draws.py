"""The estimate's draws obey inequalities, as the estimate does."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def draws_of_b(fit):
    return fit.sample(4000, chains=1, of="estimate", random_seed=1)["posterior"]["b"].values[0]


@pytest.mark.parametrize(("noise", "side"), [((0, np.inf), -1), ((-np.inf, 0), 1)])
def test_one_binding_inequality_leaves_half_a_normal(noise, side):
    with pm.Model():
        b = pm.Normal("b", 0, 100)
        pm.Normal("y", b, 1, observed=2 - 0.1 * side)
        mee.Balance("limit", b, noise=noise, observed=2)
        beyond = side * (draws_of_b(mee.fit()) - 2)
    assert beyond.min() > -1e-9
    assert beyond.mean() == pytest.approx(np.sqrt(2 / np.pi), rel=0.05)


def test_draws_are_monotone_and_keep_their_total():
    with pm.Model():
        b = pm.Uniform("b", 0, 1, shape=5)
        mee.Balance("total", b.sum(), noise=0, observed=2)
        mee.Balance("rising", b[:-1] - b[1:], noise=(0, np.inf), observed=np.zeros(4))
        draws = draws_of_b(mee.fit())
    assert np.diff(draws).min() > -1e-9
    np.testing.assert_allclose(draws.sum(axis=1), 2)
    assert draws.std(axis=0).min() > 0.05
