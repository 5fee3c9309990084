import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import pymc_mee as mee

BULK = np.linspace(0, 1, 40)


@pytest.mark.parametrize("huge", [1e12, 1e15, 1e40])
@pytest.mark.parametrize("noise", [0, (0, np.inf)])
def test_a_huge_point_costs_the_others_no_digits(huge, noise):
    with pm.Model():
        mee.Balance("y", mee.Points("x", np.append(BULK, huge)), noise=noise, observed=0.3)
        fit = mee.fit()
    root = optimize.brentq(lambda tilt: special.softmax(-tilt * BULK) @ BULK - 0.3, 0, 9)
    assert_allclose([fit.mean["x"], fit.multipliers["y"]], [0.3, root], rtol=1e-8)
