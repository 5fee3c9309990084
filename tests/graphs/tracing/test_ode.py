import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.integrate import solve_ivp

import pymc_mee as mee
from pymc_mee._graphs.tracing import evaluate, trace
from pymc_mee._graphs.tracing.stepping import integrate


def equation(*args, **kwargs):
    with pytensor.config.change_flags(mode="FAST_COMPILE"):  # the Op compiles its own solver
        return pm.ode.DifferentialEquation(*args, **kwargs)


def solved(slope, start, parameters, times):
    with np.errstate(all="ignore"):
        return integrate(slope, np.array(start, float), np.array(parameters, float), times)


def test_each_point_is_integrated_as_if_alone():
    def spring(y, t, p):
        return np.array([y[1], -(p[0] ** 2) * y[0]])

    frequencies, times = np.array([[0.1, 1.0, 30.0]]), np.array([0, 0.5, 0.5, 4])
    path = solved(spring, [[1] * 3, [0] * 3], frequencies, times)
    np.testing.assert_allclose(path[:, 0], np.cos(frequencies * times[:, None]), atol=1e-7)
    alone = solved(spring, [[1], [0]], frequencies[:, 1:2], times)
    np.testing.assert_allclose(path[..., 1:2], alone, atol=1e-13)


def test_stiff_kinetics_take_few_steps():
    calls = []

    def robertson(y, t, p):
        calls.append(t)
        first, second = p[0] * y[0] - 1e4 * y[1] * y[2], 3e7 * y[1] ** 2
        return np.array([-first, first - second, second])

    times = np.logspace(-2, 3, 6)
    path = solved(robertson, [[1, 1], [0, 0], [0, 0]], [[0.04, 1e-9]], times)
    assert len(calls) < 10_000  # explicit steps alone would take millions
    for point, rate in enumerate([0.04, 1e-9]):
        options = {"method": "LSODA", "t_eval": times, "rtol": 1e-11, "atol": 1e-22}
        slope = lambda t, y, rate=rate: robertson(y, t, [rate])  # noqa: E731
        expected = solve_ivp(slope, (0, 1e3), [1, 0, 0], **options).y.T
        np.testing.assert_allclose(path[..., point], expected, rtol=1e-6, atol=1e-15)


def test_a_fast_state_follows_its_forcing():
    times, rates = np.arange(1.0, 6), np.array([[1.0, 1e3, 1e6]])
    path = solved(lambda y, t, p: p * (np.cos(t) - y) - np.sin(t), [[1] * 3], rates, times)
    np.testing.assert_allclose(path[:, 0], np.tile(np.cos(times)[:, None], 3), atol=1e-6)


def test_a_solution_that_blows_up_is_nan_from_then_on():
    path = solved(lambda y, t, p: p * y**2, [[1, 1]], [[1, -1]], np.array([0.5, 2]))
    np.testing.assert_allclose(path[:, 0], [[2, 2 / 3], [np.nan, 1 / 3]], rtol=1e-7)


@pytest.mark.parametrize("times", [[1.0, 1.5, 4.0], [0.5, -1.0]])
def test_the_op_is_traced_with_its_slopes(times):
    def slope(y, t, p):
        return [-p[0] * y[0], 2.0, pt.switch(t < 2, p[1], 0)]

    theta, elapsed = pt.dvector("theta"), np.array(times) - 1
    solve = equation(slope, times, n_states=3, n_theta=2, t0=1)
    traced = trace([solve([theta[2], 0, 0], theta[:2])], [theta], shapes=[(3,)])
    traced, decay = cloudpickle.loads(cloudpickle.dumps(traced)), np.exp(-0.7 * elapsed)
    expected = np.column_stack([3 * decay, 2 * elapsed, 5 * np.minimum(elapsed, 1)])
    np.testing.assert_allclose(traced([[0.7, 5, 3]])[0], expected.ravel(), rtol=1e-6)
    slopes = np.column_stack([-3 * elapsed * decay, 0 * decay, decay])
    np.testing.assert_allclose(traced.jacobian([0.7, 5, 3])[::3], slopes, atol=1e-5)


def test_a_fit_matches_that_of_the_closed_form():
    t = np.linspace(0.5, 6, 12)
    y = 3 / (1 + 29 * np.exp(-1.2 * t)) + np.random.default_rng(0).normal(0, 0.05, 12)
    solve = equation(lambda y, t, p: p[0] * y[0] * (1 - y[0] / p[1]), t, n_states=1, n_theta=2)
    means = []
    for curve in (
        lambda p: solve([0.1], p)[:, 0],
        lambda p: p[1] / (1 + (10 * p[1] - 1) * pt.exp(-p[0] * t)),
    ):
        with pm.Model():
            pm.Normal("y", curve(pm.Uniform("p", [0.5, 1], [2, 5])), 0.05, observed=y)
            means.append(mee.fit(progressbar=False).mean["p"].values)
    np.testing.assert_allclose(*means, atol=1e-5)


def test_known_values_do_not_call_the_op(monkeypatch):
    times = np.array([0.5, 1.0, 2.0])
    op = equation(lambda y, t, p: -p[0] * y[0], times, n_states=1, n_theta=1)
    rate = pt.dscalar()
    states, slopes = op([2.0], [rate], return_sens=True)
    [found] = evaluate([slopes], {rate: 0.7})
    np.testing.assert_allclose(found[:, 0, 0], np.exp(-0.7 * times), rtol=1e-5)
    monkeypatch.delattr(type(op), "perform")
    [found] = evaluate([states], {rate: 0.7})
    np.testing.assert_allclose(found[:, 0], 2 * np.exp(-0.7 * times), rtol=1e-8)
