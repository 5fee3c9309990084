import cloudpickle
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr

import pymc_mee as mee

X = np.linspace(0, 2, 8)
Y = 2 * np.exp(-0.8 * X) + np.random.default_rng(0).uniform(-0.1, 0.1, 8)
NEW = [0.5, 3.0, 4.0]


def decay(noise=lambda y: 0.15, dims="row", extra=lambda curve, y: None):
    with pm.Model(coords={"row": list("abcdefgh")}) as model:
        x, y = pm.Data("x", X, dims=dims), pm.Data("y_data", Y, dims=dims)
        a, b = pm.Uniform("a", 0, 5), pm.Uniform("b", 0, 3)
        curve = pm.Deterministic("curve", a * pm.math.exp(-b * x), dims=dims)
        pm.Deterministic("half_life", np.log(2) / b)
        extra(curve, y)
        mee.Balance("y", curve, noise=noise(y), observed=y, dims=dims)
    return model


def errors(tree):
    return tree["predictions"]["y"].values - tree["predictions"]["curve"].values


@pytest.fixture(scope="module")
def fit():
    return mee.fit(decay())


@pytest.fixture(scope="module")
def regression():
    rng = np.random.default_rng(1)
    with pm.Model(coords={"row": range(9), "feature": ["u", "v"], "site": ["p", "q"]}):
        x = pm.Data("x", rng.normal(size=(9, 2)), dims=("row", "feature"))
        at = pm.Data("at", np.arange(9) % 2, dims="row")
        mu = x @ pm.Uniform("beta", -3, 3, dims="feature") + pm.Normal("level", dims="site")[at]
        pm.Normal("y", mu, 0.5, observed=rng.normal(size=9), dims="row")
        return mee.fit()


def test_new_rows_follow_each_draw_and_the_reference_noise(fit, tmp_path):
    tree = fit.predict({"x": NEW}, coords={"row": ["p", "q", "r"]}, random_seed=1)
    a, b = (tree["posterior"][name].values[..., None] for name in "ab")
    np.testing.assert_allclose(tree["predictions"]["curve"], a * np.exp(-b * NEW))
    assert list(tree["predictions"]["row"].values) == ["p", "q", "r"]
    assert set(tree["predictions"].data_vars) == {"y", "curve", "half_life"}
    np.testing.assert_array_equal(tree["predictions_constant_data"]["x"], NEW)
    assert np.abs(errors(tree)).max() <= 0.15
    np.testing.assert_allclose(errors(tree).mean((0, 1)), 0, atol=0.005)
    np.testing.assert_allclose(errors(tree).std((0, 1)), 0.15 / 3**0.5, rtol=0.03)
    tree.to_netcdf(tmp_path / "predictions.nc")


def test_the_mean_prediction_on_the_old_rows_is_the_fitted_curve(fit):
    draws = fit.predict(noise=False, draws=10_000, random_seed=1)["predictions"]["y"]
    gap = draws.mean(("chain", "draw")) - fit.fitted["y"]
    assert (abs(gap) < 4 * draws.std(("chain", "draw")) / 200).all()


@pytest.mark.parametrize(
    ("noise", "lower", "upper"),
    [
        (False, 0, 0),
        (0, 0, 0),
        (2, -2, 2),
        ((1, 3), 1, 3),
        ({"y": [1, 2, 3]}, [-1, -2, -3], [1, 2, 3]),
    ],
)
def test_given_noise(fit, noise, lower, upper):
    found = errors(fit.predict({"x": NEW}, noise=noise, random_seed=1))
    np.testing.assert_allclose(found.min((0, 1)), lower, atol=0.02)
    np.testing.assert_allclose(found.max((0, 1)), upper, atol=0.02)


@pytest.mark.parametrize("dims", ["row", None])
def test_noise_made_from_data(dims):
    relative = mee.fit(decay(lambda y: 0.1 + 0.05 * y, dims))
    found = errors(relative.predict({"x": NEW, "y_data": [0, 2, 4]}, random_seed=1))
    np.testing.assert_allclose(found.max((0, 1)), [0.1, 0.2, 0.3], atol=0.002)
    with pytest.raises(mee.ModelError, match="noise of 'y' does not carry over"):
        relative.predict({"x": NEW})
    assert not errors(relative.predict({"x": NEW}, noise=False)).any()


def test_equal_bounds_by_row_and_automatic_bounds_carry_over():
    for noise in (np.full(8, 0.2), "auto"):
        result = mee.fit(decay(lambda y, noise=noise: noise))
        found = errors(result.predict({"x": NEW}, random_seed=1))
        assert found.max() == pytest.approx(float(result.scales.get("y", 0.2)), rel=0.01)


