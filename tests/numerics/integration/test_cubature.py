import numpy as np
import pymc as pm
import pytest
from scipy import optimize, stats

import pymc_mee as mee
from pymc_mee._numerics.integration import cells
from tests.numerics.reference import even_edges, fit_box, reference

X = np.linspace(0, 1, 9)


def simulate(curve, truth, half_width):
    clean = curve(np.array(truth, float), np)
    return clean + half_width * np.random.default_rng(0).uniform(-0.9, 0.9, clean.shape)


def only(function):
    """Make a one-row curve from a scalar function."""
    return lambda t, xp: function(t, xp) * np.ones(1)


AWKWARD = {
    "smooth": (lambda t, xp: t[0] * xp.exp(-t[1] * X), [0, 0], [5, 3], [2, 1], 0.1, 12),
    "three": (lambda t, xp: 1 / (t[0] + xp.exp(t[1] - t[2] * X)),
              [1, 0, 1], [2, 2, 5], [1.5, 1, 3], 0.02, 4),
    "modes": (lambda t, xp: xp.sin(t[0] * X), [-40], [60], [17], 0.2, 200),
    "narrow": (lambda t, xp: xp.exp(-((X - t[0]) ** 2) / 0.05), [-300], [500], [0.4], 0.05, 8000),
    "ridge": (only(lambda t, xp: (t[1] - t[0] ** 2) ** 2), [-1, -1], [1.2, 1], [0, 0.03], 1e-5, 50),
}  # fmt: skip


def assert_matches(fit, expected, width):
    error = np.abs(fit.mean["theta"].values - expected.mean)
    assert np.all(error <= 1e-6 * width)
    assert np.all(error <= fit.mean_error["theta"].values + 1e-10 * width)
    assert np.all(np.abs(fit.sd["theta"].values - expected.sd) <= 1e-6 * width)
    assert fit.divergence == pytest.approx(expected.divergence, abs=1e-5)


@pytest.mark.parametrize("name", AWKWARD)
def test_agrees_with_a_dense_grid(name):
    curve, lower, upper, truth, noise, panels = AWKWARD[name]
    y = simulate(curve, truth, noise)
    expected = reference(curve, even_edges(lower, upper, panels), y, noise)
    assert_matches(fit_box(curve, lower, upper, y, noise), expected, np.subtract(upper, lower))


@pytest.mark.parametrize(
    "curve",
    [lambda t, xp: t[1] * (t[0] < X), lambda t, xp: t[1] * xp.maximum(X - t[0], 0)],
    ids=["step", "kink"],
)
def test_steps_and_kinks(curve):
    y = simulate(curve, [0.43, 2], 0.2)
    expected = reference(curve, [X, np.linspace(0, 3, 9)], y, 0.2, order=24)
    assert_matches(fit_box(curve, [0, 0], [1, 3], y, 0.2), expected, np.array([1, 3]))


def test_mass_in_a_corner():
    # exp(Σθ) is nearly linear there, so each θ is nearly exponential with a third of the excess.
    fit = fit_box(only(lambda t, xp: xp.exp(t.sum(0))), [0] * 3, [1] * 3, [1 + 3e-7], 0)
    np.testing.assert_allclose(fit.mean["theta"], 1e-7, rtol=1e-4)
    np.testing.assert_allclose(fit.sd["theta"], 1e-7, rtol=1e-4)


@pytest.mark.parametrize("face", [0, 1])
def test_mass_against_a_face_is_reached_in_fewer_cells_than_by_halving(face, monkeypatch):
    def count_nodes():
        curve = only(lambda t, xp: xp.exp(xp.abs(t - face).sum(0)))
        fit = fit_box(curve, [0, 0], [1, 1], [1 + 2e-7], 0)
        np.testing.assert_allclose(np.abs(fit.mean["theta"] - face), 1e-7, rtol=1e-4)
        return fit._estimation.solution.ensemble.n_nodes

    graded = count_nodes()
    monkeypatch.setattr(cells, "_GRADED", 0.5)
    assert graded < 0.7 * count_nodes()


def test_a_spike_on_a_face_carries_part_of_a_balance():
    def curve(t, xp):
        return t[0] * xp.exp(t[1] * 30 * X)

    y = simulate(curve, [2, 0.1], 1.0)
    graded = np.concatenate(
        [np.linspace(0, 0.49, 60), 0.5 - np.geomspace(1e-2, 1e-10, 40)[1:], [0.5]]
    )
    expected = reference(curve, [np.linspace(1, 3, 5), graded], y, 1.0)
    assert_matches(fit_box(curve, [1, 0], [3, 0.5], y, 1.0), expected, np.array([2, 0.5]))


