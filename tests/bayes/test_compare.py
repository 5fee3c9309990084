from concurrent.futures import ThreadPoolExecutor

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
import xarray as xr
from scipy import stats

import pymc_mee as mee
from pymc_mee._bayes.comparison.scores import score, tabulate

pytestmark = pytest.mark.slow

RNG = np.random.default_rng(0)
LEVELS = np.array([-0.9, -0.1, 0.0, 0.2, 0.8])


def posterior(**draws):
    return az.from_dict({"posterior": {name: x[None] for name, x in draws.items()}})


def level(noise=1.0, y=LEVELS):
    with pm.Model() as model:
        mee.Balance("y", pm.Uniform("level", -5, 5), noise=noise, observed=y)
    return model


@pytest.fixture(scope="module")
def bounded():
    draws = RNG.uniform(LEVELS.max() - 1, LEVELS.min() + 1, 1000)
    return {"MEE": mee.fit(level()), "Bayes": posterior(level=draws)}


def test_scores_of_a_normal_forecast():
    y = np.array([0.0, 1.0, 2.0])
    draws = stats.norm.ppf((np.arange(4000)[:, None] + np.full(3, 0.5)) / 4000)
    crps = y * (2 * stats.norm.cdf(y) - 1) + 2 * stats.norm.pdf(y) - np.pi**-0.5
    expected = [y**2, crps, [1, 1, 0], np.full(3, 2 * stats.norm.ppf(0.95))]
    np.testing.assert_allclose(score(y, np.zeros(3), draws, 0.9), expected, atol=3e-3)


def test_standard_errors_match_the_spread_over_replicates():
    errors = RNG.normal(size=(200, 1, 4, 100)) + RNG.normal(size=(200, 2, 4, 100))
    rows = pd.DataFrame([tabulate({"a": a**2, "b": b**2}).loc["b"] for a, b in errors])
    for name in ("rmse", "crps"):
        assert rows[f"{name}_diff_se"].mean() == pytest.approx(rows[f"{name}_diff"].std(), rel=0.15)


def test_bounded_noise_has_the_wider_posterior_of_each_fold(bounded, tmp_path):
    bounded["Bayes"].to_netcdf(tmp_path / "bayes.nc")
    reloaded = xr.load_datatree(tmp_path / "bayes.nc")
    table = mee.compare(bounded | {"Bayes": reloaded}, draws=2000, random_seed=1)
    others = np.array([np.delete(LEVELS, row) for row in range(5)])
    midranges = (others.max(1) + others.min(1)) / 2
    expected = np.sqrt(np.mean((LEVELS - midranges) ** 2))  # 0.76; reweighting would give 0.55
    assert table.loc["Bayes", "rmse"] == pytest.approx(expected, abs=0.02)
    assert table.loc["MEE", "rmse"] == pytest.approx(float(bounded["MEE"].loo().rmse["y"]))
    assert table.attrs["n_folds"] == 5


@pytest.mark.parametrize("columns", [2, 9])
def test_both_sides_match_the_closed_form_of_a_gaussian_model(columns):
    x = RNG.normal(size=(24, columns))
    y, folds = x.sum(1) + RNG.normal(size=24), np.arange(24) % 2

    def update(rows):
        covariance = np.linalg.inv(x[rows].T @ x[rows] + np.eye(columns))
        return covariance @ x[rows].T @ y[rows], covariance

    errors, sds = np.empty((2, 24))
    for held in (folds == 0, folds == 1):
        mean, covariance = update(~held)
        errors[held] = y[held] - x[held] @ mean
        sds[held] = np.sqrt(1 + np.sum(x[held] @ covariance * x[held], axis=1))
    with pm.Model(), pytensor.config.change_flags(mode="FAST_COMPILE"):
        pm.Normal("y", x @ pm.Normal("beta", shape=columns), 1, observed=y)
        bayes = posterior(beta=RNG.multivariate_normal(*update(folds >= 0), 1000))
        table = mee.compare({"MEE": mee.fit(), "Bayes": bayes}, folds=folds, random_seed=1)
    np.testing.assert_allclose(table["rmse"], np.sqrt(np.mean(errors**2)), rtol=0.03)
    # P* keeps the prior's covariance, and the posterior does not.
    widths = 2 * 1.645 * np.array([np.sqrt(1 + np.sum(x**2, axis=1)).mean(), sds.mean()])
    np.testing.assert_allclose(table["width"], widths, rtol=0.04)


def test_draws_of_another_model_need_that_model(bounded):
    draws = posterior(level=RNG.normal(0, 0.5, 1000))
    with pytest.raises(mee.ModelError, match=r"do not follow.*\(idata, model\)"):
        mee.compare(bounded | {"Bayes": draws})
    with pm.Model() as model:
        pm.StudentT("y", 200, pm.Flat("level"), sigma=1, observed=LEVELS)
    table = mee.compare(bounded | {"Bayes": (draws, model)}, random_seed=1)
    expected = np.sqrt(np.mean((LEVELS - (LEVELS.sum() - LEVELS) / 4) ** 2))
    assert table.loc["Bayes", "rmse"] == pytest.approx(expected, abs=0.04)


def test_several_fits_variables_and_restrictions():
    def fitted(restrict):
        with pm.Model():
            a = pm.Uniform("a", -5, 5)
            if restrict:
                mee.Balance("known", a, noise=0, observed=0.05)
            mee.Balance("y", a, noise=(-1, 2), observed=[*LEVELS, np.nan])
            mee.Balance("z", 10 * a, noise=20, observed=10 * LEVELS)
            return mee.fit()

    table = mee.compare({"restricted": fitted(True), "free": fitted(False)}, random_seed=1)
    assert table.index.tolist() == [(v, m) for v in "yz" for m in ("restricted", "free")]
    expected = np.sqrt(np.mean((LEVELS - 0.05 - 0.5) ** 2))
    assert table.loc[("y", "restricted"), "rmse"] == pytest.approx(expected)


def test_an_executor_gives_the_same_table(bounded):
    options = {"folds": 2, "draws": 100, "random_seed": 1}
    with ThreadPoolExecutor(1) as executor:
        spread = mee.compare(bounded, executor=executor, **options)
    pd.testing.assert_frame_equal(spread, mee.compare(bounded, **options))


def test_refusals(bounded):
    fit, bayes = bounded.values()
    elsewhere = bayes.copy()
    elsewhere["observed_data"] = xr.Dataset({"y": ("row", LEVELS + 0.1)})
    for results, message in [
        ([fit, bayes], "must be a dict"),
        ({"a": fit, "b": 3}, "must be a Fit"),
        ({"a": fit, "b": fit.sample(5)}, "Pass the Fit itself"),
        ({"a": fit, "b": mee.fit(level(y=LEVELS[::-1]))}, "other observations of 'y'"),
        ({"a": fit, "b": elsewhere}, "other observations of 'y'"),
        ({"a": fit, "b": posterior(other=np.zeros(9))}, "free variable 'level'"),
        ({"b": bayes}, r"\(idata, model\)"),
    ]:
        with pytest.raises(mee.ModelError, match=message):
            mee.compare(results)
