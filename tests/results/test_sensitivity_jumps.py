import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest

import pymc_mee as mee

X = np.arange(10) + 0.5
STEPS = {
    "switch": lambda gap: pt.switch(gap < 0, 0.0, 1.0),
    "sign": lambda gap: (1 + pt.sign(gap)) / 2,
    "remainder": lambda gap: (gap - gap % 20) / 20 + 1,
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
@pytest.mark.parametrize("seed", range(3))
def test_a_jump_is_found_though_few_draws_cross_it(step, seed):
    y = (X > 4) + np.random.default_rng(0).uniform(-0.2, 0.2, 10)
    with pm.Model():
        curve = step(pm.Data("x", X) - pm.Uniform("place", 0, 10))
        mee.Balance("y", curve, noise=0.3, observed=y)
        fit = mee.fit(random_seed=seed)
    with pytest.raises(mee.ModelError, match="jumps at a place that depends on 'x'"):
        fit.sensitivity("x")


def test_a_step_that_no_parameter_moves_is_harmless():
    with pm.Model():
        x, slope = pm.Data("x", X), pm.Uniform("slope", 0, 10)
        mee.Balance("y", slope * x * (x + pt.zeros_like(slope) > 0), noise=0, observed=2 * X)
        change = mee.fit().sensitivity("x").mean["x"]["slope"].values @ X
    assert change == pytest.approx(-2)  # the slope is y / x
