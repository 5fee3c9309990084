"""Savings of work that must leave the answer as it was."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import linalg

import pymc_mee as mee
from pymc_mee._graphs.tracing import evaluator, program
from pymc_mee._model.description import Description
from pymc_mee._model.read import read_model
from pymc_mee._numerics.dual import newton
from pymc_mee._numerics.integration import term
from pymc_mee._numerics.integration.integrator import Resources
from pymc_mee._numerics.integration.nodes import Nodes
from pymc_mee._numerics.laws import Exact
from pymc_mee._numerics.laws.uniform import Uniform
from pymc_mee._numerics.solver.blocks import first_copies
from pymc_mee._utils.monitor import Monitor, count_call
from tests.numerics.reference import entangled, fit_box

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
        (lambda a, k: 0.2 - (a * pt.cos(k * X) - X / 100), True),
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


@pytest.mark.parametrize("law", [Uniform(np.array([-1.0]), np.array([2.0])), Exact(np.zeros(0))])
@pytest.mark.parametrize(
    ("count", "height", "rise", "is_mended"),
    [
        pytest.param(0, 1, 0, True, id="same"),
        pytest.param(20, 1e3, 2, True, id="grown"),
        pytest.param(20, 1e3, -2, True, id="shrunk"),
        pytest.param(20, 1e3, 15, False, id="heavy"),
        pytest.param(20, 1e9, -50, False, id="dwarfing"),
        pytest.param(600, 1, 1, False, id="many"),
    ],
)
def test_a_covariance_is_mended_where_that_keeps_it(
    law, count, height, rise, is_mended, monkeypatch
):
    rng, is_spike = np.random.default_rng(0), np.arange(1000) < count
    features = rng.normal(size=(1000, 1 + law.size, 6))
    features[is_spike] *= height
    places = np.zeros((1000, 1))
    nodes = Nodes(places, places, places, -12.0 * is_spike, features, law)
    monkeypatch.setattr(term, "_COSTLY", 0)
    kept, fresh = (term.NodeTerm(np.eye(6), nodes, np.zeros((3, 6)), 1.0) for _ in range(2))
    before = kept.tilt(np.zeros(6))
    first, conditional = kept.root(before), before.detail.conditional
    after = kept.at(before.eta, conditional._replace(exponent=rise * is_spike))
    found, expected = kept.root(after), fresh.root(after)
    assert (kept._kept.root is first) is is_mended
    ratios = linalg.eigvalsh(found @ found.T, expected @ expected.T)
    np.testing.assert_allclose(ratios, 1, atol=1e-3)


def peaks(lower=(0, 0), widths=(0.4, 0.4)):
    with pm.Model():
        centre = pm.Uniform("centre", lower, 3)
        heights = pm.Uniform("height", 0, 4, shape=2)
        shapes = pt.exp(-(((X[:, None] - centre) / np.array(widths)) ** 2))
        y = 2 * np.exp(-(((X - 1) / 0.4) ** 2)) + np.exp(-(((X - 2) / 0.4) ** 2))
        pm.Normal("y", shapes @ heights, 0.2, observed=y)
        return mee.fit(progressbar=False)


@pytest.mark.parametrize(
    ("model", "firsts"),
    [({}, [0, 0]), ({"lower": (0, 1e-9)}, [0, 1]), ({"widths": (0.4, 0.4 + 1e-9)}, [0, 1])],
)
def test_copies_of_a_factor_share_nodes_and_keep_their_names(model, firsts):
    fit, apart = peaks(**model), peaks(lower=(0, 1e-12))
    solution = fit._estimation.solution
    factors = solution.problem.curve.factors
    assert first_copies(factors) == firsts
    for factor, tilted in zip(factors, solution.ensemble.factors, strict=True):
        assert tilted.parameters.tolist() == [*factor.nonlinear, *factor.affine]
    for name in ("centre", "height"):
        gap = np.abs(fit.mean[name] - apart.mean[name])
        assert np.all(gap <= fit.mean_error[name] + apart.mean_error[name] + 1e-8)
    np.testing.assert_allclose(np.sort(fit.estimate["centre"]), [1, 2], atol=0.02)


@pytest.mark.parametrize(
    "curve",
    [
        lambda p, a: a[0] * pt.exp(-p[0] * X) * pt.cos(p[1] * X + p[2]) * a[1],
        lambda p, a: (a[0] * pt.sin(p[1] * X + p[2]) + a[1] * p[2]) * pt.exp(-pt.exp(p)[0] * X),
        lambda p, a: pt.cumsum(pt.where(p[0] < X, pt.exp(p[1] * X), a[0] * p[2]) * p[0] * p[1]),
    ],
)
def test_a_grid_gives_the_values_of_its_single_points(curve, monkeypatch):
    with pm.Model():
        mean = curve(pm.Uniform("p", 0, 1, shape=3), pm.Uniform("a", 0, 1, shape=2))
        pm.Normal("y", mean, 0.3, observed=Y)
        [factor] = read_model(pm.modelcontext(None)).curve({}).factors
    axes = np.random.default_rng(0).random((len(factor.nonlinear), 9))
    grid = np.stack(np.meshgrid(*axes), axis=-1).reshape(-1, len(axes))
    found = factor.evaluate(grid)
    assert factor.evaluate.program._reads
    monkeypatch.setattr(program, "_FEWEST_ON_GRID", np.inf)
    np.testing.assert_allclose(found, factor.evaluate(grid), rtol=1e-12, atol=1e-13)


def test_a_curve_is_traced_once_whatever_the_noise(monkeypatch):
    traced, trace = [], Description._traced_curve
    monkeypatch.setattr(Description, "_traced_curve", lambda *x: traced.append(1) or trace(*x))
    with pm.Model():
        mean = pm.Uniform("size", -1, 4) * pt.cos(pm.Uniform("speed", 1, 6) * X)
        pm.Normal("y", mean, pm.HalfNormal("sigma"), observed=Y)
        mee.fit(progressbar=False).summary()
    assert len(traced) == 1


def test_groups_that_share_a_rate_take_few_steps(monkeypatch):
    steps, newton_step = [], newton.newton_step
    monkeypatch.setattr(newton, "newton_step", lambda *x: steps.append(1) or newton_step(*x))
    rng, x = np.random.default_rng(0), np.linspace(0, 3, 6)
    y = rng.uniform(1, 3, (400, 1)) * np.exp(-0.8 * x) + rng.normal(0, 0.05, (400, 6))
    with pm.Model():
        mean = pm.Uniform("start", 0, 5, shape=(400, 1)) * pt.exp(-pm.Uniform("rate", 0, 3) * x)
        pm.Normal("y", mean, 0.05, observed=y)
        mee.fit(progressbar=False)
    assert len(steps) < 45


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
