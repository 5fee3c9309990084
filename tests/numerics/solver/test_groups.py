"""Groups that share a parameter, against the same problem solved with dense matrices."""

from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy.special import softmax

import pymc_mee as mee
from pymc_mee._graphs.tracing import evaluator
from pymc_mee._numerics.solver import adaptation, assessment, solve
from pymc_mee._numerics.solver.omission import Omission
from pymc_mee._results.response import mean_response


def panel(groups, shared, half_width=None):
    """Decays on groups of unequal sizes, in shuffled rows."""
    rng = np.random.default_rng(0)
    group = rng.permutation(np.repeat(np.arange(groups), 2 + np.arange(groups) % 3))
    x = rng.uniform(0, 3, len(group))
    y = rng.uniform(1, 3, groups)[group] * np.exp(-0.8 * x) + rng.normal(0, 0.1, len(x))
    with pm.Model() as model:
        start = pm.Uniform("start", 0, 5, shape=groups)[group]
        if shared == "level":
            rate = pm.Uniform("rate", 0, 3, shape=groups)[group]
            mean = start * pt.exp(-rate * x) + pm.Uniform("level", -1, 1)
        elif shared == "rate":
            mean = start * pt.exp(-pm.Uniform("rate", 0, 3) * x)
        else:
            start += pm.Normal("common", 0, 1)
            mean = start * pt.exp(-pm.Uniform("rate", 0, 3) * x)
            mean += pm.Normal("offset", 0, 0.1, shape=groups)[group]
        if half_width is None:
            pm.Normal("y", mean, 0.1, observed=y)
        else:
            mee.Balance("y", mean, noise=half_width, observed=y + 30 * (np.arange(len(y)) == 5))
    return model


def solution_of(model):
    return mee.fit(model=model, progressbar=False, random_seed=0)._estimation.solution


@pytest.mark.parametrize("shared", ["level", "rate", "both"])
def test_stacked_and_packed_factors_match_plain_ones(shared, monkeypatch):
    model = panel(26, shared)
    found = solution_of(model)
    factors = found.problem.curve.factors
    assert len(factors) == 26 or len(factors[0].packing.owners) == 1 + (shared == "both")
    monkeypatch.setattr(evaluator, "_COLUMNS_A_LAYER", 1000)
    monkeypatch.setattr(adaptation, "MANY_FACTORS", 1000)
    monkeypatch.setattr(assessment, "_MOST_SOLVES", 1000)
    plain = solution_of(model)
    assert np.all(np.abs(found.mean - plain.mean) <= found.mean_error + plain.mean_error)
    assert found.mean_error.max() < 1e-5
    np.testing.assert_allclose(found.sd, plain.sd, atol=1e-5)
    np.testing.assert_allclose(found.leverage, plain.leverage, atol=1e-5)
    assert found.curvature.log_det() == pytest.approx(plain.curvature.log_det(), abs=1e-3)
    mine, theirs = (each.ensemble.factors[0].summary for each in (found, plain))
    np.testing.assert_allclose(mine.covariance, theirs.covariance, atol=1e-4)
    slopes = np.random.default_rng(0).normal(size=(2, len(found.mean)))
    np.testing.assert_allclose(
        mean_response(found, slopes), mean_response(plain, slopes), atol=1e-3
    )
    draws = found.ensemble.draw(2000, np.random.default_rng(0))
    assert np.abs((draws.mean(axis=0) - found.mean) / found.sd).max() < 4.5 / np.sqrt(2000)


def test_a_shared_rate_takes_no_more_steps_or_room_a_node_for_more_groups():
    few, many = (solution_of(panel(groups, "rate")) for groups in (100, 1200))
    assert many.iterations <= min(few.iterations + 8, 25)
    sizes = [each.ensemble.factors[0].integrator.nodes.features[0].size for each in (few, many)]
    assert sizes[1] <= sizes[0] + 4 < 50


@pytest.mark.parametrize("shared", ["level", "rate"])
def test_a_fold_starts_near_the_answer_of_a_cold_start(shared, monkeypatch):
    full = solution_of(panel(120, shared))
    rows, weights = np.arange(0, len(full.multipliers), 10), full.problem.weights.copy()
    weights[rows] = 0
    cold = solve(replace(full.problem, weights=weights), seed=0)
    starts, approach = [], adaptation.Adaptation._approach
    monkeypatch.setattr(
        adaptation.Adaptation, "_approach", lambda x: starts.append(x.point.value) or approach(x)
    )
    fold = Omission(full, None, 0, np.inf).without(rows)
    assert np.all(np.abs(fold.mean - cold.mean) <= fold.mean_error + cold.mean_error)
    assert -starts[0] > cold.objective / 2  # a cold start is at 0


