"""The estimate in the plots, a panel for each output, and users' data and text."""

import io
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import xarray as xr
from arviz_base.labels import DimCoordLabeller
from scipy import optimize

import pymc_mee as mee
from pymc_mee._utils.errors import TimeLimitError

RNG = np.random.default_rng(0)
T = np.linspace(0, 5, 12)
TWO_RATES = (np.exp(-0.3 * T) + np.exp(-3 * T)) / 2
SPECIES = ["lynx", "hare", "$fox_$"]
COUNTS = np.outer(T, [1, 2, 3]) + RNG.normal(0, 0.1, (12, 3))
NAMES = [f"n{at}" for at in range(12)]
BY_ROW = [mee.plot_predictions, mee.plot_noise, mee.plot_multipliers]


@pytest.fixture(scope="module")
def wrong():
    with pm.Model(coords={"name": NAMES}):
        curve = pm.math.exp(-pm.Uniform("rate", 0, 5) * pm.Data("t", T, dims="name"))
        pm.Normal("y", curve, 0.01, observed=TWO_RATES, dims="name")
        return mee.fit(random_seed=1)


def lines(dims=("time", "species"), transposed=False):
    with pm.Model(coords=dict(zip(dims, [T, SPECIES], strict=True)) if dims else None):
        slope = pm.Normal("slope", 0, 10, shape=3, dims=dims and dims[1])
        mu = pm.Data("t", T, dims=dims and dims[0])[:, None] * slope
        if transposed:
            pm.Normal("y", mu.T, 0.1, observed=COUNTS.T, dims=dims and dims[::-1])
        else:
            pm.Normal("y", mu, 0.1, observed=COUNTS, dims=dims)
        return mee.fit(random_seed=1)


@pytest.fixture(scope="module")
def matrix():
    return lines()


def drawn(collection, visual, series, name="y", **at):
    return collection.viz[visual][name].sel(series=series, **at).item()


def series_of(collection):
    return list(collection.data["series"].values)


def titles(collection):
    return [x["string"] for x in collection.viz["title"]["y"].values.ravel()]


def test_a_wrong_curve_shows_under_the_defaults(wrong):
    [rate], _ = optimize.curve_fit(lambda t, k: np.exp(-k * t), T, TWO_RATES)
    best = np.exp(-rate * T)
    bands, noise = (plot(wrong, backend="none") for plot in BY_ROW[:2])
    np.testing.assert_allclose(drawn(bands, "curve", "estimate's curve")["y"], best, atol=2e-3)
    np.testing.assert_allclose(drawn(bands, "mean", "MEE ensemble, 90%")["y"], TWO_RATES, atol=0.02)
    residuals = drawn(noise, "residual", "estimate's residual")["y"]
    np.testing.assert_allclose(residuals, TWO_RATES - best, atol=2e-3)
    assert (
        np.abs(residuals).max() > 0.1 > 10 * np.abs(drawn(noise, "mean", "mean of Q*")["y"]).max()
    )
    chi2 = wrong.goodness_of_fit().loc["y", "chi2_estimate"]
    assert titles(bands) == titles(noise) == [f"y: no single curve fits, χ²/r = {chi2:.1f}"]


def test_only_the_output_that_is_missed_is_blamed():
    with pm.Model(coords={"time": T, "species": SPECIES}):
        mu = T[:, None] * pm.Normal("slope", 0, 10, dims="species")
        bent = COUNTS + np.outer(np.sin(2 * T), [0, 1, 0])
        pm.Normal("y", mu, 0.1, observed=bent, dims=("time", "species"))
        found = titles(mee.plot_noise(mee.fit(), backend="none"))
    assert ["no single curve" in title for title in found] == [False, True, False]


def test_the_estimate_has_its_own_density_band_and_path(matrix):
    row, at = matrix.summary().loc["slope[hare]"], {"species": "hare"}
    options = {"of": "estimate", "backend": "none"}
    curve = drawn(mee.plot_densities(matrix, **options), "dist", "MEE estimate", "slope", **at)
    spread = np.sqrt(np.average((curve["x"] - row.estimate) ** 2, weights=curve["y"]))
    assert spread == pytest.approx(row.stderr, rel=0.1)
    band = drawn(mee.plot_predictions(matrix, **options), "band", "MEE estimate, 90%", **at)
    half_width = 1.645 * np.hypot(0.1, row.stderr * T)
    np.testing.assert_allclose(band["y_top"] - band["y_bottom"], 2 * half_width, rtol=0.1)
    path = drawn(mee.plot_noise_path(matrix, [1, 2], **options), "band", "estimate", "slope", **at)
    np.testing.assert_allclose([path["y_bottom"][0], path["y_top"][0]], [row.lower, row.upper])
    assert series_of(mee.plot_noise(matrix, **options)) == ["reference, 99%", "estimate's residual"]


@pytest.mark.parametrize("plot", [*BY_ROW[:2], mee.plot_densities, mee.plot_noise_path])
@pytest.mark.parametrize("of", ["posterior", [], None])
def test_an_unknown_answer_is_refused(matrix, plot, of):
    with pytest.raises(mee.ModelError, match="`of` must be"):
        plot(matrix, of=of)


