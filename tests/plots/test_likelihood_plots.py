"""Counts and instruments in the plots: on the scale of the data, or refused."""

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
