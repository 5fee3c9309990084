"""Targets by level, shares of 0, bounds and averages, against raking and a convex solver."""

from datetime import date

import cloudpickle
import cvxpy as cp
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_mee as mee
from pymc_mee._reweighting import solve

REGION, SEX = {"north": 0.5, "south": 0.3, "west": 0.2}, {"f": 0.55, "m": 0.45}


def survey(size=300, seed=0):
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "note": "text",
            "region": rng.choice(list(REGION), size),
            "age": rng.normal(42, 12, size),
            "sex": rng.choice(list(SEX), size),
            "income": np.where(rng.random(size) < 0.1, np.nan, 1.0),
        }
    )


FRAME = survey()


def raked(frame, margins, prior=1.0):
    weights = pd.Series(prior, frame.index)
    for _ in range(60):
        for name, shares in margins.items():
            weights *= frame[name].map(shares) / weights.groupby(frame[name]).transform("sum")
            weights = weights.fillna(0)
    return weights.to_numpy()


def dummies(frame):
    levels = [frame["region"] == x for x in REGION] + [frame["sex"] == x for x in SEX]
    return np.column_stack([frame["age"], *levels])


@pytest.mark.parametrize(
    "kind", [pd.DataFrame, lambda x: x.astype("category"), pl.from_pandas, pa.table]
)
def test_shares_are_raked(kind):
    result = mee.reweight(kind(FRAME), {"sex": SEX, "region": REGION})
    assert_allclose(result.weights, raked(FRAME, {"sex": SEX, "region": REGION}), rtol=1e-8)


@pytest.mark.parametrize(
    "region",
    [
        {"west": 2000, "north": 5000, "south": 3000, "east": 0},
        pd.Series(REGION)[::-1] * 100,
        {
            level: 0.999 * share
            for level, share in {"north": 500, "south": 300, "west": 200}.items()
        },
        {"north": 0.5, "south": 0.3, "west": np.nan},
        pl.DataFrame({"count": [5, 3, 2], "region": list(REGION)}),
    ],
)
def test_every_spelling_of_a_margin(region):
    expected = mee.reweight(dummies(FRAME), [45, *REGION.values(), *SEX.values()]).weights
    result = mee.reweight(FRAME, {"region": region, "age": 45, "sex": SEX})
    assert_allclose(result.weights, expected, rtol=1e-7)


def test_rounded_shares_are_rescaled():
    result = mee.reweight(FRAME, {"region": dict.fromkeys(REGION, 0.33)})
    assert_allclose(result.fitted, 1 / 3)


def test_crossed_columns_are_post_stratified():
    cells = pd.DataFrame([[30, 20], [10, 15], [5, 20]], list(REGION), list(SEX))
    sizes = FRAME.groupby(["region", "sex"])["age"].transform("size")
    expected = (
        cells.stack()[list(zip(FRAME["region"], FRAME["sex"], strict=True))].to_numpy() / sizes
    )
    turned = cells.rename_axis(index="region", columns="sex").T
    for targets in (cells, cells.stack().to_dict(), turned, xr.DataArray(turned)):
        result = mee.reweight(FRAME, {("region", "sex"): targets})
        assert_allclose(result.weights, expected / 100, rtol=1e-8)
    assert result.summary().loc["region:sex[west, f]", "after"] == pytest.approx(5)


def test_a_column_without_a_target_may_hold_anything():
    targets = pd.Series({"age": 45}).reindex(FRAME.columns)
    result = mee.reweight(FRAME, targets)
    assert_allclose(result.weights, mee.reweight(FRAME["age"], 45).weights)
    assert_allclose(result.fitted, targets)
    assert_allclose(result.weights_of(FRAME.iloc[:, ::-1]), result.weights)
    assert "column 'age'" in repr(result)


