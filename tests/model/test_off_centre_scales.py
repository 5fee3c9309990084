import numpy as np
import pymc as pm
import pytest
from numpy.testing import assert_allclose

import pymc_mee as mee

RNG = np.random.default_rng(1)
GROUP = np.arange(40) % 8
Y = 1 + RNG.normal(0, 1.5, 8)[GROUP] + RNG.normal(0, 0.5, 40)


def uniform(m, s):
    return m + s * pm.Uniform("u", -1, 1, shape=8)


def normal(m, s):
    return m + s * pm.Normal("u", 0, 1, shape=8)


def fitted(effects, link=lambda x: x):
    with pm.Model():
        mean = effects(pm.Normal("m", 0, 5), pm.Uniform("s", 0, 6))[GROUP]
        pm.Normal("y", link(mean), 0.5, observed=Y)
        fit = mee.fit()
    return [fit.scales["s"], fit.mean["m"]]


@pytest.mark.parametrize(
    ("plain", "other"),
    [
        (uniform, lambda m, s: m + s * (2 * pm.Uniform("u", 0, 1, shape=8) - 1)),
        (normal, lambda m, s: m + s * (pm.Normal("u", 3, 1, shape=8) - 3)),
    ],
)
def test_effects_need_not_be_written_about_zero(plain, other):
    assert_allclose(fitted(other), fitted(plain), rtol=1e-4)


def test_the_width_of_a_support_of_points_is_a_scale():
    # These many points, equally spaced, are all but uniform.
    points = (np.arange(128) - 63.5) / 64
    found = fitted(lambda m, s: m + s * mee.Points("u", points, shape=8))
    assert_allclose(found, fitted(uniform), rtol=1e-2)
