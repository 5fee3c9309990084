"""The error counts the shift that skewed noise gives the curve."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def test_the_intercept_is_covered_and_the_slope_stays_sharp():
    x = np.linspace(-1, 1, 2000)
    y = 2 + 0.8 * x + np.random.default_rng(0).gumbel(0, 0.2, len(x))
    with pm.Model():
        pm.Gumbel("y", pm.Uniform("a", 0, 5) + pm.Uniform("b", 0, 3) * x, 0.2, observed=y)
        a, b = mee.fit().summary().itertuples()
    assert a.lower < 2 < a.upper
    assert a.stderr == pytest.approx(abs(a.estimate - 2), rel=0.5)
    assert b.stderr < 1.1 * np.std(y - 0.8 * x) / np.linalg.norm(x)