@pytest.mark.parametrize(
    ("targets", "message"),
    [
        ({"region": {"north": 0.6, "south": 0.4}}, "is 'west' in"),
        ({"region": REGION | {"west": 0.1, "east": 0.1}}, "No row of column 'region' has 'east'"),
        ({"region": REGION | {"west": 0.1}}, "sum to 0.9"),
        ({"region": REGION | {"west": -0.2}}, "none below 0"),
        ({"income": {1: 1.0}}, "is missing in"),
        ({"region": dict.fromkeys(REGION, 400), "sex": {"f": 500, "m": 500}}, "1,000, but"),
        ({("region", "sex"): REGION}, "a level is a tuple"),
        ({"county": REGION}, "name 'county'"),
        ({"region": 0.5}, "column 'region' must be real numbers"),
    ],
)
def test_bad_targets_are_named(targets, message):
    with pytest.raises(mee.ModelError, match=message):
        mee.reweight(FRAME, targets)


@pytest.mark.parametrize("least_work", [0, np.inf])
def test_a_share_of_zero_is_raked_too(least_work, monkeypatch):
    monkeypatch.setattr(solve, "_LEAST_WORK", least_work)
    margins = {"region": {"north": 0.7, "south": 0.3, "west": 0}, "sex": SEX}
    prior = np.random.default_rng(1).uniform(1, 3, len(FRAME))
    expected, west = raked(FRAME, margins, prior), FRAME["region"] == "west"
    result = mee.reweight(FRAME, margins, weights=prior)
    plain = mee.reweight(dummies(FRAME)[:, 1:], [0.7, 0.3, 0, 0.55, 0.45], weights=prior)
    for each, rows in [(result, FRAME), (plain, dummies(FRAME)[:, 1:])]:
        assert_allclose(each.weights, expected, rtol=1e-6)
        assert_allclose(
            each.weights_of(rows[50:], prior[50:]), expected[50:] / expected[50:].sum(), 1e-6
        )
        kl = expected[~west] @ np.log(expected / prior * prior.sum() + west)[~west]
        assert each.divergence == pytest.approx(kl)
        assert f"excluded draws      {west.sum()}" in repr(each)
    with pytest.raises(mee.ModelError, match="exclude too many"):
        result.weights_of(FRAME[west])


def test_a_conflict_beside_a_missing_target_has_an_entry_for_each_column():
    rows = np.random.default_rng(0).uniform(size=(50, 3))
    with pytest.raises(mee.InfeasibleError, match="column 2") as caught:
        mee.reweight(rows, [np.nan, 0.5, 1.5])
    assert_allclose(caught.value.certificate, [0, 0, -1], atol=1e-9)
    assert mee.reweight(rows, [np.nan, 0.5, 1.5], noise=caught.value.half_widths).residual < 1e-7


def convex(rows, targets, prior, low, high, sigma=None):
    weights = cp.Variable(len(rows))
    limits = [cp.sum(weights) == 1, weights >= low * prior, weights <= high * prior]
    gap, objective = weights @ rows - targets, cp.sum(cp.rel_entr(weights, prior))
    if sigma is None:
        limits.append(gap == 0)
    else:
        objective += cp.sum_squares(gap / sigma) / 2
    problem = cp.Problem(cp.Minimize(objective), limits)
    problem.solve(solver=cp.CLARABEL)
    return weights.value, problem.value


@pytest.mark.parametrize("seed", range(10))
def test_bounds_match_the_primal_or_name_bounds_that_do(seed):
    rng = np.random.default_rng(seed)
    rows, prior = rng.gamma(3, size=(80, 3)), rng.dirichlet(np.full(80, 8.0))
    targets, sigma = prior @ rows + rng.normal(0, 0.45, 3), 0.05 if seed % 5 == 4 else None
    bounds = rng.choice([0, 0.4, 0.7]), rng.uniform(1.3, 2.5)
    options = {"weights": prior, "sigma": sigma}
    if convex(rows, targets, prior, *bounds, sigma)[0] is None:
        with pytest.raises(mee.InfeasibleError, match="Use bounds") as caught:
            mee.reweight(rows, targets, bounds=bounds, **options)
        bounds = caught.value.bounds
    weights, divergence = convex(rows, targets, prior, *bounds, sigma)
    result = mee.reweight(rows, targets, bounds=bounds, **options)
    assert_allclose(result.weights, weights, atol=2e-5)
    assert result.divergence == pytest.approx(divergence, abs=1e-6)
    assert_allclose(np.clip(result.weights / prior, *bounds), result.weights / prior, rtol=1e-12)
    assert_allclose(result.weights_of(rows, prior), result.weights)


