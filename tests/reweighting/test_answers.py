"""`reweight` against closed forms and a direct convex solve of the primal."""

import cloudpickle
import cvxpy as cp
import numpy as np
import pymc as pm
import pytest
from scipy import optimize, special
from threadpoolctl import threadpool_limits

import pymc_mee as mee
from pymc_mee._reweighting import table, term


def correlated(n_draws, n_columns, seed=0):
    rng = np.random.default_rng(seed)
    common = rng.normal(size=(n_draws, 3)) @ rng.normal(size=(3, n_columns))
    return common / 3**0.5 + rng.gamma(4, 0.5, (n_draws, n_columns))


def independent(n_draws, n_columns):
    return np.random.default_rng(0).gamma(4, 0.5, (n_draws, n_columns))


def smooth(n_draws, n_columns):
    centre, width = np.random.default_rng(0).uniform([0, 0.05], [1, 0.3], (n_draws, 2)).T
    return np.exp(-(((np.linspace(0, 1, n_columns) - centre[:, None]) / width[:, None]) ** 2))


def known_tilt(rows, seed=1):
    multipliers = np.random.default_rng(seed).normal(size=rows.shape[1])
    multipliers /= (rows @ multipliers).std()
    return multipliers, special.softmax(-rows @ multipliers)


def primal(rows, prior, penalty_and_constraints):
    weights = cp.Variable(len(rows))
    penalty, constraints = penalty_and_constraints(weights @ rows)
    objective = cp.Minimize(cp.sum(cp.rel_entr(weights, prior)) + penalty)
    problem = cp.Problem(objective, [cp.sum(weights) == 1, *constraints])
    problem.solve(solver=cp.CLARABEL, tol_gap_abs=1e-10, tol_gap_rel=1e-10, tol_feas=1e-10)
    return weights.value, problem.value


def test_jaynes_die():
    faces = np.arange(1, 7)
    rate = optimize.brentq(lambda x: special.softmax(-x * faces) @ faces - 4.5, -2, 2, xtol=1e-14)
    expected = special.softmax(-rate * faces)
    result = mee.reweight(faces, 4.5, noise=0)
    np.testing.assert_allclose(result.weights, expected, rtol=1e-9)
    np.testing.assert_allclose([*result.multipliers, *result.fitted], [rate, 4.5], rtol=1e-9)
    assert result.ess == pytest.approx(1 / np.sum(expected**2))
    assert result.divergence == pytest.approx(expected @ np.log(6 * expected))
    assert result.effective_fraction == pytest.approx(np.exp(-result.divergence))
    assert repr(cloudpickle.loads(cloudpickle.dumps(result))) == repr(result)


def test_mixed_noise_and_prior_weights_match_the_primal():
    rows, rng = correlated(120, 6), np.random.default_rng(2)
    prior = rng.dirichlet(np.full(120, 5.0))
    y = prior @ rows + [0.3, -0.4, -0.3, 0.3, 3.0, 0.4]
    points = np.array([-0.3, 0.0, 0.3])
    noise = [0, pm.Normal.dist(0, 0.2), (0, np.inf), (-np.inf, 0), (0, None)]

    def rest(mean):
        shares = cp.Variable(3)
        penalty = cp.square(y[1] - mean[1]) / (2 * 0.2**2) + cp.sum(cp.rel_entr(shares, 1 / 3))
        limits = [mean[0] == y[0], mean[2] <= y[2], mean[3] >= y[3], mean[4] <= y[4]]
        return penalty, [*limits, cp.sum(shares) == 1, mean[5] + shares @ points == y[5]]

    weights, divergence = primal(rows, prior, rest)
    result = mee.reweight(rows, y, noise=[*noise, mee.Points.dist(points)], weights=7 * prior)
    np.testing.assert_allclose(result.weights, weights, atol=1e-6)
    assert result.divergence == pytest.approx(divergence, abs=1e-7)
    assert result.multipliers[4] == 0


def test_many_redundant_inequalities_match_the_primal():
    base, rng = correlated(150, 3), np.random.default_rng(3)
    mixes = rng.uniform(size=(3, 200))
    rows = base @ np.hstack([mixes, mixes])
    y = rows.mean(axis=0) - np.tile(rng.uniform(-0.2, 0.4, 200), 2)
    weights, divergence = primal(rows, np.full(150, 1 / 150), lambda mean: (0, [mean <= y]))
    result = mee.reweight(rows, y, noise=(0, np.inf))
    np.testing.assert_allclose(result.weights, weights, atol=1e-6)
    assert result.divergence == pytest.approx(divergence, abs=1e-7)
    assert np.all(result.fitted <= y + 1e-9)


@pytest.mark.parametrize("make", [correlated, independent, smooth])
@pytest.mark.parametrize("shape", [(500, 8), (20_000, 60), (3000, 400), (50, 3000)])
@pytest.mark.parametrize("kind", ["normal", "interval", "laplace"])
def test_recovers_a_known_tilt(make, shape, kind):
    rows = make(*shape)
    multipliers, weights = known_tilt(rows)
    u = 0.05 * multipliers
    noise, error = {
        "normal": (pm.Normal.dist(0, 0.05), -0.05 * u),
        "interval": (0.05, 0.05 * (1 / u - 1 / np.tanh(u))),
        "laplace": (pm.Laplace.dist(0, 0.05), -0.1 * u / (1 - u**2)),
    }[kind]
    result = mee.reweight(rows, weights @ rows + error, noise=noise)
    np.testing.assert_allclose(result.weights, weights, rtol=1e-6)
    np.testing.assert_allclose(result.multipliers, multipliers, atol=1e-5)
    np.testing.assert_allclose(result.fitted, result.weights @ rows, atol=1e-12)
    assert result.residual < 2e-8


