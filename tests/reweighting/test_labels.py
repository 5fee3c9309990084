"""Inputs as users hold them, and what the result does with new draws and trees."""

import arviz as az
import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pymc as pm
import pytest
import xarray as xr
from scipy import special

import pymc_mee as mee

ROWS = np.random.default_rng(0).integers(0, 9, (400, 3)).astype(float)
Y = np.array([4.5, 3.6, 4.2])
NAMES = ["a", "b", "c"]
FRAME = pd.DataFrame(ROWS, columns=NAMES, index=np.arange(400)[::-1] * 2)
COLUMNS = FRAME.to_dict("list")
CUBE = xr.DataArray(ROWS.reshape(4, 100, 3), dims=("chain", "draw", "site"), coords={"site": NAMES})


@pytest.fixture(scope="module")
def plain():
    return mee.reweight(ROWS, Y, noise=[0, 0.1, 0.3])


@pytest.mark.parametrize(
    "predictions",
    [
        ROWS.tolist(),
        ROWS.astype("int8"),
        ROWS.astype("float32"),
        np.ma.array(ROWS),
        FRAME,
        FRAME.astype("Int64"),
        FRAME.astype("int64[pyarrow]"),
        pl.DataFrame(COLUMNS),
        CUBE,
        CUBE.transpose("site", "draw", "chain"),
        CUBE.stack(sample=("chain", "draw")),
        CUBE.chunk(chain=1, draw=60, site=2),
    ],
    ids=lambda predictions: type(predictions).__name__,
)
def test_every_container_gives_the_same_weights(plain, predictions):
    result = mee.reweight(predictions, Y.tolist(), noise=[0, 0.1, 0.3])
    np.testing.assert_allclose(result.weights, plain.weights, rtol=1e-8)


@pytest.mark.parametrize(
    "predictions",
    [
        FRAME,
        CUBE,
        pl.DataFrame(COLUMNS),
        pl.LazyFrame(COLUMNS),
        pa.table(COLUMNS),
        pa.record_batch(COLUMNS),
        [row for _, row in FRAME.iterrows()],
    ],
    ids=lambda predictions: type(predictions).__name__,
)
@pytest.mark.parametrize(
    "labelled",
    [
        dict,
        pd.Series,
        lambda values: pd.Series(values).rename_axis("site").to_xarray(),
        lambda values: pd.Series(values).to_frame("value"),
        lambda values: pl.DataFrame([values]),
        xr.Dataset,
    ],
)
def test_names_pair_with_the_columns(plain, predictions, labelled):
    observed = labelled({"c": 4.2, "a": 4.5, "b": 3.6})
    result = mee.reweight(predictions, observed, noise=labelled({"b": 0.1, "c": 0.3, "a": 0}))
    np.testing.assert_allclose(result.weights, plain.weights)