def test_bounds_beside_a_share_of_zero():
    targets = {"age": 45, "region": {"north": 0.6, "south": 0.4, "west": 0}}
    with pytest.raises(mee.InfeasibleError, match="excludes some draws") as caught:
        mee.reweight(FRAME, targets, bounds=(0.2, 2))
    assert caught.value.bounds[0] == 0
    result = mee.reweight(FRAME, targets, bounds=(None, 2.3))
    prior = np.full(len(FRAME), 1 / len(FRAME))
    weights, _ = convex(dummies(FRAME)[:, :3], [45, 0.6, 0.4], prior, 0, 2.3)
    assert_allclose(result.weights, weights, atol=1e-5)
    for bounds in [(2, 1), (-1, 2), 3, (np.nan, 2)]:
        with pytest.raises(mee.ModelError, match="`bounds` must"):
            mee.reweight(FRAME, targets, bounds=bounds)


def test_the_balance_table():
    result = mee.reweight(FRAME, {"age": 45, "sex": SEX}, sigma={"sex": 0, "age": 2})
    table, age = result.summary(), FRAME["age"]
    assert list(table.index) == ["age", "sex[f]", "sex[m]"]
    after, share = result.weights @ age, np.mean(FRAME["sex"] == "f")
    gaps = np.array([age.mean(), after]) - 45
    assert_allclose(
        table.loc["age"], [45, age.mean(), after, *gaps / age.std(ddof=0), *gaps**2 / 4]
    )
    gap = (share - 0.55) / np.sqrt(share * (1 - share))
    assert_allclose(table.loc["sex[f]"], [0.55, share, 0.55, gap, 0, np.nan, np.nan], atol=1e-9)
    plain = mee.reweight(dummies(FRAME)[:, [0, 4, 5]], table["target"], sigma=[2, 0, 0])
    assert_allclose(result.column_ess, plain.column_ess)
    assert "chi2_after" not in mee.reweight(FRAME, {"age": 45}).summary()


@pytest.mark.parametrize("case", ["plain", "households", "bounded", "noisy"])
def test_intervals_of_an_average_cover(case):
    rng, scores = np.random.default_rng(0), []
    homes = np.arange(200) // (4 if case == "households" else 1)
    options = {"bounded": {"bounds": (0.5, 1.8)}, "noisy": {"sigma": 0.05}}.get(case, {})
    for _ in range(100):
        x = rng.normal(0.2, 1, 200)
        y = 1 + 3 * x + rng.normal(size=200)[homes]
        result = mee.reweight(x, rng.normal(0, options.get("sigma", 0)), **options)
        estimate, stderr = result.average(y, cluster=homes).iloc[0]
        scores.append((estimate - 1) / stderr)
    assert 0.91 <= np.mean(np.abs(scores) < 1.96) <= 0.99
    assert np.std(scores) == pytest.approx(1, abs=0.15)


