import io

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_mee as mee

RNG = np.random.default_rng(0)
X = np.linspace(0, 2, 8)
Y = 1 + 0.5 * X + RNG.uniform(-0.1, 0.1, 8)
PLOTS = [
    mee.plot_densities,
    mee.plot_multipliers,
    mee.plot_noise,
    mee.plot_noise_path,
    mee.plot_predictions,
]


@pytest.fixture(scope="module")
def line():
    with pm.Model():
        mu = pm.Uniform("a", 0, 5) + pm.Uniform("b", -2, 2) * pm.Data("time", X)
        mee.Balance("y", mu, noise=0.15, observed=Y)
        return mee.fit(random_seed=1)


@pytest.fixture(scope="module")
def mixed():
    coords = {"city": ["$\\oops$", "<b>", "Oslo"], "day": pd.date_range("2020-01-01", periods=2)}
    with pm.Model(coords=coords):
        level, die = pm.Normal("$_$", dims="city"), mee.Points("die", [1, 2, 3, 4, 5, 6])
        pm.Normal("z", level[:, None], 1, observed=RNG.normal(size=(3, 2)), dims=("city", "day"))
        mee.Balance("w", level[0], noise=1, observed=[0.5, np.nan], dims="day")
        mee.Balance("face", die, noise=0, observed=4.5)
        return mee.fit(random_seed=1)


def drawn(collection, visual, name, series):
    return collection.viz[visual][name].sel(series=series).item()


@pytest.mark.parametrize("plot", PLOTS)
def test_every_panel_is_labelled_and_text_stays_text(mixed, plot):
    collection = plot(mixed, backend="matplotlib")
    assert isinstance(collection, az.PlotCollection)
    figure = collection.viz["figure"].item()
    figure.savefig(io.BytesIO(), dpi=30)
    assert all(x.get_title() and x.get_xlabel() and x.get_ylabel() for x in figure.axes if x.axison)
    assert figure.legends or plot is mee.plot_multipliers


@pytest.mark.parametrize("plot", PLOTS)
def test_no_backend_is_needed_and_a_datatree_is_refused(line, plot):
    assert "title" in plot(line, backend="none").viz.children
    assert "title" not in plot(line, backend="none", visuals={"title": False}).viz.children
    with pytest.raises(mee.ModelError, match="takes a Fit"):
        plot(line.sample(2))
    with pytest.raises(mee.ModelError, match="unknown name 'q'"):
        plot(line, var_names="q")


def test_densities_have_the_right_means(line):
    bayes = az.from_dict({"posterior": {"a": RNG.normal(3, 0.01, (2, 500))}})
    collection = mee.plot_densities(line, bayes, var_names="a", backend="none")
    for series, mean in {"prior": 2.5, "MEE ensemble": float(line.mean["a"]), "Bayes": 3}.items():
        curve = drawn(collection, "dist", "a", series)
        assert np.average(curve["x"], weights=curve["y"]) == pytest.approx(mean, abs=0.03)
    assert "÷" in collection.viz["ylabel"]["a"].item()["string"]


def test_noise_and_multipliers_show_the_fit(line):
    means = drawn(mee.plot_noise(line, backend="none"), "mean", "y", "mean of Q*")
    np.testing.assert_allclose([means["x"], means["y"]], [X, Y - line.fitted["y"]], atol=1e-7)
    collection = mee.plot_multipliers(line, x=-X, coords={"y_dim_0": [1, 2]}, backend="none")
    found = drawn(collection, "point", "y", "λ")
    np.testing.assert_allclose([found["x"], found["y"]], [-X[1:3], line.multipliers["y"][1:3]])


def test_a_forecast_band_lies_at_its_own_inputs(line):
    forecast = line.predict({"time": [5.0, 3.0]}, random_seed=1)
    collection = mee.plot_predictions(line, forecast, ci_prob=0.5, backend="none")
    band = drawn(collection, "band", "y", "MEE ensemble, 50%")
    quartiles = np.quantile(forecast["predictions"]["y"][..., ::-1], [0.25, 0.75], axis=(0, 1))
    np.testing.assert_allclose([band["x"], band["y_bottom"], band["y_top"]], [[3, 5], *quartiles])


def test_the_noise_path_agrees_with_a_fit_at_that_noise(line):
    path = drawn(mee.plot_noise_path(line, [0.01, 1, 10], backend="none"), "line", "b", "estimate")
    with pm.Model():
        mee.Balance("y", pm.Uniform("a", 0, 5) + pm.Uniform("b", -2, 2) * X, noise=1.5, observed=Y)
        expected = [float(result.estimate["b"]) for result in (line, mee.fit())]
    np.testing.assert_allclose([path["x"], path["y"]], [[0, 1], expected], atol=1e-6)


def test_asymptotics(line):
    result = mee.asymptotics(line)
    found = drawn(mee.plot_asymptotics(result, backend="none"), "line", "mean_norm", "MEE")
    np.testing.assert_allclose(10 ** found["y"], result["mean_norm"])
    collection = mee.plot_asymptotics(result, var_names="estimate", backend="none")
    assert collection.viz["plot"]["estimate"].size == 2


def test_drawing_on_the_panels_of_another_plot(line):
    base = az.plot_dist(line.sample(100), backend="matplotlib")
    before = len(base.get_target("a", {}).lines)
    mee.plot_densities(line, plot_collection=base)
    assert len(base.get_target("a", {}).lines) == before + 2


def test_the_cap_on_panels(mixed):
    with az.rc_context({"plot.max_subplots": 2}):
        with pytest.raises(mee.ModelError, match="4 panels, and the limit is 2"):
            mee.plot_densities(mixed)
        collection = mee.plot_densities(mixed, coords={"city": "Oslo"}, backend="none")
    assert collection.viz["plot"]["$_$"].size == 1


def test_the_legend_shows_observations_as_points(line):
    keys = mee.plot_predictions(line).viz["legend"]["series"].item().get_lines()
    assert [(x.get_linestyle(), x.get_marker()) for x in keys] == [
        ("-", "None"),
        ("--", "None"),
        ("None", "o"),
    ]
