import cloudpickle
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats

import pymc_mee as mee
from pymc_mee._distributions.balance import balance_parts
from pymc_mee._graphs.tracing import evaluate

X = np.array([1.0, 2.0, 3.0])
Y = np.array([1.0, 2.0, 4.0])
FAST = {"mode": "FAST_COMPILE"}


@pytest.fixture(autouse=True)
def _no_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def line(noise, observed=Y, **kwargs):
    with pm.Model(coords={"city": ["a", "b", "c"], "row": range(3)}) as model:
        slope = pm.Normal("slope")
        mee.Balance("y", slope * X, noise=noise, observed=observed, **kwargs)
    return model


def logp(model, slope=1.0):
    [terms] = model.logp(model["y"], sum=False)
    return terms.eval({model.rvs_to_values[model["slope"]]: slope}, **FAST)


@pytest.mark.parametrize(
    ("noise", "expected"),
    [
        (2, [-np.log(4)] * 3),
        ([0.5, 1, 0.5], [0, -np.log(2), -np.inf]),
        ((-0.5, 1.5), [-np.log(2)] * 3),
        ([0.5, (-1, 3), (0.5, 1.5)], [0, -np.log(4), 0]),
        (pm.Normal.dist(0.1, 2), stats.norm(0.1, 2).logpdf(Y - X)),
        (mee.Points.dist([0, 1], [3, 1]), np.log([0.75, 0.75, 0.25])),
        (pm.Poisson.dist(2), stats.poisson(2).logpmf(Y - X)),
    ],
)
def test_logp_is_that_of_the_residual_and_zero_where_missing(noise, expected):
    np.testing.assert_allclose(logp(line(noise)), expected, atol=1e-7)
    model = line(noise, [np.nan, *Y[1:]])
    assert [rv.name for rv in model.basic_RVs] == ["slope", "y"]
    np.testing.assert_allclose(logp(model), [0, *expected[1:]], atol=1e-7)


def test_missing_values_leave_the_marginal_of_correlated_noise_and_a_finite_gradient():
    cov = np.eye(3) + 0.5
    model = line(pm.MvNormal.dist(np.zeros(3), cov), [1.5, np.nan, 4])
    expected = stats.multivariate_normal(cov=cov[:2, :2]).logpdf([0.5, 1])
    np.testing.assert_allclose(logp(model), expected)
    model = line(pm.Normal.dist(), [1.5, np.nan, 4])
    np.testing.assert_allclose(model.compile_dlogp(**FAST)({"slope": 1.0}), -1 + 0.5 + 3)


@pytest.mark.parametrize("noise", [0, [1, 0, 1], (0, np.inf), (None, 1), "auto"])
def test_noise_without_a_density_has_draws_but_no_logp(noise):
    model = line(noise)
    with pytest.raises(mee.ModelError, match="no logp"):
        model.logp()
    assert np.isfinite(pm.draw(model["y"], **FAST)).all()


@pytest.mark.parametrize(
    ("noise", "law"),
    [((-1, 3), stats.uniform(-1, 4)), (pm.Laplace.dist(0, 2), stats.laplace(0, 2))],
)
def test_draws_are_the_mean_plus_independent_noise(noise, law):
    draws = pm.draw(mee.Balance.dist(5.0, noise=noise, shape=2000), random_seed=1, **FAST)
    assert stats.kstest(draws - 5, law.cdf).pvalue > 0.01


@pytest.mark.parametrize("noise", [0.5, pm.Normal.dist(0, 0.1)])
def test_the_shape_follows_new_data_in_copies_of_the_model(noise):
    with pm.Model() as model:
        x = pm.Data("x", X)
        mee.Balance("y", pm.Normal("slope") * x, noise=noise, observed=Y)
    copy = pm.do(cloudpickle.loads(cloudpickle.dumps(model)).copy(), {"slope": 10.0})
    pm.set_data({"x": np.arange(5.0)}, model=copy)
    draws = pm.draw(copy["y"], random_seed=1, **FAST)
    np.testing.assert_allclose(draws, 10 * np.arange(5), atol=0.5)


