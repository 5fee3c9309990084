"""The intervals of the scales themselves."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee
from pymc_mee._results.uncertainty.sandwich import Sandwich


def test_they_are_normal_in_the_logarithm_and_need_no_dense_root(monkeypatch):
    rng, group = np.random.default_rng(0), np.repeat(np.arange(800), 10)
    y = rng.normal(0, 0.7, 800)[group] + rng.normal(0, 0.5, len(group))
    with pm.Model():
        effect = pm.Normal("effect", 0, pm.HalfNormal("tau", 2), shape=800)
        pm.Normal("y", effect[group], pm.HalfNormal("sigma", 2), observed=y)
        fit = mee.fit()
    monkeypatch.setattr(Sandwich, "compressed", property(lambda _: pytest.fail("formed")))
    row = fit.summary().loc["sigma"]
    # Nine degrees of freedom in each group are left for σ.
    ends = row.estimate * np.exp(np.array([-1.96, 1.96]) / np.sqrt(2 * 9 * 800))
    np.testing.assert_allclose([row.lower, row.upper], ends, rtol=1e-4)


def test_a_long_function_of_a_scale_needs_no_solve_for_each_entry(monkeypatch):
    rng = np.random.default_rng(0)
    relative = rng.uniform(0.5, 2, 500)
    with pm.Model():
        sd = pm.Deterministic("sd", pm.HalfNormal("sigma", 2) * relative)
        pm.Normal("y", pm.Normal("level", 0, 5), sd, observed=rng.normal(1, relative))
        fit = mee.fit()
    solved, spread = [], Sandwich.spread
    monkeypatch.setattr(Sandwich, "spread", lambda *x: solved.append(x[1].shape[0]) or spread(*x))
    table = fit.summary(["sd"])
    assert sum(solved) <= 1
    np.testing.assert_allclose(table.stderr / table.estimate, (2 * 499) ** -0.5, rtol=0.01)
