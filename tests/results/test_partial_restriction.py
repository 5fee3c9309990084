"""No part of a restriction is dropped in silence."""

import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def test_a_scale_beside_a_parameter_is_refused():
    t = np.linspace(0, 3, 20)
    y = np.exp(-0.8 * t) + np.random.default_rng(0).normal(0, 0.05, 20)
    with pm.Model():
        curve = pm.math.exp(-pm.Uniform("rate", 0, 3) * t)
        pm.Normal("y", curve, pm.HalfNormal("sigma", 1), observed=y)
        fit = mee.fit()
    with pytest.raises(mee.ModelError, match="not a scale"):
        fit.entropy_ratio_test({"rate": 0.8, "sigma": 5})
    assert fit.entropy_ratio_test(lambda v: [v["rate"] - 0.8, 0.0]).df == 1