def test_labelled_prior_weights():
    prior = np.random.default_rng(1).uniform(size=(4, 100))
    weights = xr.DataArray(prior.T, dims=("draw", "chain"))
    np.testing.assert_allclose(
        mee.reweight(CUBE, Y, noise=0, weights=weights).weights,
        mee.reweight(ROWS, Y, noise=0, weights=prior.ravel()).weights,
    )
    series = pd.Series(prior.ravel(), FRAME.index)
    expected = mee.reweight(ROWS, Y, noise=0, weights=prior.ravel()).weights
    for labelled in (series[::-1], series.sample(frac=1, random_state=0).to_frame("weight")):
        np.testing.assert_allclose(
            mee.reweight(FRAME, Y, noise=0, weights=labelled).weights, expected
        )
    stacked = CUBE.stack(sample=("draw", "chain"))
    for labelled in (weights, weights.stack(row=("chain", "draw")), weights.to_series()):
        found = mee.reweight(stacked, Y, noise=0, weights=labelled).weights
        np.testing.assert_allclose(found.reshape(100, 4).T.ravel(), expected)
    with pytest.raises(mee.ModelError, match="need not be labels"):
        mee.reweight(pd.DataFrame(ROWS), Y, noise=0, weights=pd.Series(prior.ravel())[::-1])
    with pytest.raises(mee.ModelError, match="could be by chain and draw"):
        mee.reweight(CUBE[:, :4].transpose("draw", ...), Y, noise=1, weights=prior[:, :4])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"predictions": FRAME.assign(b=np.nan)}, "column 'b' is NaN or infinite in 400 of"),
        ({"predictions": FRAME.astype("Int64").replace({"c": {8: pd.NA}})}, "column 'c' is NaN"),
        ({"predictions": np.ma.masked_equal(ROWS, 8)}, "column 0 is NaN"),
        ({"predictions": list(np.ma.masked_equal(ROWS, 8))}, "column 0 is NaN"),
        ({"predictions": pl.DataFrame(COLUMNS | {"b": [None, True] * 200})}, "column 'b' is NaN"),
        ({"predictions": pa.table(COLUMNS | {"b": [None, 1] * 200})}, "column 'b' is NaN"),
        ({"predictions": [FRAME.iloc[0], FRAME.iloc[1, ::-1]]}, "not in the order"),
        ({"observed": pd.Series(Y, ["A", "B", "C"])}, "no entry for 'a'"),
        ({"observed": pd.Series([*Y, 1], [*NAMES, "d"])}, "one for each column"),
        ({"weights": da.ma.masked_equal(da.arange(400), 3)}, "finite"),
        ({"predictions": FRAME.assign(b="x")}, "real numbers"),
        ({"predictions": ROWS.T}, "draws as rows"),
        ({"predictions": ROWS[:0]}, "have shape"),
        ({"predictions": CUBE.to_numpy()}, "dims chain and draw"),
        ({"predictions": CUBE.to_dataset(name="mu")}, "one variable"),
        ({"predictions": np.zeros((1, 20_001))}, "the limit is 20,000"),
        ({"observed": {"a": 4, "b": 4, "d": 4}}, "name 'd'"),
        ({"observed": pd.Series(Y, ["a", "b", "d"])}, "no entry for 'c'"),
        ({"observed": [4, np.inf, 4]}, "column 'b' is infinite"),
        ({"observed": [np.nan] * 3}, "Every observation"),
        ({"noise": [0, -1, 0]}, "negative.*column 'b'"),
        ({"noise": "auto"}, "half-width"),
        ({"noise": pm.StudentT.dist(3)}, "cannot be tilted"),
        ({"weights": np.ones(399)}, "one for each of the 400"),
        ({"weights": np.zeros(400)}, "not all zero"),
        ({"weights": -np.arange(400)}, "non-negative"),
        ({"tol": 0}, "`tol`"),
    ],
)
def test_bad_input_is_refused_by_its_cause(change, message):
    with pytest.raises(mee.ModelError, match=message):
        mee.reweight(**{"predictions": FRAME, "observed": Y, "noise": 0} | change)


def test_weights_of_new_draws():
    result = mee.reweight(FRAME, Y, noise=0)
    np.testing.assert_allclose(result.weights_of(FRAME), result.weights)
    new = pd.DataFrame(np.random.default_rng(2).uniform(0, 8, (50, 3)), columns=NAMES)
    prior = np.arange(1, 51)
    expected = special.softmax(np.log(prior) - new.to_numpy() @ result.multipliers)
    np.testing.assert_allclose(result.weights_of(new[["c", "a", "b"]], prior), expected)
    arrow = pa.table(new[["b", "c", "a"]].to_dict("list"))
    np.testing.assert_allclose(result.weights_of(arrow, pl.Series(prior)), expected)
    with pytest.raises(mee.ModelError, match="2 columns, not 3"):
        result.weights_of(new[["a", "b"]])
    with pytest.raises(mee.ModelError, match="column 'a' is NaN"):
        result.weights_of(new.assign(a=np.nan))


