import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee

RNG = np.random.default_rng(0)
X, TIME = np.column_stack([np.ones(200), RNG.normal(size=200)]), RNG.uniform(0.5, 2, 200)
SURVIVED = RNG.random(200) < np.exp(-TIME * np.exp(X @ [-0.5, 0.6]))


def summary(probability, observed):
    with pm.Model():
        m = X @ pm.Normal("b", 0, 100, shape=2)
        pm.Bernoulli("y", probability(m), observed=observed)
        return mee.fit().summary()[["estimate", "stderr"]]


@pytest.mark.parametrize(
    "survival",
    [lambda m: pt.exp(-TIME * pt.exp(m)), lambda m: pt.exp(-pt.exp(m + np.log(TIME)))],
)
def test_survivors_give_the_fit_of_deaths(survival):
    deaths = summary(lambda m: 1 - survival(m), ~SURVIVED)
    np.testing.assert_allclose(summary(survival, SURVIVED), deaths, rtol=1e-5)