def test_deterministics_of_the_old_observations_are_left_out():
    result = mee.fit(decay(extra=lambda curve, y: pm.Deterministic("miss", y - curve)))
    assert "miss" not in result.predict({"x": X + 1})["predictions"]
    assert "miss" in result.predict({"x": NEW, "y_data": NEW})["predictions"]
    result = mee.fit(decay(extra=lambda curve, y: pm.Deterministic("miss", Y - curve)))
    with pytest.warns(UserWarning, match="leave out 'miss'"):
        result.predict({"x": NEW})
    assert list(result.predict({"x": NEW}, var_names="curve")["predictions"]) == ["curve"]


@pytest.mark.parametrize(
    "data",
    [
        {"x": [1, 2, 3]},
        {"x": np.array([1, 2, 3], "float32")},
        {"x": pd.Series([1, 2, 3], index=[7, 3, 5], dtype="Int64")},
        {"x": pl.Series([1, 2, 3])},
        {"x": pa.array([1, 2, 3])},
        {"x": pa.table({"x": [1, 2, 3]})},
        pd.DataFrame({"x": [1, 2, 3]}),
        pl.DataFrame({"x": [1, 2, 3]}),
        pa.table({"x": [1, 2, 3]}),
        xr.Dataset({"x": ("row", [1, 2, 3])}),
        {"x": [1, 2, 3], "y_data": [np.nan] * 3},
    ],
)
def test_inputs_as_users_hold_them(fit, data):
    found, clean = (fit.predict(x, draws=5, random_seed=1) for x in (data, {"x": [1.0, 2.0, 3.0]}))
    xr.testing.assert_equal(found["predictions"].dataset, clean["predictions"].dataset)


def test_labelled_inputs(regression):
    x = xr.DataArray([[1, 2, 3], [0, 0, 1]], {"feature": ["u", "v"], "row": [10, 20, 30]})
    tree = regression.predict({"x": x, "at": [1, 0, 1]}, noise=False, draws=5)
    beta, level = tree["posterior"]["beta"].values, tree["posterior"]["level"].values
    np.testing.assert_allclose(tree["predictions"]["y"], beta @ x.values + level[..., [1, 0, 1]])
    assert list(tree["predictions"]["row"].values) == [10, 20, 30]


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ({"z": [1]}, {}, "'z' is not a pm.Data"),
        ([1, 2], {}, "must map names"),
        ({"x": np.ones((3, 2))}, {}, "new values for 'at'"),
        ({"x": np.ones((3, 2)), "at": [0, 1]}, {}, "same length"),
        ({"x": np.ones((3, 5)), "at": [0, 1, 1]}, {}, "'beta' was estimated"),
        ({"x": np.ones((1, 2)), "at": [2]}, {}, "'at'"),
        ({"x": np.ones((0, 2)), "at": []}, {}, "empty"),
        ({"x": [[1, np.inf]], "at": [0]}, {}, "infinite"),
        ({"x": pd.DataFrame({"v": [1], "w": [2]}), "at": [0]}, {}, "not in the order"),
        (
            {"x": pd.DataFrame(np.eye(2), ["b", "a"]), "at": [0, 1]},
            {"coords": {"row": ["a", "b"]}},
            "'at' has no labels",
        ),
        ({}, {"coords": {"site": ["q", "p"]}}, "'level' was estimated"),
        ({}, {"coords": {"row": 3}}, "list of labels"),
        ({}, {"noise": {"z": 1}}, "not an observed variable"),
        ({}, {"noise": -1}, "negative"),
        ({}, {"var_names": "z"}, "unknown name 'z'"),
        ({}, {"draws": 10**9}, "exceed the limit"),
    ],
)
def test_refusals(regression, data, options, message):
    with pytest.raises(mee.ModelError, match=message):
        regression.predict(data, **options)


def test_neither_the_fit_nor_the_model_changes():
    model = decay()
    result = mee.fit(model)
    before = result.sample(5, random_seed=1)
    first = result.predict({"x": NEW}, draws=5, random_seed=1)
    np.testing.assert_array_equal(model["x"].get_value(), X)
    pm.set_data({"x": X + 5}, model)
    again = cloudpickle.loads(cloudpickle.dumps(result)).predict({"x": NEW}, draws=5, random_seed=1)
    xr.testing.assert_equal(first, again)
    xr.testing.assert_equal(before, result.sample(5, random_seed=1))


