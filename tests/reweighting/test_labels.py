"""Inputs as users hold them, and what the result does with new draws and trees."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from scipy import special

import pymc_mee as mee

ROWS = np.random.default_rng(0).integers(0, 9, (400, 3)).astype(float)
Y = np.array([4.5, 3.6, 4.2])
NAMES = ["a", "b", "c"]
FRAME = pd.DataFrame(ROWS, columns=NAMES, index=np.arange(400)[::-1] * 2)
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


@pytest.mark.parametrize("predictions", [FRAME, CUBE], ids=["frame", "array"])
@pytest.mark.parametrize(
    "labelled", [dict, pd.Series, lambda values: pd.Series(values).rename_axis("site").to_xarray()]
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
    with pytest.raises(mee.ModelError, match="not in the order"):
        mee.reweight(FRAME, Y, noise=0, weights=pd.Series(1.0, FRAME.index[::-1]))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"predictions": FRAME.assign(b=np.nan)}, "column 'b' is NaN or infinite in 400 of"),
        ({"predictions": FRAME.astype("Int64").replace({"c": {8: pd.NA}})}, "column 'c' is NaN"),
        ({"predictions": np.ma.masked_equal(ROWS, 8)}, "column 0 is NaN"),
        ({"predictions": FRAME.assign(b="x")}, "real numbers"),
        ({"predictions": ROWS.T}, "draws as rows"),
        ({"predictions": ROWS[:0]}, "have shape"),
        ({"predictions": CUBE.to_numpy()}, "dims chain and draw"),
        ({"predictions": CUBE.to_dataset(name="mu")}, "one variable"),
        ({"predictions": np.zeros((1, 20_001))}, "the limit is 20,000"),
        ({"observed": {"a": 4, "b": 4, "d": 4}}, "differ at 'c'"),
        ({"observed": pd.Series(Y, ["a", "b", "d"])}, "no entry for column 'c'"),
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