def test_an_average_pairs_by_label_and_survives_edits():
    frame = FRAME.set_axis([f"id{at}" for at in range(len(FRAME))])
    values = frame[["age"]].assign(old=frame["age"] > 50)
    result = mee.reweight(frame, {"age": 45, "sex": SEX})
    expected = result.average(values, cluster=np.arange(len(frame)) // 3)
    assert_allclose(expected.loc["age"], [45, 0], atol=1e-8)
    homes = pd.Series(np.arange(len(frame)) // 3, frame.index).astype(str)
    frame.iloc[:, 2] = 0.0
    again = cloudpickle.loads(cloudpickle.dumps(result))
    assert_allclose(again.average(values[::-1], cluster=homes[::-1]), expected, atol=1e-10)
    with pytest.raises(mee.ModelError, match="NaN or infinite"):
        result.average(frame["income"])
    with pytest.raises(mee.ModelError, match="two groups"):
        result.average(values, cluster=frame["note"])


def test_an_average_over_chains_and_a_large_table_that_was_edited(monkeypatch):
    monkeypatch.setattr("pymc_mee._reweighting.reweight._MOST_COPIED", 0)
    coords = {"chain": range(4), "draw": range(50)}
    draws = xr.DataArray(np.random.default_rng(0).normal(size=(4, 50)), coords)
    result = mee.reweight(draws, 0.3)
    expected = result.average(draws.values.ravel() ** 2, cluster=np.arange(200) // 50)
    assert_allclose(result.average(draws.T[::-1] ** 2, cluster=draws["chain"]), expected)
    draws[0, 0] = 9
    with pytest.raises(mee.ModelError, match="have been edited"):
        result.average(draws)


def test_dask_gives_the_same():
    rows = np.column_stack([FRAME["age"], pd.factorize(FRAME["region"])[0], FRAME["income"]])
    targets = {0: 45, 1: {0: 0.6, 1: 0.4, 2: 0}}
    options = {"sigma": {0: 0.5, 1: 0}, "bounds": (0, 2.2)}
    whole, lazy = (
        mee.reweight(x, targets, **options) for x in (rows, da.from_array(rows, (170, 3)))
    )
    assert_allclose(lazy.weights, whole.weights, rtol=1e-7)
    assert_allclose(lazy.summary(), whole.summary(), atol=1e-7)
    assert_allclose(lazy.average(da.from_array(rows[:, 0] ** 2)), whole.average(rows[:, 0] ** 2))


def test_a_category_of_many_levels():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"town": rng.integers(0, 600, 12_000), "sex": rng.choice(list(SEX), 12_000)}
    )
    margins = {"town": dict(enumerate(rng.dirichlet(np.full(600, 9.0)))), "sex": SEX}
    assert_allclose(mee.reweight(frame, margins).weights, raked(frame, margins), rtol=1e-6)


@pytest.mark.parametrize("rule", [0.2, "auto", "cv"])
def test_the_entropy_weight_is_a_factor_on_the_variance(rule):
    rng = np.random.default_rng(0)
    rows = rng.normal(size=(500, 4)) @ rng.normal(size=(4, 30))
    targets = rows[rows[:, 0] > 0].mean(axis=0) + rng.normal(0, 0.1, 30)
    result = mee.reweight(rows, targets, sigma=0.1, entropy_weight=rule)
    theta = 1 / result.entropy_weight - 1
    wider = mee.reweight(rows, targets, noise=pm.Normal.dist(0, 0.1 * theta**0.5))
    assert_allclose(result.weights, wider.weights, rtol=1e-6)
    with pm.Model():
        index = pm.DiscreteUniform("draw", 0, 499)
        pm.Normal("y", pm.math.constant(rows)[index], 0.1, observed=targets)
        assert mee.fit(entropy_weight=rule).entropy_weight == pytest.approx(
            result.entropy_weight, 0.1
        )


def test_sigma_pairs_by_name_and_is_checked():
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(200, 2)), columns=["u", "v"])
    measured = pd.DataFrame({"value": [-0.5, 0.5], "sigma": [3, 0.01]}, ["v", "u"])
    result = mee.reweight(frame, measured["value"], sigma=measured["sigma"])
    assert_allclose(result.fitted - [0.5, -0.5], [1e-4, 9] * result.multipliers)
    for options, message in [
        ({"sigma": [3, 0.01]}, "either order"),
        ({"sigma": {"u": 1, "v": -1}}, "-1.0 for column 'v'"),
        ({"sigma": 1, "noise": 0}, "either `noise` or `sigma`"),
        ({"entropy_weight": "auto"}, "every balance is exact"),
    ]:
        with pytest.raises(mee.ModelError, match=message):
            mee.reweight(frame, measured["value"], **options)


@pytest.mark.parametrize("least_work", [0, np.inf])
def test_twelve_raw_moments(least_work, monkeypatch):
    monkeypatch.setattr(solve, "_LEAST_WORK", least_work)
    x = np.linspace(0, 1, 400)
    weights = np.exp(np.polynomial.chebyshev.chebval(2 * x - 1, np.full(13, 0.3)))
    weights /= weights.sum()
    rows = x[:, None] ** np.arange(1, 13)
    assert_allclose(mee.reweight(rows, weights @ rows).weights, weights, rtol=1e-4)


