import pickle
import re

import numpy as np
import pymc as pm
import pytest
from scipy import optimize

import pymc_mee as mee
from pymc_mee._numerics.integration import integrator
from tests.numerics.reference import entangled, fit_box

X = np.arange(10.0)
POWERS = np.array([1, 2])


def line(t, xp):
    return t[0] + t[1] * X


def decay(t, xp):
    return t[0] * xp.exp(-t[1] * X / 5)


def moments(t, xp):
    return t[0] ** POWERS


def refusal(*arguments, kind=mee.InfeasibleError, **options):
    with pytest.raises(kind) as caught:
        fit_box(*arguments, **options)
    return caught.value


@pytest.mark.parametrize("curve", [line, decay, entangled(decay)])
def test_the_suggested_widening_works_and_is_nearly_the_least(curve):
    box, y = ([0, 0], [3, 2]), curve(np.array([2.0, 1.0]), np) + 2 * (X == 6)
    error = refusal(curve, *box, y, 0.1)
    assert error.observations[0] == "y[6]"
    assert f"{error.noise_factor:g}" in str(error)
    assert fit_box(curve, *box, y, 0.1 * error.noise_factor).residual < 1e-6
    refusal(curve, *box, y, 0.1 * error.noise_factor / 1.1)

    points = np.random.default_rng(0).uniform(*box, (20000, 2))
    d = error.certificate
    assert d @ y < (curve(points.T[:, :, None], np) @ d).min() - 0.1 * np.abs(d).sum()


def test_the_factor_matches_a_chebyshev_fit_on_many_rows():
    rng = np.random.default_rng(0)
    design, y = rng.normal(size=(3000, 4)), rng.normal(size=3000)
    error = refusal(lambda t, xp: xp.dot(design, t), [-1] * 4, [1] * 4, y, 1.0)
    sides = np.column_stack([np.vstack([design, -design]), -np.ones(6000)])
    least = optimize.linprog(
        np.eye(5)[4], sides, np.r_[y, -y], bounds=[(-1, 1)] * 4 + [(0, None)]
    ).fun
    assert least < error.noise_factor < 1.1 * least


def test_rows_that_are_feasible_alone_but_not_together():
    # E[θ²] ≥ E[θ]², and (0.5 − h)² = 0.2 + h at the least half-width h.
    error = refusal(moments, [0], [1], [0.5, 0.2], 0)
    least = 1 - np.sqrt(0.95)
    assert least < error.half_width < 1.1 * least
    assert not error.on_boundary
    assert sorted(error.observations) == ["y[0]", "y[1]"]


@pytest.mark.parametrize("curve", [lambda t, xp: t, lambda t, xp: xp.sin(t)])
def test_each_exact_balance_is_advised_in_its_own_unit(curve):
    units = np.array([1e5, 1.0, 1e-3])
    problem = lambda t, xp: curve(t, xp) * units, [0] * 3, [1] * 3, [1.5, 0.4, -0.2] * units
    error = refusal(*problem, 0)
    least = [1.5 - curve(1.0, np), 0, 0.2] * units
    np.testing.assert_allclose(error.half_widths, 1.05 * least, rtol=0.02)
    assert f"{error.half_widths[2]:g} for y[2]" in str(error)
    assert fit_box(*problem, error.half_widths).fitted["y"][1] == pytest.approx(0.4)


@pytest.mark.parametrize("noise", [0, 0.01])
def test_data_that_drown_in_a_vast_prior_are_refused(noise):
    assert fit_box(lambda t, xp: t, [0], [1e10], [0.3], 0).mean["theta"] == pytest.approx(0.3, 1e-5)
    error = refusal(lambda t, xp: t, [0], [1e18], [0.3], noise, kind=mee.ConvergenceError)
    assert "floating point" in str(error)


def test_each_round_is_logged(caplog):
    with caplog.at_level("DEBUG", "pymc_mee"):
        fit_box(decay, [0, 0], [3, 2], decay([2.0, 1.0], np), 0.3)
    assert caplog.messages[0].startswith("Round 1 on 10 balances")
    assert "converged" in caplog.messages[-1]


def test_the_widening_covers_every_block():
    error = refusal(lambda t, xp: xp.sin(t), [0, 0], [3, 3], [1.2, 1.5], 0.1)
    assert 5 < error.noise_factor < 5.5
    assert pickle.loads(pickle.dumps(error)).noise_factor == error.noise_factor


@pytest.mark.parametrize(
    ("curve", "y", "noise"),
    [
        (lambda t, xp: t, [1.5], 0.5),
        (lambda t, xp: t, [1.0], 0),
        (lambda t, xp: xp.exp(t), [1.0], 0),
        (lambda t, xp: xp.sin(3 * t), [1.1], 0.1),
        (lambda t, xp: 1.0 * (t > 0.3), [1.0], 0),
        (moments, [0.5, 0.25], 0),
    ],
)
def test_data_on_the_boundary(curve, y, noise):
    error = refusal(curve, [0], [1], y, noise)
    assert error.on_boundary
    assert "boundary" in str(error)


