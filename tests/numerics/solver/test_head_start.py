"""A start from a sample of the rows saves Hessians, and changes no answer."""

import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_mee as mee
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