def test_resample_keeps_the_groups_of_a_draw_together():
    number = np.arange(400).reshape(4, 100)
    tree = az.from_dict(
        {
            "posterior": {"mu": CUBE.to_numpy(), "number": number},
            "log_likelihood": {"y": -number},
            "prior": {"number": number},
            "observed_data": {"y": Y},
        },
        dims={"mu": ["site"]},
        coords={"site": NAMES},
    )
    result = mee.reweight(tree.posterior["mu"], Y, noise=0)
    new = result.resample(tree, 1000, random_seed=1)
    picked = new.posterior["number"].to_numpy()
    assert np.abs(np.bincount(picked.ravel(), minlength=400) - 4000 * result.weights).max() <= 1
    np.testing.assert_array_equal(new.posterior["mu"], ROWS[picked])
    np.testing.assert_array_equal(new.log_likelihood["y"], -picked)
    np.testing.assert_array_equal(tree.posterior["number"], number)
    assert new.prior.equals(tree.prior)
    assert new.observed_data.equals(tree.observed_data)
    assert new.equals(result.resample(tree, 1000, random_seed=1))
    summary = az.summary(new, var_names="mu", kind="stats", round_to=4)
    np.testing.assert_allclose(summary["mean"].astype(float), Y, atol=0.03)
    with pytest.raises(mee.ModelError, match="4 chains of 50 draws"):
        result.resample(tree.isel(draw=slice(50), missing_dims="ignore"))


MEASURED = pd.DataFrame({"value": Y, "sigma": [0.01, 0.1, 3]}, NAMES).iloc[[2, 0, 1]]


@pytest.mark.parametrize(
    ("observed", "noise"),
    [
        (MEASURED["value"], pm.Normal.dist(0, MEASURED["sigma"])),
        (MEASURED["value"].to_dict(), MEASURED["sigma"].tolist()),
        (MEASURED["value"], [0, (0, np.inf), pm.Normal.dist()]),
        (MEASURED["value"], (-MEASURED["sigma"], MEASURED["sigma"].to_numpy())),
        (MEASURED["value"].to_numpy(), MEASURED["sigma"]),
    ],
)
def test_labels_that_move_are_refused_beside_bare_entries(observed, noise):
    with pytest.raises(mee.ModelError, match="either order"):
        mee.reweight(FRAME, observed, noise=noise)


def test_each_column_keeps_its_own_sigma():
    """Under Normal noise the balance is mean − observed = σ² λ."""
    value, sigma = MEASURED["value"], MEASURED["sigma"]
    ordered = MEASURED.loc[FRAME.columns]
    for table, observed, noise in [
        (FRAME, value, sigma.map(lambda s: pm.Normal.dist(0, s))),
        (FRAME, ordered["value"], pm.Normal.dist(0, ordered["sigma"])),
        (FRAME, Y, {name: pm.Normal.dist(0, s) for name, s in sigma.items()}),
        (ROWS, ordered["value"], sigma.map(lambda s: pm.Normal.dist(0, s))),
    ]:
        result = mee.reweight(table, observed, noise=noise)
        np.testing.assert_allclose(
            result.fitted - Y, ordered["sigma"] ** 2 * result.multipliers, 1e-6
        )
    same = mee.reweight(FRAME, value, noise=pm.Normal.dist(0, [0.1] * 3))
    np.testing.assert_allclose(same.fitted - Y, 0.01 * same.multipliers)


def test_columns_along_two_dims():
    coords = {"site": ["p", "q"], "year": [2001, 2002]}
    draws = np.random.default_rng(3).normal(size=(500, 2, 2))
    cube = xr.DataArray(draws, coords, ("sample", "site", "year"))
    target = xr.DataArray([[0.1, 0.2], [0.3, 0.4]], coords)
    turned = target.T[::-1, ::-1]
    frame = turned.to_pandas().rename_axis(index=None, columns=None)
    for observed in (target.values, turned, turned.to_series(), frame):
        result = mee.reweight(cube, observed, noise=0)
        np.testing.assert_allclose(result.fitted, [0.1, 0.2, 0.3, 0.4])
    np.testing.assert_allclose(
        result.weights_of(cube.transpose(..., "site")[:, ::-1]), result.weights
    )


