import datetime

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose

import pymc_mee as mee

X = np.arange(4.0)
Y = np.array([2.1, 1.2, 0.8, 0.4])


def decay(y=Y, coords=None, noise=0.3):
    with pm.Model(coords={"time": range(len(y)) if coords is None else coords}) as model:
        x = pm.Data("x", np.arange(len(y), dtype=float), dims="time")
        a, b = pm.Uniform("a", 0, 5), pm.Uniform("b", 0, 3)
        mu = pm.Deterministic("mu", a * pt.exp(-b * x), dims="time")
        mee.Balance("y", mu, noise=noise, observed=pm.Data("measured", y, dims="time"), dims="time")
    return model


def through_netcdf(tree, folder):
    tree.to_netcdf(folder / "fit.nc")
    return xr.load_datatree(folder / "fit.nc")


@pytest.fixture(scope="module")
def fit():
    return mee.fit(decay(), random_seed=0)


@pytest.fixture(scope="module")
def other():
    """Draws that PyMC itself has labelled."""
    prior = pm.sample_prior_predictive(
        100, decay(), random_seed=0, compile_kwargs={"mode": "FAST_COMPILE"}
    )
    groups = {
        "posterior": "prior",
        "posterior_predictive": "prior_predictive",
        "observed_data": "observed_data",
    }
    return xr.DataTree.from_dict({new: prior[old].to_dataset() for new, old in groups.items()})


def test_groups(fit):
    tree = fit.sample(10, chains=2)
    assert {
        name: list(group.data_vars) for name, group in tree.children.items() if name != "mee"
    } == {
        "posterior": ["a", "b", "mu"],
        "posterior_predictive": ["y"],
        "observed_data": ["y"],
        "constant_data": ["x"],
    }
    draws = tree["posterior"]
    assert draws["mu"].dims == ("chain", "draw", "time")
    assert_allclose(draws["mu"], draws["a"] * np.exp(-draws["b"] * tree["constant_data"]["x"]))
    assert abs(tree["posterior_predictive"]["y"] - draws["mu"]).max() <= 0.3
    xr.testing.assert_equal(tree["mee"]["y"], fit.multipliers["y"])
    assert tree["mee"].attrs["format_version"] == 2


def test_deterministics_keep_their_type_and_see_the_observations():
    with decay() as model:
        pm.Deterministic("fast", model["b"] > 1)
        pm.Deterministic("peak", model["mu"].argmin())
        pm.Deterministic("left", model["y"] - model["mu"])
        pm.Deterministic("twice", 2 * model["x"])
        draws = mee.sample(20, random_seed=0)["posterior"]
    assert (draws["fast"].dtype, draws["peak"].dtype) == (bool, int)
    assert (draws["fast"] == (draws["b"] > 1)).all()
    assert_allclose(draws["left"], Y - draws["mu"])
    assert_allclose(draws["twice"][3, 7], 2 * X)


@pytest.mark.parametrize(
    ("coords", "first"),
    [
        (["α", "$b$", "<c>", "d/e"], "α"),
        (pd.date_range("2020", periods=4), np.datetime64("2020-01-01")),
        ([datetime.date(2020, 1, day) for day in range(1, 5)], np.datetime64("2020-01-01")),
        (pd.date_range("2020", periods=4, tz="UTC"), "2020-01-01 00:00:00+00:00"),
        (pd.period_range("2020", periods=4, freq="Q"), "2020Q1"),
        (pd.MultiIndex.from_product([["a", "b"], [1, 2]]), "a, 1"),
        (pd.Categorical(list("abcd")), "a"),
        (["a", 1, None, 2.5], "a"),
    ],
)
def test_netcdf_keeps_the_whole_tree(coords, first, tmp_path):
    tree = mee.sample(3, model=decay(coords=coords))
    assert tree["posterior"]["time"].values[0] == first
    xr.testing.assert_identical(through_netcdf(tree, tmp_path), tree)


@pytest.mark.parametrize("noise", [0.3, "auto"])
def test_saved_result_rebuilds_the_fit(noise, tmp_path):
    y = 2 * np.exp(-0.3 * np.arange(12)) + 0.1 * np.cos(2.0 * np.arange(12))
    first = mee.fit(decay(y, noise=noise))
    saved = through_netcdf(first.sample(2), tmp_path)
    for start in (saved, first):
        again = mee.fit(decay(y, noise=noise), start=start)
        assert again.sample(1)["mee"].attrs["iterations"] <= 1
        xr.testing.assert_equal(again.scales, first.scales)
        xr.testing.assert_allclose(again.multipliers, first.multipliers, rtol=1e-9)
        xr.testing.assert_allclose(again.mean, first.mean, rtol=1e-9)


@pytest.mark.parametrize("y", [Y + 0.1, Y[:3]])
def test_start_from_other_data_does_not_change_the_answer(fit, y):
    xr.testing.assert_allclose(mee.fit(decay(y), start=fit).mean, mee.fit(decay(y)).mean, atol=1e-5)


def test_start_from_another_model_or_format_is_refused(fit):
    with decay() as other:
        pm.Uniform("c", shape=2)
    with pytest.raises(mee.ModelError, match=r"another model.*'c'\(2,\)"):
        mee.fit(other, start=fit)
    saved = fit.sample(1)
    saved["mee"].attrs["format_version"] = 3
    with pytest.raises(mee.ModelError, match="format version 3"):
        mee.fit(decay(), start=saved)
    with pytest.raises(mee.ModelError, match="`mee` group"):
        mee.fit(decay(), start=saved.drop_nodes("mee"))


def test_arviz_statistics(fit):
    tree = fit.sample(random_seed=1)
    table = az.summary(tree, round_to="none")
    assert table.loc["a", "mean"] == pytest.approx(float(fit.mean["a"]), abs=0.1)
    assert az.ess(tree)["b"] > 3000
    assert az.rhat(tree)["b"] < 1.01


@pytest.mark.filterwarnings("ignore:Dataset.to_array is deprecated")  # in plot_forest
@pytest.mark.parametrize("plot", ["dist", "forest", "pair", "trace", "ppc_dist"])
def test_arviz_plots(fit, other, plot):
    tree = fit.sample(100, chains=1, random_seed=1)
    variables = ["y"] if plot == "ppc_dist" else ["a", "b"]
    for data in [tree] if plot == "trace" else [tree, {"MEE": tree, "Other": other}]:
        collection = getattr(az, f"plot_{plot}")(data, var_names=variables, backend="none")
        assert collection.viz["plot"].size if plot == "pair" else collection.viz.children