@pytest.mark.parametrize("noise", [0, (0, np.inf)])
def test_a_large_table_without_noise(noise):
    rows = correlated(20_000, 60)
    weights = special.softmax(-rows @ np.linspace(0.01, 0.1, 60))
    result = mee.reweight(rows, weights @ rows, noise=noise)
    np.testing.assert_allclose(result.weights, weights, rtol=1e-6)


def test_a_steep_tilt_of_independent_columns_needs_no_exact_hessian(monkeypatch):
    rows = independent(6000, 400)
    multipliers = 1.7 * known_tilt(rows)[0]
    weights = special.softmax(-rows @ multipliers)
    monkeypatch.setattr(term.DrawTerm, "root", lambda *_: pytest.fail("squared the table"))
    result = mee.reweight(rows, weights @ rows - 0.05**2 * multipliers, sigma=0.05)
    np.testing.assert_allclose(result.weights, weights, rtol=1e-6)


def test_tol_bounds_the_residual():
    rows = correlated(20_000, 60)
    y, noise = known_tilt(rows)[1] @ rows, pm.Normal.dist(0, 0.05)
    result = mee.reweight(rows, y, noise=noise, tol=1e-3)
    left = np.abs(result.weights @ rows - 0.05**2 * result.multipliers - y).max() / 0.05
    assert 1e-7 < left <= 1e-3
    assert result.residual == pytest.approx(left, rel=1e-4)


def test_threads_and_memory_order_change_nothing(monkeypatch):
    monkeypatch.setattr(table, "_BLOCK_ENTRIES", 2**16)
    rows = correlated(10_000, 30)
    y = known_tilt(rows)[1] @ rows
    results = []
    for threads, order in [(1, "C"), (2, "C"), (2, "F")]:
        with threadpool_limits(threads):
            results.append(mee.reweight(np.asarray(rows, order=order), y, noise=0.1).weights)
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=1e-10)


@pytest.mark.parametrize("shape", [(300, 4), (30_000, 60)])
def test_prior_weights_count_draws_and_zeros_drop_them(shape):
    rows = correlated(*shape)
    counts = np.random.default_rng(4).integers(0, 3, len(rows))
    counts[: len(rows) // 3] = 0
    rows[0] = 1e6
    repeated = np.repeat(rows, counts, axis=0)
    y = known_tilt(repeated)[1] @ repeated
    result = mee.reweight(rows, y, noise=0, weights=counts)
    plain = mee.reweight(repeated, y, noise=0)
    owners = np.repeat(np.arange(len(rows)), counts)
    expected = np.bincount(owners, plain.weights, len(rows))
    np.testing.assert_allclose(result.weights, expected, rtol=1e-6)
    assert result.divergence == pytest.approx(plain.divergence)
    with pytest.raises(mee.InfeasibleError):
        mee.reweight(rows, y + 100, noise=0, weights=counts)


def test_a_missing_observation_adds_no_balance():
    rows = correlated(300, 3)
    y = rows.mean(axis=0) + np.array([0.2, np.nan, -0.1])
    result = mee.reweight(rows, y, noise=[0, 5, 0.1])
    without = mee.reweight(rows[:, ::2], y[::2], noise=[0, 0.1])
    np.testing.assert_allclose(result.weights, without.weights)
    np.testing.assert_allclose(result.fitted, result.weights @ rows)
    assert result.multipliers[1] == 0


def test_column_ess_is_its_definition():
    rows = np.c_[correlated(2000, 2) + np.array([0, 1e9]), np.full(2000, 0.1)]
    result = mee.reweight(rows, [2.3, np.nan, np.nan], noise=0)
    shares = result.weights[:, None] * (rows[:, :2] - result.weights @ rows[:, :2]) ** 2
    expected = [*(shares.sum(0) ** 2 / (shares**2).sum(0)), result.ess]
    np.testing.assert_allclose(result.column_ess, expected, rtol=1e-4)


def test_the_theta_of_bme_is_a_factor_on_the_variance():
    rows, theta, sigma = correlated(100, 3), 7.0, np.array([0.1, 0.2, 0.05])
    y = rows.mean(axis=0) + 0.4

    def chi_squared(mean):
        return cp.sum_squares((mean - y) / sigma) / (2 * theta), []

    result = mee.reweight(rows, y, noise=pm.Normal.dist(0, theta**0.5 * sigma))
    weights, _ = primal(rows, np.full(100, 0.01), chi_squared)
    np.testing.assert_allclose(result.weights, weights, atol=1e-6)


def test_held_out_draws_show_a_fit_to_the_noise_of_the_sample():
    """The targets are the true means, so all of λ is noise. It moves standard normals to −λ."""
    rng = np.random.default_rng(0)
    held_out = rng.normal(size=(50_000, 20))
    result = mee.reweight(rng.normal(size=(200, 20)), np.zeros(20), noise=0)
    assert np.abs(result.multipliers).max() > 0.1
    miss = result.weights_of(held_out) @ held_out
    np.testing.assert_allclose(miss, -result.multipliers, atol=0.02)  # 4 standard errors