def test_a_needle_that_the_first_nodes_miss_is_not_called_infeasible():
    def needle(t, xp):
        return xp.exp(-((t[0] - 0.6173) ** 2 + (t[1] - 0.2719) ** 2) / 2e-6) * np.ones(1)

    fit = fit_box(needle, [0, 0], [1, 1], [0.9], 0)
    np.testing.assert_allclose(fit.mean["theta"], [0.6173, 0.2719], atol=0.03)
    assert fit.fitted["y"] == pytest.approx(0.9)


def test_redundant_balances_are_solved_if_they_agree():
    def totals(t, xp):
        table = t.reshape((2, 3))
        return xp.concatenate([table.sum(axis=1), table.sum(axis=0)])

    y = np.array([1.0, 2.0, 0.5, 1.0, 1.5])
    fit = fit_box(totals, [0] * 6, [1] * 6, y, 0)
    without = fit_box(lambda t, xp: totals(t, xp)[:4], [0] * 6, [1] * 6, y[:4], 0)
    np.testing.assert_allclose(fit.mean["theta"], without.mean["theta"], atol=1e-10)
    error = refusal(totals, [0] * 6, [1] * 6, y + 1e-4 * np.eye(5)[0], 0)
    assert 2e-5 < error.half_width < 2.2e-5


@pytest.mark.parametrize(
    ("curve", "pole"),
    [
        (lambda t, xp: 1 / (t - 0.777), 0.777),
        (lambda t, xp: xp.exp(10 * t) + 1e-3 / (t - 0.777), 0.777),
        (lambda t, xp: xp.abs(t - 0.3) ** -0.25, 0.3),
    ],
)
def test_a_pole_is_located(curve, pole):
    message = str(refusal(curve, [0], [1], [2.0], 0.5, kind=mee.ModelError))
    assert "bounded" in message
    assert float(re.search(r"theta\S* = ([\d.e-]*\d)", message)[1]) == pytest.approx(pole, abs=1e-4)


@pytest.mark.parametrize(
    ("prior", "curve"),
    [
        (lambda: pm.Normal("b", 1, 1), lambda b: pm.math.exp(-b * X)),
        (lambda: pm.Normal("b", 0, 1), lambda b: b**3 + 0 * X),
        (lambda: pm.StudentT("b", nu=5), lambda b: b * X),
        (lambda: pm.LogNormal("b"), lambda b: b * X),
    ],
)
def test_tails_that_cannot_be_tilted_are_refused_by_name(prior, curve):
    with pm.Model() as model:
        mee.Balance("y", curve(prior()), noise=20, observed=np.ones(10))
    with pytest.raises(mee.ModelError, match=r"prior of b is unbounded.*physical bounds"):
        mee.fit(model)


def test_the_memory_limit_leaves_the_last_state(monkeypatch):
    monkeypatch.setattr(integrator, "MOST_NODES", 3000)
    y = 1.0 * (np.cos(X) > 0)
    steps = (
        lambda t, xp: 1.0 * (t[0] * np.cos(X) + t[1] * np.sin(X) > 0.1),
        [-1, -1],
        [1, 1],
        y,
        0.5,
    )
    error = refusal(*steps, kind=mee.ConvergenceError, tol=1e-8)
    assert "3,000 nodes" in str(error)
    assert error.state.multipliers.shape == (10,)
    assert np.all(np.abs(error.state.mean) < 1)
    monkeypatch.setattr(integrator, "MOST_NODES", 100_000)
    with pytest.warns(UserWarning, match="too rough"):
        assert fit_box(*steps).mean_error["theta"].max() < 0.01


def test_the_time_limit():
    assert "Raise `time_limit`" in str(
        refusal(decay, [0, 0], [3, 2], np.ones(10), 1, kind=mee.ConvergenceError, time_limit=1e-9)
    )


def test_a_tolerance_beyond_particles_is_refused():
    y = decay(np.array([2.0, 1.0]), np)
    error = refusal(entangled(decay), [0] * 5, [3] * 5, y, 0.3, kind=mee.ConvergenceError, tol=1e-9)
    assert "`tol=" in str(error)


@pytest.mark.parametrize("steepest", [4, 9])
def test_a_range_beyond_floating_point_is_named(steepest):
    y = 2 * np.exp(0.3 * X) + np.sin(7 * X)
    error = refusal(
        lambda t, xp: t[0] * xp.exp(t[1] * X), [-5, 0], [5, steepest], y, 1.5, kind=mee.MEEError
    )
    assert not isinstance(error, mee.InfeasibleError)
    assert "Narrow the bounds" in str(error)


@pytest.mark.parametrize("offset", [1e12, 1e14])
def test_normal_noise_in_the_last_digits_is_never_called_infeasible(offset):
    rng = np.random.default_rng(0)
    design = np.column_stack([np.ones(5000), rng.normal(size=(5000, 4))])
    y = design @ np.arange(5) + rng.normal(0, 0.7, 5000) + offset
    with pm.Model():
        pm.Normal("y", design @ pm.Normal("b", 0, 10 * offset, shape=5), 0.7, observed=y)
        try:
            found, advice = mee.fit(progressbar=False).mean["b"].values, ""
        except mee.ConvergenceError as error:
            found, advice = None, str(error)
    if found is None:
        assert "Subtract their offset" in advice
    else:
        np.testing.assert_allclose(found[1:], np.linalg.lstsq(design, y - offset)[0][1:], atol=1e-3)
