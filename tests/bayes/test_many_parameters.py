import numpy as np
import pymc as pm
import pytensor
import pytest
from scipy import stats
from scipy.special import softmax

import pymc_mee as mee

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _no_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def posterior(model, draws=500):
    options = {"chains": 1, "tune": 20, "quiet": True, "progressbar": False, "random_seed": 1}
    return mee.sample_bayes(draws, model=model, **options)["posterior"].isel(chain=0)


def test_a_thin_oblique_box_is_filled_evenly():
    design = np.random.default_rng(0).normal(size=(8, 8)) * np.logspace(-2, 2, 8)
    widths = np.logspace(-6, 0, 8)
    with pm.Model() as model:
        beta = pm.Uniform("beta", -1e5, 1e5, shape=8)
        mee.Balance("y", design @ beta, noise=widths, observed=np.ones(8))
    residuals = (posterior(model)["beta"].values @ design.T - 1) / widths
    for column in residuals.T:
        assert stats.kstest(column, stats.uniform(-1, 2).cdf).statistic < 0.1


def test_a_prior_shapes_the_density_between_the_walls():
    with pm.Model() as model:
        beta = pm.HalfNormal("beta", 1, shape=7)
        mee.Balance("y", beta, noise=1.0, observed=[0.5] * 3 + [2.0] * 3 + [np.nan])
    draws = posterior(model)["beta"].values
    for entries, ends in ((slice(3), (0, 1.5)), (slice(3, 6), (1, 3)), (6, (0, np.inf))):
        assert stats.kstest(draws[:, entries].ravel(), stats.truncnorm(*ends).cdf).statistic < 0.1


def test_an_empty_polytope_names_the_rows_in_conflict():
    design = np.vstack([np.eye(7), np.eye(7)[2] + np.eye(7)[4]])
    with pm.Model() as model:
        beta = pm.Uniform("beta", -5, 5, shape=7)
        mee.Balance("y", design @ beta, noise=0.1, observed=[0.0] * 7 + [0.31])
    with pytest.raises(mee.InfeasibleError, match="No single value") as caught:
        posterior(model)
    assert set(caught.value.observations) == {"y[2]", "y[4]", "y[7]"}


def test_correlated_points_under_a_smooth_likelihood():
    grid, x = np.linspace(-2, 2, 21), np.array([0.9, 1.0, 1.1])
    with pm.Model() as model:
        pm.Normal("y", mee.Points("a", grid) + mee.Points("b", grid) * x, 0.05, observed=x)
    curves = grid[:, None, None] + grid[:, None] * x
    exact = softmax(stats.norm.logpdf(curves, x, 0.05).sum(-1)).sum(1)
    found = np.bincount(np.searchsorted(grid, posterior(model, 200)["a"]), minlength=21) / 200
    assert np.abs(np.cumsum(found - exact)).max() < 0.12


def test_bounds_that_only_a_transform_sets_are_kept():
    with pm.Model() as model:
        a = pm.Normal("a", transform=pm.distributions.transforms.Interval(0, 1), initval=0.5)
        mee.Balance("y", a, noise=5, observed=0.0)
    draws = posterior(model, 50)["a"]
    assert 0 < draws.min() < draws.max() < 1