def test_removable_singularities_are_not_refused():
    def curve(t, xp):
        return (xp.exp(-5 * t[0] * X) - xp.exp(-5 * t[1] * X)) / (t[1] - t[0])

    y = simulate(curve, [1, 0.4], 0.1)
    edges = [np.linspace(0.1, 2, 12), np.linspace(0.1, 2, 14) ** 1.0]
    edges[1][1:-1] += 0.01
    assert_matches(fit_box(curve, [0.1] * 2, [2] * 2, y, 0.1), reference(curve, edges, y, 0.1), 1.9)


def test_blocks_within_one_vector_match_separate_fits():
    who, x = np.repeat(np.arange(3), len(X)), np.tile(X, 3)
    rates = np.array([0.5, 1.0, 2.0])
    y = np.exp(-rates[who] * x) + 0.04 * np.sin(7 * np.arange(len(x)))
    joint = fit_box(lambda t, xp: xp.exp(-t[who] * x), [0] * 3, [3] * 3, y, 0.1)
    for subject in range(3):
        alone = reference(
            lambda t, xp: xp.exp(-t[0] * X), even_edges([0], [3], 30), y[who == subject], 0.1
        )
        assert joint.mean["theta"][subject] == pytest.approx(alone.mean[0], abs=3e-6)


def test_draws_are_new_points_from_the_density():
    fit = fit_box(only(lambda t, xp: t[0] ** 2), [-6], [6], [0.25], 0)
    draws = fit.sample(5000, random_seed=0)["posterior"]["theta"].values.ravel()
    assert len(np.unique(draws)) == len(draws)
    assert stats.kstest(draws, stats.norm(0, 0.5).cdf).pvalue > 0.01


def test_an_ill_conditioned_design_matches_exact_arithmetic():
    mp = pytest.importorskip("mpmath")
    x = np.linspace(-9, -3, 30)
    design = x[:, None] ** np.arange(11)
    y = np.sin(x) + 0.005 * np.cos(40 * x)
    truth = np.polynomial.Polynomial.fit(x, y, 10).convert().coef
    centre, half = 1.1 * truth, 0.4 * np.abs(truth)
    fit = fit_box(lambda t, xp: xp.dot(design, t), centre - half, centre + half, y, 0.01)

    with mp.workdps(60):
        scaled = mp.matrix(design.tolist()) * mp.diag(half.tolist()) * 100
        target = (
            mp.matrix(y.tolist()) - mp.matrix(design.tolist()) * mp.matrix(centre.tolist())
        ) * 100
        lam = mp.matrix([1e-25] * len(y))
        for _ in range(14):
            tilts = scaled.T * lam, lam
            means = [tilt.apply(lambda u: 1 / u - mp.coth(u)) for tilt in tilts]
            spreads = [mp.diag(tilt.apply(lambda u: u**-2 - mp.sinh(u) ** -2)) for tilt in tilts]
            hessian = scaled * spreads[0] * scaled.T + spreads[1]
            lam -= mp.lu_solve(hessian, target - scaled * means[0] - means[1])
        exact = centre + half * np.array(means[0].tolist(), float)[:, 0]
    np.testing.assert_array_less(np.abs(fit.mean["theta"].values - exact), 2e-6 * half)


def test_a_heavy_tailed_prior_under_a_bounded_curve_has_no_mean():
    with pm.Model():
        gain = pm.HalfCauchy("gain", 1)
        mee.Balance("y", 2 / np.pi * pm.math.arctan(gain), noise=0, observed=0.7)
        fit = mee.fit(progressbar=False)
    # The arctangent of a half-Cauchy variable is uniform.
    exact = optimize.brentq(lambda lam: 1 / lam - 1 / np.expm1(lam) - 0.7, -10, -0.1)
    assert fit.multipliers["y"] == pytest.approx(exact, abs=1e-5)
    assert np.isnan(fit.mean["gain"])
    assert np.isinf(fit.sd["gain"])


def test_mass_that_reaches_from_small_cells_into_a_large_neighbour():
    x, rng = np.linspace(0, 1, 30), np.random.default_rng(0)

    def spots(t, xp):
        return xp.exp(-((x - t[0]) ** 2 + (x[::-1] ** 2 - t[1]) ** 2) / 0.1)

    y = spots([0.43, 0.3], np) + 0.05 * rng.uniform(-0.9, 0.9, 30)
    half = rng.uniform(20, 300)
    centre = np.zeros(2)
    edges = [np.r_[c - half, np.linspace(-1.6, 2.6, 36), c + half] for c in centre]
    fit = fit_box(spots, centre - half, centre + half, y, 0.05)
    assert fit.divergence == pytest.approx(reference(spots, edges, y, 0.05).divergence, abs=1e-5)
