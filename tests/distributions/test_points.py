import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytensor
import pytest
from pymc.distributions.distribution import support_point

import pymc_mee as mee


@pytest.fixture(autouse=True)
def _no_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def test_logp_draws_and_support_point():
    rv = mee.Points.dist([[2.5, -1, 0.1], [7, 8, 9]], [1, 3, 0], shape=(4000, 2))
    draws = pm.draw(rv, random_seed=1)
    np.testing.assert_allclose((draws == [2.5, 7]).mean(0), 0.25, atol=0.03)
    assert set(draws.ravel()) == {2.5, -1, 7, 8}
    np.testing.assert_array_equal(support_point(rv).eval(), [[-1, 8]] * 4000)
    logp = pm.logp(mee.Points.dist([2.5, -1, 0.1], [1, 3, 0]), np.array([2.5, -1, 0.1, 1]))
    np.testing.assert_allclose(np.exp(logp.eval()), [0.25, 0.75, 0, 0])


def test_pm_sample_moves_between_the_points():
    points, p = np.array([-0.5, 0.25, 2.0]), np.array([0.5, 0.2, 0.3])
    with pm.Model(coords={"side": ["left", "right"]}):
        x = mee.Points("x", points, p, dims="side")
        pm.Normal("y", x + pm.Normal("free", 0, 1e-3), 1, observed=[1.0, -1.0])
        result = pm.sample(600, tune=50, chains=1, random_seed=1, quiet=True)
    weights = p * np.exp(-0.5 * (points - [[1], [-1]]) ** 2)
    found = (result["posterior"]["x"].values[0, ..., None] == points).mean(0)
    np.testing.assert_allclose(found, weights / weights.sum(1, keepdims=True), atol=0.09)


@pytest.mark.parametrize(
    ("points", "p"),
    [
        ([], None),
        (3.0, None),
        ([0, np.nan], None),
        ([0, 1], [1]),
        ([0, 1], [-1, 2]),
        ([0, 1], [0, 0]),
    ],
)
def test_bad_points_are_refused_by_name(points, p):
    with pm.Model() as model, pytest.raises(mee.ModelError, match="'x'"):
        mee.Points("x", points, p)
    assert not model.named_vars


@pytest.mark.parametrize(
    ("points", "p"),
    [
        (pd.Series({"low": 1, "high": 5}), pd.Series({"high": 3, "low": 1})),
        ([1, 5], pd.Series([5, 5, 1, 5]).value_counts()),
        (pd.Series([1, 5]), pl.Series([1, 3])),
        (pd.DataFrame({"low": [1], "high": [5]}), pl.DataFrame({"high": [3], "low": [1]})),
    ],
)
def test_weights_pair_with_their_points(points, p):
    np.testing.assert_allclose(np.exp(pm.logp(mee.Points.dist(points, p), 5.0).eval()), 0.75)


def test_later_edits_do_not_reach_the_points():
    points, p = np.array([1.0, 5.0]), np.array([1.0, 3.0])
    rv = mee.Points.dist(points, p)
    points[:], p[:] = 0, 1
    np.testing.assert_allclose(np.exp(pm.logp(rv, 5.0).eval()), 0.75)
