"""Derived quantities that are undefined or overflow for some parameters."""

import pymc as pm
import pytest

import pymc_mee as mee


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_an_interval_reaches_the_edge_of_the_domain():
    with pm.Model():
        b = pm.Normal("b", 0, 100)
        pm.Normal("y", b, 1, observed=0.5)
        pm.Deterministic("root", pm.math.sqrt(b))
        pm.Deterministic("huge", pm.math.exp(b))
        row = mee.fit().summary(["root", "huge"]).loc["root"]
    assert 0 <= row.lower < 0.1
    assert row.upper == pytest.approx((0.5 + 1.96) ** 0.5, rel=0.1)
