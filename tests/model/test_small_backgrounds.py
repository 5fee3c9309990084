import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee

X = np.linspace(-2, 2, 40)
COUNTS = 1 + np.random.default_rng(0).poisson(10 * (1 + np.exp(X)))


def counts(mean, unit):
    pm.Poisson("y", 10 / unit * mean, observed=COUNTS)


def amounts(mean, unit):
    pm.Gamma("y", 20.0, 20.0 / mean, observed=COUNTS * unit / 10)


@pytest.mark.parametrize("likelihood", [counts, amounts])
def test_a_background_counts_in_any_units(likelihood):
    def slope(unit):
        with pm.Model():
            likelihood(unit + pt.exp(np.log(unit) + pm.Uniform("slope", 0, 2) * X), unit)
            return mee.fit().estimate["slope"].item()

    assert slope(1e-6) == pytest.approx(slope(1.0), rel=1e-4)
