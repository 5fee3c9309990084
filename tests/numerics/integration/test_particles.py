import numpy as np
import pytest

import pymc_mee as mee
from pymc_mee._numerics.integration import particles
from tests.numerics.reference import box_model, coupled_trial, entangled, fit_box

RNG = np.random.default_rng(0)
MIXING = RNG.normal(size=(8, 20))


def waves(t, xp):
    return xp.dot(MIXING[:, : t.shape[0] if xp is np else t.type.shape[0]], xp.sin(t))


def both_ways(dimension, **options):
    """Fit a separable model by cubature, and by particles with its structure hidden."""
    box = [-2] * dimension, [2] * dimension
    y = waves(np.linspace(-1, 1.5, dimension), np)
    return fit_box(waves, *box, y, 0.3), fit_box(entangled(waves), *box, y, 0.3, **options)


def assert_agree(exact, rough, tolerance):
    assert "particles" in repr(rough)
    error = np.abs(rough.mean - exact.mean)["theta"]
    assert np.all(error <= tolerance)
    assert np.all(error <= rough.mean_error["theta"])
    assert np.all(rough.mean_error["theta"] <= tolerance)
    assert np.all(np.abs(rough.sd - exact.sd)["theta"] <= tolerance)
    assert rough.divergence == pytest.approx(exact.divergence, abs=0.05)


@pytest.mark.parametrize(("dimension", "tol"), [(5, 5e-4), (20, None)])
def test_particles_agree_with_cubature(dimension, tol):
    exact, rough = both_ways(dimension, tol=tol)
    assert_agree(exact, rough, 4 * (tol or 5e-3))


@pytest.mark.parametrize("dimension", [5, 10])
def test_particles_agree_with_a_lattice_on_a_coupled_curve(dimension):
    def logistic(s, x, xp):
        return 1 / (1 + xp.exp(6 * s[0] * (s[1] - x)))

    fit, exact = coupled_trial(logistic, dimension, 0.03, seed=0)
    assert "particles" in repr(fit)
    assert np.abs(exact - 0.5).max() > 0.02
    assert np.all(np.abs(fit.mean["theta"] - exact) <= fit.mean_error["theta"])
    assert fit.mean_error["theta"].max() <= 5e-3


def test_chains_agree_with_cubature(monkeypatch):
    monkeypatch.setattr(particles, "_LEAST_EFFICIENCY", 0.9)
    exact, rough = both_ways(8)
    assert rough._estimation.solution.ensemble.factors[0].integrator.layout()["stride"] > 0
    assert_agree(exact, rough, 0.02)
    tree = rough.sample(500, random_seed=0)
    draws = tree["posterior"]["theta"]
    assert len(np.unique(draws[..., 0])) == 2000
    assert np.all(
        np.abs(draws.mean(("chain", "draw")) - exact.mean["theta"]) < 0.1 * exact.sd["theta"]
    )


def test_the_same_seed_gives_the_same_result():
    model = box_model(entangled(waves), [-2] * 4, [2] * 4, waves(np.full(4, 0.3), np), 0.5)
    first, again, other = (mee.fit(model, random_seed=seed).mean["theta"] for seed in (1, 1, 2))
    np.testing.assert_array_equal(first, again)
    assert np.all(first != other)


def test_particles_find_the_spikes_of_a_steep_curve():
    x = np.linspace(50, 125, 12)

    def steep(t, xp):
        return t[0] * xp.exp(t[1] / (x + t[2]))

    y = steep(np.array([0.0056, 6180, 345]), np) + 4 * np.sin(x)
    lower, upper = [0.004, 4300, 240], [0.008, 9300, 520]
    exact = fit_box(steep, lower, upper, y, 8)
    rough = fit_box(entangled(steep), [*lower, 0], [*upper, 1], y, 8)
    assert "particles" in repr(rough)
    error = np.abs(rough.mean["theta"].values[:3] - exact.mean["theta"].values)
    assert np.all(error < 5e-3 * np.subtract(upper, lower))


def test_chains_are_left_once_the_proposal_fits(monkeypatch):
    def sharpen(self, focus, error, goal, plain=particles.Particles.sharpen):
        if not strides:
            self._stride = 0.5
            self._renew(self._size, focus)
        strides.append(self._stride)
        plain(self, focus, error, goal)

    strides = []
    monkeypatch.setattr(particles.Particles, "sharpen", sharpen)
    exact, rough = both_ways(6)
    assert strides[0] > 0
    assert rough._estimation.solution.ensemble.factors[0].integrator.layout()["stride"] == 0
    assert_agree(exact, rough, 0.02)


def test_a_few_heavy_points_do_not_call_for_chains(monkeypatch):
    t, heat = np.geomspace(0.3, 40, 12), np.array([[-1.0], [0], [1.5]])

    def product(p, xp):
        first, second = (xp.exp(p[i] + p[2 + i] * heat) for i in range(2))
        return (xp.exp(-second * t) * (1 - xp.exp(-first * t))).ravel()

    y = product(np.array([-1, -2.5, 0.7, 1]), np) + np.random.default_rng(1).normal(0, 0.0008, 36)
    monkeypatch.delattr(particles.Particles.__base__, "_chains")
    fit = fit_box(product, [-7, -8, 0, 0], [4, 3, 2, 2], y, 0.004)
    assert "particles" in repr(fit)
    np.testing.assert_allclose(fit.estimate["theta"], [-1, -2.5, 0.7, 1], atol=0.05)