@pytest.mark.parametrize(
    "index",
    [pd.RangeIndex(2017, 2020, name="year"), pd.date_range("2020", periods=3), list("xyz")],
)
def test_new_rows_keep_their_pandas_labels(fit, index):
    tree = fit.predict({"x": pd.Series(NEW, index)}, draws=2)
    assert list(tree["predictions"]["y"].indexes["row"]) == list(index)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
def test_new_data_reach_a_dims_model():
    import pymc.dims as pmd

    with pm.Model(coords={"row": range(8)}):
        x, y = pmd.Data("x", X, dims="row"), pmd.Data("y_data", Y, dims="row")
        mu = pmd.Normal("a", 0, 3) + pmd.Normal("b", 0, 3) * x + pmd.Normal("c", 0, 3) * x**2
        pmd.Normal("y", mu, 0.1, observed=y)
        named = mee.fit()
    with pm.Model(coords={"row": range(8)}):
        x, y = pm.Data("x", X, dims="row"), pm.Data("y_data", Y, dims="row")
        mu = pm.Normal("a", 0, 3) + pm.Normal("b", 0, 3) * x + pm.Normal("c", 0, 3) * x**2
        pm.Normal("y", mu, 0.1, observed=y, dims="row")
        plain = mee.fit()
    for read in (
        lambda fit: fit.predict({"x": NEW}, draws=3, random_seed=0)["predictions"].dataset,
        lambda fit: fit.sensitivity(["x", "y_data"]).norms,
    ):
        xr.testing.assert_allclose(read(named), read(plain))


@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame, pa.table])
def test_the_columns_of_a_design_pair_with_the_coords(regression, frame):
    data = {"x": frame({"v": [1, 0], "u": [2, 5]}), "at": [0, 0]}
    tree = regression.predict(data, coords={"row": pa.array(["p", "q"])}, noise=False, draws=5)
    beta, level = tree["posterior"]["beta"].values, tree["posterior"]["level"].values
    np.testing.assert_allclose(tree["predictions"]["y"], beta @ [[2, 5], [1, 0]] + level[..., :1])
    assert list(tree["predictions"]["row"].values) == ["p", "q"]


def plane(dims, hold=pm.Data):
    """Return the exact fit of y = x + 10 z."""
    x, z = np.array([1.0, 2, 3]), np.array([1.0, 0, 2])
    with pm.Model(coords={"row": list("abc")}):
        mu = pm.Normal("p") * pm.Data("x", x, dims=dims) + pm.Normal("q") * hold("z", z, dims=dims)
        mee.Balance("y", mu, noise=1e-6, observed=x + 10 * z, dims=dims)
        return mee.fit()


@pytest.mark.parametrize("dims", ["row", None])
def test_new_series_pair_with_each_other(dims):
    data = {"x": pd.Series({"m": 1, "n": 2}), "z": pd.Series({"n": 3, "m": 0})}
    np.testing.assert_allclose(plane(dims).summary(data=data)["estimate"], [1, 32], atol=1e-4)


@pytest.mark.parametrize("hold", [pm.Data, lambda name, values, dims: values])
def test_new_values_of_the_old_rows_pair_with_the_data_that_stay(hold):
    fit, x = plane("row", hold), pd.Series({"c": 7, "a": 5, "b": 6})
    found = fit.summary(data={"x": x})["estimate"].to_dict()
    assert found == pytest.approx({"y[a]": 15, "y[b]": 6, "y[c]": 27}, abs=1e-4)
    with pytest.raises(mee.ModelError, match="keep its old order"):
        fit.summary(data={"x": x}, coords={"row": x.index})


def test_labelled_noise_directions_and_restrictions():
    data, noise = {"x": pd.Series({"m": 1, "n": 2})}, pd.Series({"n": 0.0, "m": 5.0})
    found = errors(mee.fit(decay()).predict(data, noise=noise, draws=20, random_seed=1))
    assert (np.abs(found).max((0, 1)) > 1).tolist() == [True, False]

    y = pd.Series(np.sin(np.arange(20.0)), [f"r{row}" for row in range(20)])
    with pm.Model(coords={"side": ["l", "r"]}):
        level = pm.Uniform("level", -5, 5, dims="side")
        mee.Balance("y", level[np.arange(20) % 2], noise=2, observed=y)
        fit = mee.fit()
    along = fit.sensitivity().along
    xr.testing.assert_allclose(along("y", y[::-1]), along("y", y.to_numpy()))
    test = fit.entropy_ratio_test
    assert test({"level": pd.Series({"r": 1, "l": 0})}) == test({"level": [0, 1]})
