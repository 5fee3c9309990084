"""Savings of work that must leave the answer as it was."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest

import pymc_mee as mee
from pymc_mee._graphs.tracing import evaluator
from pymc_mee._numerics.integration import term
from pymc_mee._numerics.integration.integrator import Resources
from pymc_mee._utils.monitor import Monitor, count_call
from tests.numerics.solver.reference import entangled, fit_box

X = np.linspace(0, 3, 40)
Y = 2 * np.cos(4 * X) + np.random.default_rng(0).normal(0, 0.3, len(X))


def wave(curve):
    with pm.Model():
        mean = curve(pm.Uniform("size", -1, 4), pm.Uniform("speed", 1, 6))
        pm.Normal("y", mean, 0.3, observed=Y)
        return mee.fit(progressbar=False)._estimation.solution


@pytest.mark.parametrize(
    ("curve", "proportional"),
    [
        (lambda a, k: a * pt.cos(k * X) / (1 + k * X / 50), True),
        (lambda a, k: (a + 1) * pt.cos(k * X), False),
        (lambda a, k: a * pt.cos(k * X) + pt.maximum(k - 5.999, 0), False),
    ],
)
def test_one_shape_and_kept_covariances_change_nothing(curve, proportional, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(evaluator, "_LONG", np.inf)
        plain = wave(curve)
    monkeypatch.setattr(term, "_COSTLY", 0)
    found = wave(curve)
    assert found.problem.curve.factors[0].proportional is proportional
    np.testing.assert_allclose(found.mean, plain.mean, atol=1e-5)
    np.testing.assert_allclose(found.sd, plain.sd, atol=1e-5)
    np.testing.assert_allclose(found.leverage, plain.leverage, atol=1e-3)


def sines(t, xp):
    return xp.dot(np.random.default_rng(0).normal(size=(6, 4)), xp.sin(t))


def test_a_black_box_is_called_little_at_a_loose_tolerance():
    calls = []

    @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
    def simulate(t):
        calls.append(t)
        return mixing @ np.sin(t)

    mixing = np.random.default_rng(0).normal(size=(6, 4))
    problem = [-2] * 4, [2] * 4, sines(np.linspace(-1, 1, 4), np), 0.5
    exact, rough = fit_box(sines, *problem), fit_box(lambda t, xp: simulate(t), *problem, tol=0.02)
    assert len(calls) < 40_000
    assert np.all(np.abs(rough.mean - exact.mean)["theta"] <= rough.mean_error["theta"])
    assert np.all(rough.mean_error["theta"] <= 0.02 * 4)


def test_doubled_particles_are_those_that_their_layout_gives():
    fit = fit_box(entangled(sines), [-2] * 4, [2] * 4, sines(np.zeros(4), np), 1.0, tol=0.02)
    integrator = fit._estimation.solution.ensemble.factors[0].integrator.restored(Resources())
    before = len(integrator._sampled)
    with np.errstate(all="ignore"):
        integrator._double()
        anew = integrator.released().restored(Resources())
    assert len(integrator._sampled) == 2 * before
    np.testing.assert_allclose(integrator.nodes.cube, anew.nodes.cube)
    np.testing.assert_allclose(integrator.nodes.log_weight, anew.nodes.log_weight)


def test_the_bar_counts_calls(monkeypatch):
    monkeypatch.setattr("pymc_mee._utils.monitor._QUIET_SECONDS", 0)
    with Monitor(show=True) as monitor:
        for _ in range(1200):
            count_call()
        assert monitor._bar.tasks[0].description == "1,200 calls"
    count_call()
    assert monitor.calls == 1200


def test_the_noise_of_a_black_box_is_not_refined():
    y = 2 * np.exp(-X[::4]) + np.random.default_rng(0).normal(0, 0.1, 10)

    def fit_with(digits):
        @pytensor.wrap_py(itypes=[pt.dvector], otypes=[pt.dvector])
        def simulate(t):
            return np.round(t[0] * np.exp(-t[1] * X[::4]), digits)

        return fit_box(lambda t, xp: simulate(t), [0, 0], [4, 3], y, 0.3, time_limit=20)

    exact, printed = fit_with(20), fit_with(4)
    assert exact.mean_error["theta"].max() < 4e-6
    assert np.all(np.abs(printed.mean - exact.mean)["theta"] <= printed.mean_error["theta"])
    assert printed.mean_error["theta"].max() < 1e-3


def test_released_nodes_match_the_curves_computed_again(monkeypatch):
    monkeypatch.setattr("pymc_mee._numerics.solver.block_result._KEPT_VALUES", 0)
    solution = wave(lambda a, k: a * pt.cos(k * X))
    nodes = solution.ensemble.nodes(0)
    assert nodes.probability @ nodes.values[:, 0] == pytest.approx(solution.mean[1])
    np.testing.assert_allclose(
        nodes.features[:, 1] @ nodes.design.T, np.cos(nodes.values * X), atol=1e-9
    )
