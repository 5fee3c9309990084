"""A start from a sample of the rows saves Hessians, and changes no answer."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_mee as mee
from pymc_mee._numerics.laws import Uniform
from pymc_mee._numerics.solver import block_solver

ROWS = 60_000


def regression(kind):
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2)), np.arange(ROWS) % 2000 == 7])
    m = X @ [-2, 0.5, -0.7, 1.5]
    with pm.Model() as model:
        prior = pm.Uniform("b", -8, 9, shape=4) if kind == "box" else pm.Normal("b", 0, 30, shape=4)
        if kind in ("counts", "box"):
            pm.Poisson("y", pm.math.exp(X @ prior), observed=rng.poisson(np.exp(m)))
        elif kind == "choices":
            logits = (X @ prior)[:, None] * np.arange(3)
            y = (m[:, None] * np.arange(3) + rng.gumbel(size=(ROWS, 3))).argmax(axis=1)
            pm.Categorical("y", logit_p=logits, observed=y)
        else:
            chance = {"logit": special.expit(m), "rare": 1e-4, "separated": m > -2}[kind]
            pm.Bernoulli("y", logit_p=X @ prior, observed=rng.random(ROWS) < chance)
    return model


@pytest.mark.parametrize("kind", ["logit", "counts", "box", "choices", "rare", "separated"])
def test_the_answer_is_that_of_a_cold_start(kind, monkeypatch):
    model = regression(kind)
    warm = mee.fit(model, progressbar=False)._estimation.solution
    monkeypatch.setattr(block_solver, "head_start", lambda *_: None)
    cold = mee.fit(model, progressbar=False)._estimation.solution
    np.testing.assert_allclose(warm.mean, cold.mean, rtol=1e-7, atol=1e-7)
    np.testing.assert_allclose(warm.multipliers, cold.multipliers, atol=1e-6)
    assert warm.iterations <= (cold.iterations if kind in ("rare", "separated") else 3)


def within_intervals(reach, outlier=0.0):
    """Uneven intervals, off centre, whose errors go out to `reach` of them. Some y are missing."""
    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 2)), np.arange(ROWS) % 2000 == 7])
    half = rng.uniform(0.2, 2, ROWS)
    y = X @ [-2, 0.5, -0.7, 1.5] + half * (0.5 + reach * rng.uniform(-1, 1, ROWS))
    y[1] += outlier
    y[::100] = np.nan
    with pm.Model() as model:
        noise = pm.Uniform.dist(-0.5 * half, 1.5 * half)
        mee.Balance("y", X @ pm.Uniform("b", -8, 9, shape=4), noise=noise, observed=y)
    return model


@pytest.mark.parametrize("reach", [0.1, 0.8, 0.97, 1])
def test_interval_noise_gets_the_answer_of_a_cold_start(reach, monkeypatch):
    model = within_intervals(reach)
    warm = mee.fit(model, progressbar=False)._estimation.solution
    monkeypatch.setattr(block_solver, "head_start", lambda *_: None)
    cold = mee.fit(model, progressbar=False)._estimation.solution
    np.testing.assert_allclose(warm.mean, cold.mean, atol=1e-8)
    np.testing.assert_allclose(warm.multipliers, cold.multipliers, rtol=1e-4, atol=1e-6)
    assert warm.iterations <= 3


def test_an_outlier_that_the_sample_misses_is_still_named():
    with pytest.raises(mee.InfeasibleError, match=r"y\[1\]"):
        mee.fit(within_intervals(0.8, outlier=10), progressbar=False)


def test_the_rough_tilt_inverts_the_mean():
    shares = np.linspace(-0.999, 0.999, 40_000)
    law = Uniform(-1.0, np.linspace(0, 50, len(shares)))
    reached = law.shares(law.center + law.tilt(law.rough_tilt(shares)).mean)
    np.testing.assert_allclose(reached, shares, atol=1e-3)