def test_a_scalar_mean_follows_the_observations_and_widths_follow_their_data():
    with pm.Model() as model:
        width, y = pm.Data("width", 1.0), pm.Data("data", [1, 2, 3])
        mee.Balance("y", pm.Normal("slope"), noise=width, observed=y)
        pm.set_data({"width": 4.0, "data": [1, 2]})
    np.testing.assert_allclose(logp(model), [-np.log(8)] * 2)
    assert pm.draw(model["y"], **FAST).shape == (2,)


def test_noise_may_have_a_free_scale():
    with pm.Model() as model:
        noise = pm.Normal.dist(0, pm.HalfNormal("sigma"))
        mee.Balance("y", X, noise=noise, observed=Y)
    found = model.compile_logp([model["y"]], **FAST)({"sigma_log__": np.log(2)})
    np.testing.assert_allclose(found, stats.norm(0, 2).logpdf(Y - X).sum())


def test_named_tensors_are_laid_out_by_their_dims():
    table = np.arange(6.0).reshape(2, 3)
    with pm.Model(coords={"a": range(2), "b": range(3)}) as model:
        mu = pmd.Normal("slope") * pmd.Data("x", table, dims=("a", "b"))
        observed = xr.DataArray(table, dims=("a", "b"))
        mee.Balance("y", mu, noise=0.5, observed=observed, dims=("b", "a"))
    np.testing.assert_array_equal(logp(model), np.zeros((3, 2)))


@pytest.mark.parametrize(
    "observed",
    [
        [1, None, 4],
        np.ma.array([1, 7, 4], mask=[0, 1, 0]),
        [1, np.ma.masked, 4],
        da.ma.masked_equal(da.from_array([1, 7, 4], chunks=1), 7),
        pl.Series([1, None, 4]),
        pa.array([1, None, 4]),
        pa.chunked_array([pa.array([1, None, 4]).dictionary_encode()]),
        pd.Series([1, None, 4], dtype="int64[pyarrow]"),
        np.array([1, np.nan, 4], "float32"),
        pd.Series([1, None, 4], dtype="Int64", index=[2, 0, 1]),
        pd.Series([1, pd.NA, 4], dtype=object, index=list("xyz")),
        xr.DataArray([1, np.nan, 4], dims="other"),
    ],
)
def test_data_as_users_hold_them(observed):
    model = line(1, observed, dims="row")
    np.testing.assert_array_equal(model.rvs_to_values[model["y"]].data, [1, np.nan, 4])


def test_later_edits_of_the_data_do_not_reach_the_model():
    y, width = Y.copy(), np.ones(3)
    model = line(width, y)
    y[:], width[:] = 50, 9
    np.testing.assert_allclose(logp(model), [-np.log(2)] * 3)


