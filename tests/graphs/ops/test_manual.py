"""The recipes and caveats of the manual's section on graphs, against a plain quadrature."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pytensor.raise_op import Assert
from scipy import optimize, special

import pymc_mee as mee
from pymc_mee._graphs.ops import numerical

X, Y, WIDTH = np.array([0.0, 1.0, 2.0]), np.array([2.05, 0.85, 0.45]), 0.15
BOX = {"lower": [0.0, 0.0], "upper": [5.0, 3.0]}


def phi(theta):
    return theta[0] * pt.exp(-theta[1] * X)


def test_the_dual_at_the_root_is_its_minimum():
    nodes, weights = np.polynomial.legendre.leggauss(60)
    curves = 2.5 * (1 + nodes)[:, None, None] * np.exp(-1.5 * np.outer(1 + nodes, X))

    def dual(lam):
        log_p = special.logsumexp(-curves @ lam, b=3.75 * np.outer(weights, weights))
        return log_p + np.log(2 * np.sinh(lam * WIDTH) / lam).sum() + lam @ Y

    best = optimize.minimize(dual, np.ones(3), jac="3-point", tol=1e-10)
    lam = mee.solve_lambda(phi, **BOX, noise=WIDTH, observed=Y)
    log_q = mee.noise_log_normalizer(lam, -WIDTH, WIDTH).sum()
    entropy = mee.log_normalizer(phi, lam, **BOX) + log_q + lam @ Y
    assert_allclose(lam.eval(mode="FAST_COMPILE"), best.x, rtol=1e-4)
    assert_allclose(entropy.eval(mode="FAST_COMPILE"), best.fun, rtol=1e-6)


def test_a_constant_normaliser_is_integrated_once(monkeypatch):
    with pm.Model() as model:
        mee.MaxEnt("theta", phi, [0.6, -2.1, 1.8], **BOX)
    logp = model.compile_logp(mode="FAST_COMPILE")
    first = logp({"theta_interval__": np.zeros(2)})
    monkeypatch.delattr(numerical, "integrate")
    assert logp({"theta_interval__": np.ones(2)}) != first


def test_an_assertion_must_hold_on_the_whole_box():
    normaliser = mee.log_normalizer(lambda t: Assert("a > 1")(t, t[0] > 1), [1.0, 1.0], **BOX)
    with pytest.raises(mee.ModelError, match=r"'a > 1' fails at theta\[0\]"):
        normaliser.eval(mode="FAST_COMPILE")
