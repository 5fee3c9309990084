"""Awkward tables, on each of the solver's three paths."""

import dask
import dask.array as da
import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee
from pymc_mee._reweighting import solve as on_draws

N = 10_000


@pytest.fixture(params=["small", "large", "streamed"])
def solve(request):
    """Reweight some columns. A large table has 80 more after them, with Normal noise."""

    def call(columns, targets, noise=0):
        columns, targets = np.column_stack(columns), np.atleast_1d(targets)
        noise = noise if isinstance(noise, list) else [noise] * len(targets)
        if request.param == "large":
            columns = np.hstack([columns, np.random.default_rng(9).normal(size=(N, 80))])
            targets = np.concatenate([targets, np.linspace(-0.1, 0.1, 80)])
            noise = noise + [pm.Normal.dist(0, 0.05)] * 80
        if request.param == "streamed":
            columns = da.from_array(columns, chunks=(N // 2 + 1, -1))
        return mee.reweight(columns, targets, noise=noise)

    with dask.config.set(scheduler="synchronous"):
        yield call


@pytest.fixture
def normal():
    return np.random.default_rng(0).normal(size=(2, N))


@pytest.fixture
def dummies():
    return np.eye(4)[:, np.random.default_rng(1).integers(0, 4, N)]


@pytest.mark.parametrize("scale", [1e-9, 1e12, 1e-100])
def test_columns_of_any_scale_are_met_alike(solve, normal, scale):
    columns = normal * [[1], [scale]]
    result = solve(columns, [0.3, 0.2 * scale])
    np.testing.assert_allclose(columns @ result.weights, [0.3, 0.2 * scale], rtol=1e-7)
    np.testing.assert_allclose(result.weights, solve(normal, [0.3, 0.2]).weights, rtol=1e-6)


def test_a_large_offset_costs_only_its_digits(solve, normal):
    result = solve(normal + np.array([[0], [1e8]]), [0.3, 1e8 + 0.2])
    np.testing.assert_allclose(result.weights, solve(normal, [0.3, 0.2]).weights, rtol=1e-4)


def test_all_the_dummies_of_a_factor_in_any_order(solve, dummies):
    shares = np.array([0.1, 0.2, 0.3, 0.4])
    first = solve(dummies, shares).weights
    np.testing.assert_allclose(dummies @ first, shares, atol=1e-8)
    for order in ([3, 2, 1, 0], [1, 3, 0, 2]):
        np.testing.assert_allclose(solve(dummies[order], shares[order]).weights, first, rtol=1e-6)


@pytest.mark.parametrize("excess", [0.1, 1e-6])
def test_shares_that_do_not_sum_to_one(solve, dummies, excess):
    with pytest.raises(mee.InfeasibleError) as caught:
        solve(dummies, [0.1, 0.2, 0.3, 0.4 + excess])
    assert sorted(caught.value.observations) == [f"column {index}" for index in range(4)]
    assert not caught.value.on_boundary


@pytest.mark.parametrize("where", [slice(None), 7000])
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_a_value_that_is_not_finite_names_its_column(solve, normal, where, value):
    normal[1, where] = value
    with pytest.raises(mee.ModelError, match="column 1 is NaN or infinite"):
        solve(normal, [0.3, 0.2])


@pytest.mark.parametrize("noise", [0, 0.1, (-np.inf, 0)])
def test_a_target_above_every_draw(solve, normal, noise):
    targets = np.array([0.1, normal[1].max() + 0.2])
    with pytest.raises(mee.InfeasibleError, match="column 1") as caught:
        solve(normal, targets, noise)
    direction = caught.value.certificate[:2]
    assert direction @ targets < (direction @ normal).min()


def test_one_huge_draw_shows_in_the_result(solve, normal):
    column = np.exp(normal[0])
    column[17] = 1e6 * np.median(column)
    for target in (3.0, 1.2, 500.0):
        result = solve([column], target)
        assert result.weights @ column == pytest.approx(target, abs=1e-4)
    assert result.column_ess[0] < 1.1
    assert "carry a balance: 1.0, for column 0" in repr(result)


@pytest.mark.parametrize("huge", [1e10, 1e20])
@pytest.mark.parametrize("noise", [0, (0, np.inf)])
def test_one_huge_draw_hides_no_missed_target(solve, normal, huge, noise):
    normal[0, 17] = huge
    result = solve(normal[:1], -0.3, noise)
    assert result.weights[17] == 0
    assert result.weights @ normal[0] == pytest.approx(-0.3, rel=1e-6)


def test_huge_draws_on_both_sides_under_a_mean_and_a_variance(normal):
    column = np.append(normal[0], [1e10, -1e10])
    table = np.column_stack([column, column**2])
    weights = mee.reweight(table, [0.3, 0.5], noise=0).weights
    np.testing.assert_allclose(weights @ table, [0.3, 0.5], rtol=1e-8)


def test_a_huge_draw_does_not_inflate_the_advice():
    with pytest.raises(mee.InfeasibleError) as caught:
        mee.reweight(np.append(np.linspace(0, 1, 99), 1e10), -0.1, noise=0)
    assert not caught.value.on_boundary
    assert caught.value.half_width == pytest.approx(0.105)


def test_advice_for_an_income_leaves_a_share_alone(dummies):
    income = np.random.default_rng(2).uniform(2e4, 9e4, N)
    table, targets = np.column_stack([income, dummies[0]]), [1e5, 0.4]
    with pytest.raises(mee.InfeasibleError, match=r"half-width of 10\d00 for column 0\.") as caught:
        mee.reweight(table, targets, noise=0)
    result = mee.reweight(table, targets, noise=caught.value.half_widths)
    assert result.fitted[1] == pytest.approx(0.4)


@pytest.mark.parametrize("seed", range(12))
def test_following_either_advice_works_in_any_units(seed):
    rng = np.random.default_rng(seed)
    units = 10.0 ** rng.integers(-4, 6, 5)
    table, targets = rng.uniform(size=(40, 5)) * units, rng.uniform(-0.3, 1.3, 5) * units
    targets[0], noise = 1.2 * units[0], np.array([0, 0, 0, 0, seed % 2 * 0.05]) * units
    with pytest.raises(mee.InfeasibleError) as caught:
        mee.reweight(table, targets, noise=noise)
    error = caught.value
    assert np.all(error.half_widths < units)
    for widths in (error.half_widths, error.half_width):
        widened = np.where(noise > 0, noise * (error.noise_factor or 1), widths)
        fitted = mee.reweight(table, targets, noise=widened).fitted
        assert np.all(np.abs(fitted - targets) <= widened + 1e-8 * units)


@pytest.mark.parametrize("value", [0.0, 0.1, 3e9])
def test_a_constant_column(solve, normal, value):
    result = solve([normal[0], np.full(N, value)], [0.3, value])
    if len(result.multipliers) == 2:
        np.testing.assert_allclose(result.weights, solve(normal[:1], 0.3).weights, rtol=1e-7)
    assert result.weights @ normal[0] == pytest.approx(0.3)
    with pytest.raises(mee.InfeasibleError) as caught:
        solve([normal[0], np.full(N, value)], [0.3, value * 1.001 + 1e-3])
    assert caught.value.observations == ["column 1"]


@pytest.mark.parametrize("case", ["largest", "empty", "rare", "joint", "limit"])
def test_a_target_that_leaves_a_remnant_excludes_the_other_draws(solve, normal, dummies, case):
    rare, mixed = (np.arange(N) == 5) * 1.0, [dummies[0] + normal[0], dummies[1] - normal[0]]
    columns, targets, noise, kept = {
        "largest": (normal[:1], normal[0].max(), 0, normal[0] == normal[0].max()),
        "empty": ([dummies[0], normal[0]], [0, 0.5], 0, dummies[0] == 0),
        "rare": ([rare, normal[0]], [0, 0.5], 0, rare == 0),
        "joint": (mixed, [0.75, 0.25], 0, dummies[0] + dummies[1] == 1),
        "limit": ([dummies[0], normal[0]], [0, -0.5], (0, np.inf), dummies[0] == 0),
    }[case]
    result = solve(columns, targets, noise)
    np.testing.assert_array_equal(result.weights > 0, kept)
    np.testing.assert_allclose(np.dot(columns, result.weights), targets, atol=1e-7)
    assert result.excluded == N - kept.sum()


@pytest.mark.parametrize("noise", [0.25, mee.Points.dist([-0.25, 0, 0.25])])
def test_a_target_that_needs_the_very_end_of_its_noise_never_converges(solve, dummies, noise):
    with pytest.raises(mee.InfeasibleError) as caught:
        solve([dummies[0]], -0.25, noise)
    assert caught.value.on_boundary


@pytest.mark.parametrize("gap", [1e-3, 1e-6])
def test_a_target_just_inside_the_boundary_converges(solve, normal, dummies, gap):
    result = solve([dummies[0], normal[0]], [gap, 0.5])
    assert result.weights @ dummies[0] == pytest.approx(gap, rel=1e-4)


def test_data_far_from_the_draws_under_unbounded_noise(solve, normal):
    result = solve(normal, [30.0, -10.0], pm.Normal.dist(0, 0.5))
    np.testing.assert_allclose(
        normal @ result.weights - 0.25 * result.multipliers[:2], [30, -10], atol=1e-7
    )


def test_the_suggested_widening_works_even_when_the_work_runs_out(normal, monkeypatch):
    targets = [0.1, normal[1].max() + 0.2]
    with pytest.raises(mee.InfeasibleError) as caught:
        mee.reweight(normal.T, targets, noise=0.1)
    assert mee.reweight(normal.T, targets, noise=0.1 * caught.value.noise_factor).residual < 1e-7
    monkeypatch.setattr(on_draws, "_REMEDY_WORK", 0)
    with pytest.raises(mee.InfeasibleError, match="column 1") as caught:
        mee.reweight(normal.T, targets, noise=0.1)
    assert mee.reweight(normal.T, targets, noise=0.1 * caught.value.noise_factor).residual < 1e-7
