import numpy as np
import pymc as pm
import pytest

import pymc_mee as mee


def fit_of(series):
    with pm.Model():
        rho, first = pm.Normal("rho", 0, 10, shape=1), pm.Normal.dist(0, 10)
        pm.AR("y", rho, init_dist=first, observed=pm.Data("series", series))
        return mee.fit()


def test_the_sensitivity_to_a_series_counts_its_lags():
    series, step = np.random.default_rng(0).normal(size=20), 1e-6 * (np.arange(20) == 7)
    fit = fit_of(series)
    expected = (fit_of(series + step).mean["rho"] - fit.mean["rho"]).item() / 1e-6
    found = fit.sensitivity("series").mean["series"]["rho"].values[0, 7]
    assert found == pytest.approx(expected, rel=1e-4)
    with pytest.raises(mee.ModelError, match="also its lags"):
        fit.sensitivity()
