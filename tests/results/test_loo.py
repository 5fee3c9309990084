from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pymc_mee as mee
from pymc_mee._numerics.solver.block_solver import BlockSolver

RNG = np.random.default_rng(0)
X = np.linspace(0.1, 2, 8)
NOISE = RNG.uniform(-0.1, 0.1, 8)
DECAY, LINE = 2 * np.exp(-0.8 * X) + NOISE, 1 + 0.5 * X + NOISE


def decay(y):
    mu = pm.Uniform("a", 0, 5) * pm.math.exp(-pm.Uniform("b", 0, 3) * X)
    mee.Balance("y", mu, noise=0.15, observed=y)


def line(y, noise=0.15):
    beta = pm.Uniform("beta", -3, 3, shape=2)
    mee.Balance("y", beta[0] + beta[1] * X, noise=noise, observed=y)
    return beta


def restricted(y):
    beta = line(y)
    mee.Balance("total", beta.sum(), noise=0, observed=1.5)
    mee.Balance("cap", beta[1], noise=(0, np.inf), observed=0.48)


def correlated(y):
    line(y, pm.MvNormal.dist(0, 0.01 * (np.eye(8) + 0.5)))


def subjects(y):
    rate = pm.Uniform("rate", 0, 3, shape=4)
    mee.Balance("y", 2 * pm.math.exp(-rate[[0, 0, 0, 1, 1, 2, 2, 3]] * X), noise=0.15, observed=y)


def fitted(build, y, **options):
    with pm.Model():
        build(y)
        return mee.fit(random_seed=1, **options)


def by_hand(build, y, folds, **options):
    residuals = np.empty(len(y))
    for fold in np.unique(folds):
        refit = fitted(build, np.where(folds == fold, np.nan, y), **options)
        residuals[folds == fold] = (y - refit.fitted["y"].values)[folds == fold]
    return residuals


@pytest.mark.parametrize(
    ("build", "y"),
    [(decay, DECAY), (line, LINE), (restricted, LINE), (correlated, LINE), (subjects, DECAY)],
)
def test_agrees_with_fits_from_scratch(build, y):
    found = fitted(build, y, entropy_weight=0.7).loo().residuals["y"]
    np.testing.assert_allclose(
        found, by_hand(build, y, np.arange(8), entropy_weight=0.7), atol=1e-5
    )


@pytest.mark.parametrize("columns", [3, 40])
def test_agrees_with_ridge_regression(columns):
    x, y = RNG.normal(size=(20, columns)), RNG.normal(size=20)
    with pm.Model():
        pm.Normal("y", x @ pm.Normal("beta", shape=columns), 0.5, observed=y)
        result = mee.fit().loo()
    precision = np.linalg.inv(x @ x.T + 0.25 * np.eye(20))
    expected = precision @ y / np.diag(precision)
    np.testing.assert_allclose(result.residuals["y"], expected, atol=1e-8)
    assert float(result.rmse["y"]) == pytest.approx(np.sqrt(np.mean(expected**2)))


def test_restrictions_and_missing_rows_are_not_held_out():
    result = fitted(restricted, np.where(np.arange(8) == 2, np.nan, LINE)).loo()
    assert result.n_folds == 7
    assert np.flatnonzero(result.residuals["y"].isnull()) == [2]
    assert result.residuals["total"].isnull()
    assert result.folds["cap"] == -1
    assert repr(result).startswith("Leave-one-out cross-validation\ny: rmse")


def test_only_the_block_of_a_row_is_solved_again(monkeypatch):
    result, solved, solve = fitted(subjects, DECAY), [], BlockSolver.__call__
    monkeypatch.setattr(BlockSolver, "__call__", lambda s, x: solved.append(x) or solve(s, x))
    result.loo()
    assert [len(block.rows) for block in solved] == [2, 2, 2, 1, 1, 1, 1, 0]


@pytest.mark.parametrize("folds", [3, list("aabbccdd"), {"y": np.arange(8) > 4}])
def test_folds(folds):
    result = fitted(decay, DECAY).loo(folds)
    numbers = result.folds["y"].values
    np.testing.assert_allclose(result.residuals["y"], by_hand(decay, DECAY, numbers), atol=1e-5)


def test_many_rows_get_ten_even_folds():
    with pm.Model():
        mee.Balance("y", pm.Uniform("level", -1, 1), noise=1, observed=RNG.uniform(-1, 1, 2000) / 2)
        result = mee.fit()
    assert np.bincount(result.loo().folds["y"]).tolist() == [200] * 10
    xr.testing.assert_equal(result.loo().folds, result.loo().folds)


def test_scales_are_held_fixed_or_set_afresh():
    def automatic(y):
        line(y, "auto")

    result, folds = fitted(automatic, LINE), np.arange(8) % 4
    fixed, width = result.loo(folds), float(result.scales["y"])
    assert fixed.held_fixed["y"] == width
    assert "Held fixed" in repr(fixed)
    expected = by_hand(lambda y: line(y, width), LINE, folds)
    np.testing.assert_allclose(fixed.residuals["y"], expected, atol=1e-6)
    afresh = result.loo(folds, refit_scales=True)
    assert not afresh.held_fixed
    np.testing.assert_allclose(afresh.residuals["y"], by_hand(automatic, LINE, folds), atol=1e-6)


def test_an_executor_gives_the_same_answers():
    result = fitted(decay, DECAY)
    with ThreadPoolExecutor(2) as executor:
        xr.testing.assert_allclose(
            result.loo(executor=executor).residuals, result.loo().residuals, rtol=0, atol=1e-12
        )


@pytest.mark.parametrize("folds", [1, 2.5, True, "all", [1, 2], [0] * 8, [None] * 8, {"z": [1]}])
def test_bad_folds(folds):
    with pytest.raises(mee.ModelError, match="`folds`"):
        fitted(line, LINE).loo(folds)


def test_restrictions_alone_cannot_be_validated():
    with pm.Model():
        mee.Balance("y", pm.Uniform("a"), noise=0, observed=0.3)
        with pytest.raises(mee.ModelError, match="nothing to hold out"):
            mee.fit().loo()


@pytest.mark.parametrize("dims", ["row", None])
def test_folds_pair_by_label(dims):
    x = pd.Series(np.arange(6.0), list("abcdef"))
    with pm.Model(coords={"row": x.index}):
        observed = x.to_numpy() if dims else x
        mee.Balance("y", pm.Uniform("b", -5, 5) * x, noise=0.5, observed=observed / 2, dims=dims)
        fit = mee.fit()
    found = fit.loo(pd.Series(list("pqpqpq"), list("adbecf"))).folds["y"]
    assert found.values.tolist() == [0, 0, 0, 1, 1, 1]
