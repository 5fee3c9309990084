import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee

SERIES = np.random.default_rng(0).normal(size=20)


def fit_of(order):
    with pm.Model():
        rho, first = pm.Normal("rho", 0, 10, shape=order), pm.Normal.dist(0, 10)
        pm.AR("y", rho, init_dist=first, observed=pm.Data("series", SERIES))
        return mee.fit()


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("length", [5, 30])
def test_a_new_series_of_any_length_is_forecast_from_its_lags(order, length):
    fit, new = fit_of(order), np.arange(1.0, length + 1)
    expected = np.convolve(new[:-1], fit.estimate["rho"].values, "valid")
    found = fit.summary("y", data={"series": new})["estimate"].to_numpy()
    np.testing.assert_allclose(found[order:], expected)
