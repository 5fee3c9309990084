import numpy as np
import pymc as pm
import pytest
from scipy import special

import pymc_mee as mee


def test_a_small_background_counts_among_many_trials():
    x = np.linspace(-2, 2, 40)
    cases = np.round(10**9 * (1e-7 + special.expit(x - 16)))
    with pm.Model():
        risk = 1e-7 + pm.math.sigmoid(pm.Uniform("slope", 0, 2) * x - 16)
        pm.Binomial("y", 10**9, risk, observed=cases)
        assert mee.fit().estimate["slope"].item() == pytest.approx(1, abs=0.01)