def test_a_continuation_kernel_under_faint_correlated_noise():
    times, grid = np.linspace(0, 10, 41), np.linspace(-5, 5, 101)
    kernel = np.exp(-times[:, None] * grid - np.logaddexp(0, -10 * grid))
    truth = np.exp(-((grid + 1.5) ** 2)) + np.exp(-2 * (grid - 2) ** 2)
    covariance = 1e-14 * 0.7 ** np.abs(np.subtract.outer(np.arange(41), np.arange(41)))
    y = kernel @ truth / truth.sum() + np.linalg.cholesky(covariance) @ np.random.default_rng(
        0
    ).normal(size=41)
    with pm.Model():
        pm.MvNormal(
            "y", kernel @ pm.Multinomial("f", 1, np.full(101, 1 / 101)), covariance, observed=y
        )
        expected = mee.fit().mean["f"]
    result = mee.reweight(kernel.T, y, noise=pm.MvNormal.dist(np.zeros(41), covariance))
    assert_allclose(result.weights, expected, atol=1e-5)


@pytest.mark.parametrize("share", [1e-5, 1e-6, 1e-7, 1e-9])
def test_a_tiny_share_is_not_taken_for_a_boundary(share):
    for rng in map(np.random.default_rng, range(12)):
        frame = pd.DataFrame({"a": rng.choice(list("xy"), 500), "b": rng.choice(list("pqr"), 500)})
        targets = {"a": {"x": share, "y": 1 - share}, "b": {"p": 0.2, "q": 0.3, "r": 0.5}}
        weights = mee.reweight(frame, targets).weights
        assert weights @ (frame["a"] == "x") == pytest.approx(share, rel=1e-4)


@pytest.mark.parametrize("frame", [pl.DataFrame, pd.DataFrame])
@pytest.mark.parametrize("day", [date.fromisoformat, pd.Timestamp, np.datetime64])
def test_dates_pair_however_they_are_held(frame, day):
    rows = frame({"day": [date(2020, 1, 1), date(2020, 1, 2)]})
    found = mee.reweight(rows, {"day": {day("2020-01-02"): 0.7, day("2020-01-01"): 0.3}})
    np.testing.assert_allclose(found.weights, [0.3, 0.7])


@pytest.mark.parametrize("weight", ["auto", 0.01])
def test_intervals_count_the_shrinkage_of_noisy_targets(weight):
    covered = []
    for rng in map(np.random.default_rng, range(120)):
        x, truth = rng.normal(size=(1000, 3)), rng.normal(0, 0.4, 3)
        result = mee.reweight(x, rng.normal(truth, 0.1), sigma=0.1, entropy_weight=weight)
        found = result.average(x + rng.normal(0, 0.3, x.shape))
        covered.append(np.abs(found["estimate"] - truth) < 1.96 * found["stderr"])
    assert 0.91 <= np.mean(covered) <= 0.98


def held_by_bounds(seed, entropy_weight=0.5):
    """Return draws whose true means, 0.6 and 0, lie beyond the bounds, and their reweighting."""
    rng = np.random.default_rng(seed)
    draws, targets = rng.normal(size=(500, 2)), rng.normal([0.6, 0], 0.03)
    bounds = (0.6, 1.5)
    return draws, mee.reweight(
        draws, targets, sigma=0.03, bounds=bounds, entropy_weight=entropy_weight
    )


def test_intervals_count_what_bounds_keep_from_noisy_targets():
    for draws, result in map(held_by_bounds, range(5)):
        estimate, stderr = result.average(draws[:, 0]).iloc[0]
        assert 0.5 < (0.6 - estimate) / stderr < 1.96


def test_no_error_rests_on_a_bias_that_did_not_converge(monkeypatch):
    draws, result = held_by_bounds(0)
    monkeypatch.setattr(solve, "_MOST_STEPS", 1)
    with pytest.raises(mee.ConvergenceError, match="without `bounds`"):
        result.average(draws[:, 0])


@pytest.mark.parametrize("rule", ["auto", "cv"])
def test_the_search_for_a_weight_ends_soon_where_bounds_keep_chi2_high(rule, monkeypatch):
    weights, minimize = [], solve.minimize

    def counted(start, steps):
        weights.append(start.dual.balances.weights.max())
        return minimize(start, steps)

    monkeypatch.setattr(solve, "minimize", counted)
    for seed in range(3):
        held_by_bounds(seed, rule)
    assert max(weights) < 1e5  # by 1e8, Newton's method crawls among clipped rows
