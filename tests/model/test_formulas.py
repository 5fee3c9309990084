import bambi
import numpy as np
import pandas as pd
import pytest

import pymc_mee as mee

RNG = np.random.default_rng(0)
DATA = pd.DataFrame({"x": RNG.normal(10, 1, 30), "arm": pd.Categorical(list("abc") * 10)})
DATA["y"] = 1 + 2 * DATA["x"] + (DATA["arm"] == "b") + RNG.normal(0, 0.05, 30)
DESIGN = np.c_[np.ones(30), DATA["x"], DATA["arm"] == "b", DATA["arm"] == "c"]
LEAST_SQUARES = np.linalg.lstsq(DESIGN, DATA["y"])[0]


@pytest.mark.parametrize("center", [True, False])
def test_the_intercept_is_the_level_at_zero(center):
    model = bambi.Model("y ~ x + arm", DATA, center_predictors=center)
    model.build()
    names = list(model.backend.model.named_vars)
    fit = mee.fit(model)
    table = fit.summary(["Intercept", "x", "arm"])
    np.testing.assert_allclose(table["estimate"], LEAST_SQUARES, atol=2e-3)
    assert list(fit.estimate) == ["sigma", "Intercept" + "_centered" * center, "x", "arm"]
    assert [x.name for x in model.backend.model.named_vars.values()] == names


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_bambi_predicts_from_the_draws():
    model = bambi.Model("y ~ x + arm", DATA)
    model.build()
    draws = mee.sample(5, model=model, random_seed=0)
    predicted = model.predict(draws, data=DATA.head(3), inplace=False)
    np.testing.assert_allclose(predicted["posterior"]["mu"], draws["posterior"]["mu"][..., :3])


def test_compare_with_the_posterior_of_a_formula():
    model = bambi.Model("y ~ x + arm", DATA)
    model.build()
    bayes = mee.sample_bayes(200, model=model, chains=2, cores=1, random_seed=0, progressbar=False)
    assert bayes["posterior"]["Intercept"].mean() == pytest.approx(LEAST_SQUARES[0], abs=0.03)
    half = np.arange(30) < 15
    table = mee.compare({"MEE": mee.fit(model), "Bayes": bayes}, folds=half, random_seed=0)
    y = DATA["y"].to_numpy()
    errors = [y[x] - DESIGN[x] @ np.linalg.lstsq(DESIGN[~x], y[~x])[0] for x in (half, ~half)]
    np.testing.assert_allclose(table["rmse"], np.sqrt(np.mean(np.square(errors))), rtol=0.05)


@pytest.mark.parametrize("center", [True, False])
def test_folds_pair_with_the_index_of_the_table(center):
    table = DATA.set_axis([f"unit {row}" for row in range(30)])
    model = bambi.Model("y ~ x", table, center_predictors=center)
    model.build()
    folds = mee.fit(model).loo(table["arm"].sort_values()).folds["y"]
    np.testing.assert_array_equal(folds, np.arange(30) % 3)
