"""The array forms of scalar operations."""

import numpy as np

from pymc_mee._graphs.tracing.scalars import cosine, sine


def test_half_angle_forms_keep_their_digits():
    rng = np.random.default_rng(0)
    random = rng.choice([-1, 1], 10_000) * 10 ** rng.uniform(-200, 15, 10_000)
    x = np.concatenate([random, rng.uniform(-10, 10, 10_000), np.arange(-40, 41) * np.pi / 2])
    np.testing.assert_allclose(sine(x), np.sin(x), rtol=2e-15)
    np.testing.assert_allclose(cosine(x), np.cos(x), rtol=0, atol=1e-15)


def test_half_angle_forms_stay_in_the_domain_of_arcsin():
    tops = np.arange(-4, 5)[:, None] * np.pi / 2 + np.linspace(-3e-8, 3e-8, 2001)
    assert np.abs([sine(tops), cosine(tops)]).max() == 1
