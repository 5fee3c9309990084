"""The log score of counts and classes, against closed forms."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from numpy.testing import assert_allclose
from scipy import stats

import pymc_mee as mee

FOLDS = np.arange(60) % 2


def test_the_log_score_of_counts_is_that_of_the_conjugate_forecast():
    y = np.random.default_rng(0).poisson(4, 60)
    with pm.Model() as model:
        pm.Poisson("y", pm.Gamma("rate", 2, 0.1), observed=y)
        fit = mee.fit()
    draws = np.random.default_rng(1).gamma(2 + y.sum(), 1 / 60.1, (2, 500))
    posterior = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"rate": (("chain", "draw"), draws)})}
    )
    table = mee.compare(
        {"MEE": fit, "Bayes": (posterior, model)},
        of="estimate",
        folds=FOLDS,
        random_seed=0,
        progressbar=False,
    )
    others = np.bincount(FOLDS, y)[1 - FOLDS]
    expected = -stats.nbinom.logpmf(y, 2 + others, 30.1 / 31.1).mean()
    assert_allclose(table["log_score"], expected, rtol=0.01)
    assert_allclose(table["rmse"], np.sqrt(np.mean((y - others / 30) ** 2)), rtol=0.02)


def test_classes_without_an_order_have_only_a_log_score():
    y = np.random.default_rng(0).choice(3, 60, p=[0.5, 0.3, 0.2])
    with pm.Model():
        logits = pt.concatenate([[0.0], pm.Normal("odds", 0, 30, shape=2)])
        pm.Categorical("y", logit_p=logits, observed=y)
        fit = mee.fit()
    [row] = mee.compare({"MEE": fit}, of="estimate", folds=FOLDS, random_seed=0).itertuples()
    shares = np.array([np.bincount(y[1 - fold == FOLDS]) / 30 for fold in (0, 1)])
    assert_allclose(row.log_score, -np.log(shares[FOLDS, y]).mean(), rtol=0.02)
    assert np.isnan([row.rmse, row.crps, row.coverage]).all()


def test_a_censored_reading_scores_the_probability_of_its_tail():
    y = np.maximum(np.random.default_rng(0).normal(size=60), 0)
    with pm.Model():
        whole = pm.Normal.dist(pm.Normal("level", 0, 1e-3) * np.ones(60), 1)
        pm.Censored("y", whole, 0, None, observed=y)
        table = mee.compare({"MEE": mee.fit()}, folds=FOLDS, draws=100, random_seed=0)
    expected = -np.where(y > 0, stats.norm.logpdf(y), np.log(0.5)).mean()
    assert_allclose(table["log_score"], expected, rtol=1e-3)