def test_two_shared_rates_are_settled_together(monkeypatch):
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 5)
    y = (
        rng.uniform(1, 3, (40, 1)) * np.exp(-0.3 * x)
        + np.exp(-3 * x)
        + rng.normal(0, 0.05, (40, 5))
    )
    with pm.Model() as model:
        decays = pt.exp(-pm.Uniform("rate", [0, 1], [1, 5])[:, None] * x)
        mean = pm.Uniform("start", 0, 5, shape=(40, 2))[:, :, None] * decays
        pm.Normal("y", mean.sum(axis=1), 0.05, observed=y)
    found = solution_of(model)
    monkeypatch.setattr(adaptation, "_MOST_SETTLED", 0)
    plain = solution_of(model)
    assert np.all(np.abs(found.mean - plain.mean) <= found.mean_error + plain.mean_error)
    assert found.iterations < plain.iterations


def test_masses_settle_though_the_prior_allows_steep_growth():
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 6)
    y = rng.uniform(1, 3, (60, 1)) * np.exp(-0.8 * x) + rng.normal(0, 0.05, (60, 6))
    with pm.Model() as model:
        growth = pt.exp(pm.Uniform("rate", -3, 2) * x)
        pm.Normal("y", pm.Uniform("start", 0, 5, shape=(60, 1)) * growth, 0.05, observed=y)
    assert solution_of(model).iterations < 110  # Newton's method alone takes hundreds


def test_amplitudes_centred_on_zero_match_a_dense_grid():
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 5)
    y = rng.uniform(1, 3, (30, 1)) * np.exp(-0.8 * x) + rng.normal(0, 0.05, (30, 5))
    with pm.Model() as model:
        rate = pm.Uniform("rate", 0, 3)
        pm.Normal(
            "y", pm.Normal("start", 0, 2, shape=(30, 1)) * pt.exp(-rate * x), 0.05, observed=y
        )
    found = solution_of(model)
    rates, multipliers = (np.arange(40_000) + 0.5) * 3 / 40_000, found.multipliers.reshape(y.shape)
    shapes = np.exp(-np.outer(rates, x))
    starts = -(2**2) * shapes @ multipliers.T  # their means, given the rate
    masses = softmax(np.sum(starts**2, axis=1) / (2 * 2**2))
    np.testing.assert_allclose((starts.T * masses) @ shapes - 0.05**2 * multipliers, y, atol=1e-4)
    assert found.mean[0] == pytest.approx(masses @ rates, abs=1e-4)


@pytest.mark.parametrize("shared", ["level", "rate"])
def test_a_row_out_of_reach_is_named(shared):
    with pytest.raises(mee.InfeasibleError, match=r"y\[5\]"):
        solution_of(panel(20, shared, half_width=0.5))


@pytest.mark.parametrize("within", ["prior", "curve"])
def test_rounding_of_a_large_offset_is_not_refined(within):
    t = np.arange(20) / 2
    y = 2 * np.exp(-((t - 4) ** 2) / 3) + np.random.default_rng(0).normal(0, 0.1, 20)

    def solution_at(origin):
        with pm.Model() as model:
            lower = origin * (within == "prior")
            peak = pm.Uniform("peak", lower, lower + 10) + (origin - lower)
            shape = pt.exp(-((t + origin - peak) ** 2) / pm.Uniform("width", 1, 6))
            pm.Normal("y", pm.Uniform("top", 0, 5) * shape, 0.1, observed=y)
        return solution_of(model), np.array([lower, 0, 0])

    (plain, _), (far, offset) = solution_at(0.0), solution_at(1e12)
    assert far.ensemble.n_nodes <= 2 * plain.ensemble.n_nodes
    assert np.all(np.abs(far.mean - offset - plain.mean) <= far.mean_error + plain.mean_error)
    assert far.mean_error.max() < 0.01


def test_probes_fit_the_budget_of_one_factor_among_thousands(monkeypatch):
    monkeypatch.setattr("pymc_mee._numerics.solver.block_solver.MOST_BLOCK_VALUES", 3 * 30_000)
    assert solution_of(panel(3, "level")).mean_error.max() < 1e-5
