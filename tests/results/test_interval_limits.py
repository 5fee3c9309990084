"""Intervals end where a total or a bound ends the quantity."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


@pytest.mark.parametrize("simplex", [True, False])
def test_a_sum_of_shares_ends_at_one(simplex):
    with pm.Model():
        if simplex:
            shares = pm.Dirichlet("shares", np.ones(5))
        else:
            shares = pm.Exponential("shares", 1, shape=5)
            mee.Balance("total", 2 * shares.sum(), noise=0, observed=2)
        pm.Normal("y", shares[0], 0.3, observed=0.2)
        pm.Deterministic("most", shares[:4].sum())
        pm.Deterministic("rest", 1 - shares[:4].sum())
        table = mee.fit().summary(["most", "rest"])
    most, rest = table.loc["most"], table.loc["rest"]
    assert most.estimate + 1.9 * most.stderr > 1
    assert most.upper == pytest.approx(1, abs=1e-9)
    assert rest.lower == pytest.approx(0, abs=1e-9)
    assert most.lower == pytest.approx(most.estimate - 1.96 * most.stderr, abs=0.01)


def test_a_cell_lies_between_zero_and_its_least_total():
    with pm.Model():
        cells = pm.Exponential("cells", 0.1, shape=(2, 2))
        mee.Balance("rows", cells.sum(axis=1), noise=0, observed=[3, 17])
        mee.Balance("columns", cells.sum(axis=0), noise=0, observed=[8, 12])
        row = mee.fit().summary().iloc[0]
    assert row.lower == 0
    assert row.upper == pytest.approx(3)
