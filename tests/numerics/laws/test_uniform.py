import mpmath as mp
import numpy as np
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import stats
from threadpoolctl import threadpool_limits

from pymc_mee._numerics.laws import Uniform, uniform

SIZES = np.array([1e-12, 3e-5, 1e-3, 0.199, 0.201, 1, 30, 800, 1e8, 1e100])
TILTS = np.r_[-SIZES, 0.0, SIZES]


def exact_moments(u):
    if not u:
        return 0, 0, 1 / 3
    with mp.workdps(80):
        u = mp.mpf(u)
        return mp.log(mp.sinh(u) / u), 1 / u - mp.coth(u), 1 / u**2 - 1 / mp.sinh(u) ** 2


EXACT = np.array([exact_moments(u) for u in TILTS], float).T


def test_moments_hold_from_zero_to_huge_tilts():
    functions = [f(TILTS, 1.0) for f in (uniform.log_mgf, uniform.mean)]
    np.testing.assert_allclose(functions, EXACT[:2], rtol=1e-12)
    np.testing.assert_allclose(np.squeeze(Uniform(4, 6).tilt(TILTS[:, None])), EXACT, rtol=1e-12)


@pytest.mark.parametrize("shape", [(300_001,), (30_001, 3), (2, 40_001), (5, 3, 5000), (4, 0)])
def test_chunks_line_up_with_each_entrys_width(shape):
    rng = np.random.default_rng(0)
    eta, half = rng.normal(size=shape), rng.uniform(0.5, 2, shape[-1])
    with threadpool_limits(2, user_api="blas"):
        found = Uniform(-half, half).tilt(eta).mean
    np.testing.assert_allclose(found, uniform.mean(eta, half))


def test_graphs_have_the_right_gradients():
    eta = pt.dvector()
    outputs = [uniform.log_mgf(eta, 1.0, pt), uniform.mean(eta, 1.0, pt)]
    outputs += [uniform.log_density(0.5, eta, -1.0, 1.0, pt)]
    gradients = [pt.grad(x.sum(), eta) for x in outputs]
    found = pytensor.function([eta], gradients, mode="FAST_COMPILE")(TILTS)
    np.testing.assert_allclose(found, [-EXACT[1], -EXACT[2], EXACT[1] - 0.5], rtol=1e-9)


@pytest.mark.parametrize("eta", TILTS[np.abs(TILTS) < 1e9])
def test_density_cdf_quantiles_and_draws_agree(eta):
    lower, upper = (0.0, 2.0) if eta >= 0 else (-2.0, 0.0)
    q = np.array([1e-6, 0.3, 0.9])
    x = uniform.inverse_cdf(q, eta, lower, upper)
    with mp.workdps(60):
        rate = mp.mpf(eta or 1e-30)
        total = mp.exp(-rate * lower) - mp.exp(-rate * upper)
        cdf = [(mp.exp(-rate * lower) - mp.exp(-rate * v)) / total for v in x]
        log_density = [mp.log(rate / total) - rate * v for v in x]
    np.testing.assert_allclose(np.array(cdf, float), q, rtol=1e-9)
    np.testing.assert_allclose(uniform.log_cdf(x, eta, lower, upper), np.log(q), rtol=1e-9)
    found = uniform.log_density(x, eta, lower, upper)
    np.testing.assert_allclose(found, np.array(log_density, float), rtol=1e-12)
    ends = uniform.inverse_cdf(np.array([0.0, 1.0]), eta, lower, upper)
    np.testing.assert_allclose(ends, [lower, upper], atol=1e-11)
    draws = Uniform(lower, upper).draw(np.full((2000, 1), eta), np.random.default_rng(0))[:, 0]
    assert stats.kstest(np.exp(uniform.log_cdf(draws, eta, lower, upper)), "uniform").pvalue > 0.01
