"""The error of a cell, axis by axis."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from numpy.polynomial import legendre

import pymc_mee as mee
from pymc_mee._numerics.integration import cubature
from pymc_mee._numerics.integration.rules import rule_for


def test_a_gauss_axis_is_exact_for_the_interpolants_degree():
    rule = rule_for((True, False, True, True))
    x, _, y, z = rule.fit.points.T
    values = np.stack([x**8 * y**3 * z, y**8 * z**5], axis=1)[None]
    for axis in range(3):
        moved, weights = rule.with_gauss_axis(values, axis)
        np.testing.assert_allclose(weights @ moved[0], [1 / 72, 1 / 54], rtol=1e-12)
    # The square of the eighth Legendre polynomial vanishes on the Gauss nodes alone.
    top = legendre.Legendre.basis(8)(2 * y - 1)[None, :, None]
    squares = [
        weights @ moved[0, :, 0] ** 2
        for moved, weights in (rule.with_gauss_axis(top, axis) for axis in range(3))
    ]
    np.testing.assert_allclose(squares, [1 / 8, 0, 1 / 8], atol=1e-12)


def test_blame_by_interpolation_takes_fewer_nodes_than_by_coefficients(monkeypatch):
    t = np.linspace(0, 5, 40)
    observed = np.exp(-0.3 * t) * np.sin(5 * t + 1) + np.random.default_rng(0).normal(0, 0.1, 40)
    with pm.Model() as model:
        p = pm.Uniform("p", [0, 2, -np.pi], [1, 8, np.pi])
        mean = pm.Uniform("size", 0, 2) * pt.exp(-p[0] * t) * pt.sin(p[1] * t + p[2])
        pm.Normal("y", mean, 0.1, observed=observed)
    found = mee.fit(model, progressbar=False)._estimation.solution
    monkeypatch.setattr("pymc_mee._numerics.integration.blame._EXPLAINED", (1, 1))
    monkeypatch.setattr(cubature, "_ROUGH_AXIS", 0.3)
    plain = mee.fit(model, progressbar=False)._estimation.solution
    assert found.ensemble.n_nodes < plain.ensemble.n_nodes
    assert np.all(np.abs(found.mean - plain.mean) <= found.mean_error + plain.mean_error)
