"""A fit that needs no random numbers has one summary."""

import numpy as np
import pymc as pm

import pymc_mee as mee


def test_derived_intervals_do_not_depend_on_the_seed():
    with pm.Model():
        b = pm.Normal("b", 0, 10, shape=2)
        pm.Normal("y", b, 1, observed=[2.0, 3.0])
        pm.Deterministic("product", b.prod())
        first, second = (mee.fit(random_seed=seed).summary("product") for seed in (1, 2))
    np.testing.assert_allclose(first[["lower", "upper"]], second[["lower", "upper"]])