def test_a_missing_observation_may_have_a_missing_width():
    y = np.array([1, np.nan, 4])
    _, (_, upper) = balance_parts(line(0.1 * y, y)["y"])
    np.testing.assert_allclose(evaluate([upper])[0], [0.1, 0.4, 0.4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"noise": -1}, "negative"),
        ({"noise": [1, -1, 1], "dims": "city"}, r"negative.*y\[b\]"),
        ({"noise": (1, -2)}, "reversed"),
        ({"noise": (0.2, 0.2)}, "empty"),
        ({"noise": (1, 2, 3)}, "tuple"),
        ({"noise": np.inf}, "infinite"),
        ({"noise": [1, np.nan, 1]}, "NaN"),
        ({"noise": None}, "half-width"),
        ({"noise": "Auto"}, "half-width"),
        ({"noise": [1, 2]}, "shape"),
        ({"noise": np.ones((3, 1))}, "shape"),
        ({"noise": pm.Normal.dist(0, [1, 2])}, "shape"),
        ({"noise": pm.Normal.dist(0, -1)}, "sigma"),
        ({"noise": [pm.Normal.dist(), 1, 1]}, "lists distributions"),
        ({"noise": lambda slope: 0.1 * slope}, "parameter 'slope'"),
        ({"noise": lambda slope: slope}, "parameter 'slope'"),
        ({"noise": pd.Series(Y, [1, 0, 2]), "observed": pd.Series(Y)}, "order"),
        ({"noise": (-pd.Series(Y, list("bac")), Y), "dims": "city"}, "either order"),
        ({"noise": (-pd.Series(Y, list("bac")), pd.Series(Y, list("abc")))}, "not in the order"),
        ({"noise": pd.Series(Y, list("abd")), "dims": "city"}, "no entry for 'c'"),
        ({"observed": [1, np.inf, 1]}, r"y\[1\] is infinite"),
        ({"observed": Y[:, None]}, "shape"),
        ({"observed": Y[:2]}, "shape"),
        ({"observed": []}, "no observations"),
        ({"observed": None}, "no observations"),
        ({"observed": ["1", "2", "3"]}, "real numbers"),
        ({"observed": Y + 1j}, "real numbers"),
        ({"observed": pd.Series(pd.date_range("2020", periods=3))}, "real numbers"),
        ({"observed": [[1, 2], [3]]}, "regular"),
        ({"observed": lambda slope: slope * X}, "random"),
        ({"observed": pd.Series(Y, list("bac")), "dims": "city"}, "order"),
        ({"observed": xr.DataArray(Y, {"city": list("bcd")}), "dims": "city"}, "order"),
        ({"mu": lambda slope: slope * pt.ones((3, 1))}, "shape"),
        ({"dims": "nowhere"}, "unknown dim"),
        ({"dims": ("city", "row")}, "shape"),
        ({"name": "slope"}, "already"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_model_untouched(change, message):
    with pm.Model(coords={"city": list("abc"), "row": range(3)}) as model:
        slope = pm.Normal("slope")
        given = {"name": "y", "mu": slope * X, "noise": 1, "observed": Y}
        given |= {key: x(slope) if callable(x) else x for key, x in change.items()}
        with pytest.raises(mee.ModelError, match=message):
            mee.Balance(**given)
    assert list(model.named_vars) == ["slope"]
    assert (len(model.rvs_to_values), model.observed_RVs) == (1, [])


WIDTH = pd.Series([1.0, 2.0, 4.0], list("abc"))
TURNED = WIDTH.iloc[[2, 0, 1]]


@pytest.mark.parametrize(
    "noise",
    [
        TURNED,
        (-TURNED, WIDTH),
        TURNED.rename_axis("city").to_xarray(),
        TURNED.map(lambda x: (-x, x)),
    ],
)
def test_labelled_noise_pairs_with_the_observations_or_the_coords(noise):
    for model in (line(noise, pd.Series(Y, list("abc"))), line(noise, dims="city")):
        np.testing.assert_allclose(logp(model), -np.log(2 * WIDTH))


def test_labelled_axes_find_their_dims():
    coords = {"city": list("abc"), "year": [2001, 2002, 2003]}
    table = pd.DataFrame(np.arange(9.0).reshape(3, 3), *coords.values())
    with pm.Model(coords=coords) as model:
        pm.Normal("slope")
        with pytest.raises(mee.ModelError, match="Transpose"):
            mee.Balance("y", 0, noise=1, observed=table.T, dims=list(coords))
        observed = xr.DataArray(table.T.values, dims=("year", "place"))
        mee.Balance("y", table.T[::-1], noise=TURNED / 9, observed=observed, dims=list(coords))
    [terms] = model.logp(model["y"], sum=False)
    np.testing.assert_allclose(terms.eval(**FAST).T, [-np.log(2 * WIDTH / 9)] * 3)


@pytest.mark.parametrize(
    "nest", [lambda y: [y, y], lambda y: (list(y), pl.Series(y.tolist())), lambda y: [[y], [y]]]
)
def test_masks_survive_nesting(nest):
    model = line(1, nest(np.ma.array([1, 7, 4], mask=[0, 1, 0])))
    found = model.rvs_to_values[model["y"]].data
    np.testing.assert_array_equal(found.reshape(2, 3), [[1, np.nan, 4]] * 2)