def numbered_tree():
    k = np.random.default_rng(0).normal(size=(4, 400))
    return az.from_dict({"posterior": {"k": k}, "posterior_predictive": {"y": 2 * k}})


ORDER = np.random.default_rng(1).permutation(1600)
LAYOUTS = {
    "transposed": lambda k: k.T,
    "stacked": lambda k: k.stack(sample=("draw", "chain")),
    "stacked last": lambda k: k.expand_dims("one").stack(rows=("draw", "chain")),
    "shuffled": lambda k: k.stack(sample=("chain", "draw"))[ORDER],
    "no index": lambda k: k.stack(sample=("chain", "draw"))[ORDER].reset_index("sample"),
    "reversed": lambda k: k[::-1, ::-1],
    "sliced": lambda k: k[1:, 100:],
    "thinned": lambda k: k[:, ::3],
    "one chain": lambda k: k.sel(chain=2),
    "series": lambda k: k.T.to_series().iloc[ORDER],
    "row numbers": lambda k: pd.Series(k.values.ravel()).iloc[ORDER],
    "flat": lambda k: k.values.ravel(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("stored", ["plain", "transposed", "stacked", "reversed"])
def test_resample_finds_each_draw_by_its_labels(layout, stored):
    tree = numbered_tree()
    result = mee.reweight(LAYOUTS[layout](tree.posterior["k"]), 0.5, noise=0)
    if stored != "plain":
        tree["posterior_predictive"] = LAYOUTS[stored](tree.posterior_predictive["y"]).to_dataset()
    new = result.resample(tree, 2000, random_seed=1)
    assert new.posterior["k"].mean() == pytest.approx(0.5, abs=0.01)
    np.testing.assert_array_equal(new.posterior_predictive["y"], 2 * new.posterior["k"])


def test_resample_refuses_draws_that_it_cannot_find():
    tree = numbered_tree()
    k = tree.posterior["k"]
    for predictions, message in [
        (k.assign_coords(draw=k["draw"] + 1), "lacks chain 0, draw 400"),
        (k[:, ::2].drop_vars("draw"), "no coords say which"),
        (k.values[0], "400 rows"),
    ]:
        with pytest.raises(mee.ModelError, match=message):
            mee.reweight(predictions, 0.5, noise=0).resample(tree)
    tree["posterior_predictive"] = tree.posterior_predictive.to_dataset().thin(draw=2)
    with pytest.raises(mee.ModelError, match=r"posterior_predictive group.*drop_nodes"):
        mee.reweight(k, 0.5, noise=0).resample(tree)
    new = mee.reweight(k[:, ::2], 0.5, noise=0).resample(tree)
    np.testing.assert_array_equal(new.posterior_predictive["y"], 2 * new.posterior["k"])


def test_edits_of_what_went_in_or_came_out_do_not_reach_the_result():
    tree = numbered_tree()
    rows, prior = tree.posterior["k"].values.reshape(-1, 1).copy(), np.linspace(1, 2, 1600)
    edited, kept = (mee.reweight(x, 0.5, noise=0, weights=prior) for x in (rows, rows.copy()))
    for array in (rows, prior, edited.weights, edited.multipliers, edited.fitted):
        array[::2] = 50
    assert repr(edited) == repr(kept)
    np.testing.assert_array_equal(edited.column_ess, kept.column_ess)
    np.testing.assert_array_equal(edited.weights_of([0, 1]), kept.weights_of([0, 1]))
    assert edited.resample(tree, random_seed=1).equals(kept.resample(tree, random_seed=1))


def test_years_pair_with_a_header_of_text():
    table = pl.DataFrame(ROWS, schema=["2003", "2001", "2002"])
    observed = pd.Series(Y, [2003, 2001, 2002]).sort_index()
    np.testing.assert_allclose(mee.reweight(table, observed, noise=0).fitted, Y)