def test_trees_are_labelled_by_what_they_hold(wrong):
    sharp, wide = (wrong.sample(50, of=of, random_seed=1) for of in ("estimate", "ensemble"))
    assert series_of(mee.plot_densities(wrong, sharp, backend="none"))[-1] == "MEE estimate"
    assert series_of(mee.plot_predictions(wrong, sharp, backend="none"))[:-2] == [
        "MEE estimate, 90%"
    ]
    both = ["MEE ensemble, 90%", "MEE estimate, 90%"]
    assert series_of(mee.plot_predictions(wrong, [sharp, wide], backend="none"))[:-2] == both
    assert series_of(mee.plot_predictions(wrong, wide, of="estimate", backend="none"))[:-2] == both


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("dims", [("time", "species"), ("time", "series"), None])
def test_each_output_has_a_panel(dims, transposed):
    collection = mee.plot_predictions(lines(dims, transposed), backend="none")
    found = collection.viz["observed"]["y"].sel(series="observed").values
    np.testing.assert_allclose([x["x"] for x in found], [T] * 3)
    np.testing.assert_allclose([x["y"] for x in found], COUNTS.T)


@pytest.mark.parametrize("plot", BY_ROW)
def test_outputs_follow_x_and_coords_and_share_a_panel_past_the_limit(matrix, plot):
    assert titles(plot(matrix, backend="none")) == [f"y[{name}]" for name in SPECIES]
    assert titles(plot(matrix, coords={"species": "hare"}, backend="none")) == ["y[hare]"]
    assert len(titles(plot(matrix, x="species", coords={"time": T[:2]}, backend="none"))) == 2
    with az.rc_context({"plot.max_subplots": 2}):
        assert titles(plot(matrix, backend="none")) == ["y"]


def test_draws_pair_with_panels_by_label(matrix):
    draws = matrix.sample(200, of="estimate", random_seed=1)
    turned = draws.isel(species=[2, 0, 1])
    for plot, visual, name in (mee.plot_densities, "dist", "slope"), (BY_ROW[0], "mean", "y"):
        found = [plot(matrix, {"mine": tree}, backend="none") for tree in (draws, turned)]
        [series] = [x for x in series_of(found[0]) if x.startswith("mine")]
        np.testing.assert_allclose(
            *(drawn(x, visual, series, name, species="hare")["y"] for x in found)
        )


def test_an_output_that_is_only_predicted_gets_a_panel():
    with pm.Model(coords={"time": T, "site": ["a", "b"]}):
        mu = T[:, None] * pm.Normal("k", 0, 10) * pm.Data("dose", [1.0, 2.0], dims="site")
        pm.Normal("y", mu, 0.1, observed=COUNTS[:, :2], dims=("time", "site"))
        fit = mee.fit()
    new = fit.predict({"dose": [3.0]}, coords={"site": ["c"]}, of="estimate", random_seed=1)
    collection = mee.plot_predictions(fit, new, backend="matplotlib")
    x, y = drawn(collection, "mean", "MEE estimate, 90%", site="c").get_data()
    np.testing.assert_allclose([x, y], [T, 3 * T], atol=0.1)


@pytest.mark.parametrize(
    "x",
    [
        pd.Series(T, NAMES)[::-1],
        pd.Series(T, NAMES, dtype="Float64").to_frame()[::-1],
        xr.DataArray(T, {"name": NAMES})[::-1],
        pl.Series(T),
        {"y": list(T)},
        pd.to_timedelta(T, "h"),
    ],
)
def test_x_pairs_by_label_in_any_container(wrong, x):
    coords = {"name": pl.Series(NAMES[3:6])}
    found = drawn(
        mee.plot_predictions(wrong, x=x, coords=coords, backend="none"), "observed", "observed"
    )
    np.testing.assert_allclose([found["x"], found["y"]], [T[3:6], TWO_RATES[3:6]])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"x": pd.Series(T[1:], NAMES[1:])}, "no entry for 'n0'"),
        ({"x": T[1:]}, "`x` has shape"),
        ({"x": {"z": T}}, "not an observed variable"),
        ({"coords": {"name": ["n99"]}}, "lacks some of the labels"),
        ({"coords": ["n0"]}, "must map names"),
    ],
)
def test_bad_places_are_refused(wrong, options, message):
    with pytest.raises(mee.ModelError, match=message):
        mee.plot_noise(wrong, **options)


def test_text_stays_text_in_legends_and_under_a_labeller(matrix):
    trees = {"_$\\oops$": matrix.sample(20)}
    collection = mee.plot_predictions(matrix, trees, labeller=DimCoordLabeller())
    figure = collection.viz["figure"].item()
    figure.savefig(io.BytesIO(), dpi=20)
    assert figure.legends[0].get_texts()[0].get_text() == r"_\$\oops\$, 90%"
    assert figure.axes[2].get_title() == r"y[species: \$fox_\$]"


def test_the_noise_path_keeps_to_the_time_limit(wrong):
    hurried = mee.Fit(replace(wrong._estimation, time_limit=1e-9))
    with pytest.raises(TimeLimitError):
        mee.plot_noise_path(hurried, [0.5])


def test_the_estimate_of_a_scale_has_a_density():
    with pm.Model():
        pm.Normal("y", pm.Normal("level"), pm.HalfNormal("sigma"), observed=RNG.normal(size=200))
        fit = mee.fit()
    collection = mee.plot_densities(fit, var_names="sigma", of="estimate", backend="none")
    curve, sigma = drawn(collection, "dist", "MEE estimate", "sigma"), float(fit.scales["sigma"])
    spread = np.sqrt(np.average((curve["x"] - sigma) ** 2, weights=curve["y"]))
    assert spread == pytest.approx(sigma / np.sqrt(2 * 200), rel=0.15)
