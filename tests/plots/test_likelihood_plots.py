"""Counts, choices and instruments in the plots, on the scale of the data."""

import numpy as np
import pymc as pm
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import pymc_mee as mee

X = np.linspace(0, 2, 30)
Y = np.random.default_rng(0).poisson(np.exp(1 + X))


def heights(collection, visual, series):
    artist = collection.viz[visual]["y"].sel(series=series).item()
    return artist.get_offsets()[:, 1] if hasattr(artist, "get_offsets") else artist.get_ydata()


def every(collection, visual):
    drawn = collection.viz[visual]["y"].dropna("series")
    return heights(collection, visual, drawn["series"].values[-1])


def line():
    return pm.Normal("a", 0, 300) + pm.Normal("b", 0, 300) * pm.Data("x", X)


def test_counts_show_their_means_and_deviance_residuals():
    expected = sm.GLM(Y, sm.add_constant(X), sm.families.Poisson()).fit()
    with pm.Model():
        pm.Poisson("y", pm.math.exp(line()), observed=Y)
        fit = mee.fit()
    assert_allclose(
        every(mee.plot_predictions(fit, of="estimate"), "curve"), expected.mu, rtol=1e-5
    )
    assert_allclose(every(mee.plot_noise(fit), "residual"), expected.resid_deviance, atol=1e-4)
    with pytest.raises(mee.ModelError, match="mean plus noise"):
        mee.plot_noise_path(fit)


def test_instruments_show_a_curve_and_a_multiplier_for_each_observation():
    with pm.Model():
        mee.Balance("y", line(), noise=9, observed=Y, instruments=np.vander(X, 3))
        fit = mee.fit()
    assert_allclose(every(mee.plot_predictions(fit, of="estimate"), "curve"), fit.fitted["y"])
    assert_allclose(every(mee.plot_multipliers(fit), "point"), fit.multipliers["y"])
    assert_allclose(every(mee.plot_noise(fit), "residual"), Y - fit.fitted["y"])


def of_class(collection, visual, at):
    artists = collection.viz[visual]["choice"].isel(choice_dim_1=at).dropna("series")
    artist = artists.values[-1]
    return artist.get_offsets().T if hasattr(artist, "get_offsets") else artist.get_data()


def test_a_choice_shows_each_class_beside_other_variables():
    chosen = np.random.default_rng(1).integers(3, size=len(X))
    expected = sm.MNLogit(chosen, sm.add_constant(X)).fit(disp=False)
    with pm.Model():
        x = pm.Data("x", X)
        a, b = (pm.math.concatenate([[0], pm.Normal(k, 0, 300, shape=2)]) for k in "cd")
        pm.Categorical("choice", logit_p=a + b * x[:, None], observed=chosen)
        pm.Normal("y", pm.Normal("level", 0, 300), 5, observed=Y)
        fit = mee.fit()
    shares, is_last = expected.predict()[:, 2], chosen == 2
    predictions = mee.plot_predictions(fit, of="estimate")
    assert_allclose(of_class(predictions, "curve", 2), [X, shares], atol=1e-4)
    assert_allclose(of_class(predictions, "mean", 2)[1], shares, atol=0.1)
    assert_allclose(of_class(mee.plot_multipliers(fit), "point", 2)[1], shares - is_last, atol=1e-4)
    noise = mee.plot_noise(fit)
    deviance = sum(np.sum(of_class(noise, "residual", at)[1] ** 2) for at in range(3))
    assert_allclose(deviance, -2 * expected.llf)
    assert_allclose(every(noise, "mean"), Y - Y.mean(), atol=1e-3)
