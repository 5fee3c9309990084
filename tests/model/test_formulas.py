import threading

import bambi
import cloudpickle
import numpy as np
import pandas as pd
import polars as pl
import pymc as pm
import pytest
import statsmodels.api as sm
from scipy import special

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
    draws = mee.sample(5, model=model, random_seed=0)
    predicted = model.predict(draws, data=DATA.head(3), inplace=False)
    np.testing.assert_allclose(predicted["posterior"]["mu"], draws["posterior"]["mu"][..., :3])


@pytest.mark.slow
def test_compare_with_the_posterior_of_a_formula():
    model = bambi.Model("y ~ x + arm", DATA)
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
    folds = mee.fit(model).loo(table["arm"].sort_values()).folds["y"]
    np.testing.assert_array_equal(folds, np.arange(30) % 3)


def panel():
    rng, size = np.random.default_rng(1), 90
    table = pd.DataFrame({"x": rng.normal(3, 1, size), "z": rng.uniform(1, 2, size)})
    table = table.assign(
        arm=pd.Categorical(rng.choice(list("abc"), size)), unit=np.arange(size) % 6
    )
    signal = 0.5 * (table["x"] - 3) + rng.normal(0, 0.5, 6)[table["unit"]]
    table = table.assign(y=1 + signal + rng.normal(0, 0.3, size), signal=signal)
    return table.set_axis([f"row {row}" for row in range(size)])


PANEL, SAMPLES = panel(), ("chain", "draw")
NEW = pd.DataFrame({"x": [2.0, 4.5], "z": [1.2, 1.7], "arm": ["c", "a"], "unit": [4, 1]})
KNOTS, UNPICKLABLE = [2.5, 3.5], threading.Lock()


@pytest.fixture(scope="module")
def mixed():
    model = bambi.Model("y ~ x * arm + (1|unit)", PANEL)
    return model, mee.fit(model, random_seed=0)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
@pytest.mark.parametrize(
    "formula",
    [
        "y ~ 1",
        "y ~ x + offset(0.5)",
        "y ~ 0 + arm + x:arm + offset(z / 2)",
        "y ~ scale(x) + np.log(z) + C(unit)",
        "y ~ bs(x, knots=KNOTS) + poly(z, 2)",
        "y ~ x + (x|unit) + (0 + arm|unit)",
        bambi.Formula("y ~ x", "sigma ~ z"),
    ],
    ids=str,
)
def test_new_rows_are_encoded_as_bambi_does(formula):
    model = bambi.Model(formula, PANEL)
    fit = cloudpickle.loads(cloudpickle.dumps(mee.fit(model, random_seed=0)))
    table, draws = fit.summary(data=NEW), fit.sample(500, of="estimate", random_seed=0)
    theirs = model.predict(draws, data=NEW, inplace=False)["posterior"]["mu"]
    assert np.all(abs(theirs.mean(SAMPLES) - table["estimate"]) < 0.1 * table["stderr"].to_numpy())
    np.testing.assert_allclose(theirs.std(SAMPLES), table["stderr"], rtol=0.1)
    own = model.predict(draws, inplace=False)["posterior"]["mu"]
    np.testing.assert_allclose(draws["posterior"]["mu"], own, atol=1e-9)
    ours = fit.predict(NEW, of="estimate", draws=500, random_seed=0)["predictions"]
    np.testing.assert_allclose(ours["mu"].std(SAMPLES), table["stderr"], rtol=0.1)


@pytest.mark.parametrize(
    "convert", [pd.DataFrame.convert_dtypes, lambda x: pl.DataFrame(x.to_dict("list")), dict]
)
def test_any_table_gives_the_fitted_rows_again(mixed, convert):
    fit, rows = mixed[1], [7, 3, 50]
    table = fit.summary(data=convert(PANEL.iloc[rows]))
    columns = ["estimate", "stderr"]
    np.testing.assert_allclose(table[columns], fit.summary("y")[columns].iloc[rows])


def test_new_rows_keep_their_labels(mixed):
    assert mixed[1].summary(data=PANEL.iloc[[5, 2]]).index.tolist() == ["y[row 5]", "y[row 2]"]
    assert len(mixed[1].summary(data=NEW.set_index(["z", "arm"], drop=False))) == 2
    assert len(mixed[1].summary(data={"x": [1, 2, 3], "arm": "a", "unit": 0})) == 3


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (NEW.assign(unit=[1, 99]), r"\(99\) in 'unit'.*groups that the fit has seen"),
        (NEW.assign(arm="d"), r"\(d\) in 'arm'"),
        (NEW.drop(columns="x"), "no column 'x'"),
        (NEW.assign(x=[1, None]), "'x' is missing in row 1"),
        (NEW.assign(x=np.inf), "infinite"),
        (NEW.head(0), "empty"),
    ],
)
def test_bad_rows_are_refused(mixed, table, message):
    with pytest.raises(mee.ModelError, match=message):
        mixed[1].predict(table)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated")
def test_marginal_effects_agree_with_the_summary(mixed):
    model, fit = mixed
    draws, row = fit.sample(1000, of="estimate", random_seed=0), fit.summary().loc["x"]
    at = {"arm": ["a"], "unit": [0]}
    slope = bambi.interpret.slopes(model, draws, "x", at, use_hdi=False, prob=0.95).summary
    expected = row.estimate + np.array([0, -1.96, 1.96]) * row.stderr
    np.testing.assert_allclose(slope.iloc[0, -3:].astype(float), expected, atol=0.15 * row.stderr)


def test_a_model_is_built_again_after_its_priors_change():
    model = bambi.Model("y ~ x", PANEL)
    model.build()
    model.set_priors({"x": bambi.Prior("Uniform", lower=2, upper=3)})
    assert 2 <= mee.fit(model).estimate["x"] <= 3


def test_a_model_is_not_built_into_another():
    with pm.Model(), pytest.raises(mee.ModelError, match="out of the `with` block"):
        mee.fit(bambi.Model("y ~ x", PANEL))


def test_rows_that_bambi_drops_lose_their_labels():
    table = PANEL.assign(x=PANEL["x"].mask(PANEL.index == "row 0"))
    folds = mee.fit(bambi.Model("y ~ x", table, dropna=True)).loo(table["unit"].iloc[:0:-1]).folds
    assert pd.crosstab(folds["y"].to_numpy(), table["unit"].to_numpy()[1:]).gt(0).sum().max() == 1


def outcomes():
    rng, signal = np.random.default_rng(2), PANEL["signal"]
    trials, latent = rng.integers(5, 20, len(PANEL)), signal + rng.logistic(size=len(PANEL))
    return PANEL.assign(
        trials=trials,
        hits=rng.binomial(trials, special.expit(signal)),
        count=rng.poisson(PANEL["z"] * np.exp(signal)),
        answer=pd.Categorical(np.where(latent > 0, "yes", "no")),
        rank=pd.Categorical(np.digitize(latent, [-1, 1]), ordered=True),
        weight=rng.integers(1, 4, len(PANEL)),
        reading=np.maximum(PANEL["y"], 0.7),
        cut=pd.Categorical(np.where(PANEL["y"] < 0.7, "left", "none")),
    )


OUTCOMES = outcomes()
POISSON, BINOMIAL = sm.families.Poisson(), sm.families.Binomial()


@pytest.mark.parametrize(
    ("formula", "family", "y", "options"),
    [
        ("answer[yes] ~ x", "bernoulli", 1.0 * (OUTCOMES["answer"] == "yes"), {"family": BINOMIAL}),
        (
            "p(hits, trials) ~ x",
            "binomial",
            np.c_[OUTCOMES["hits"], OUTCOMES["trials"] - OUTCOMES["hits"]],
            {"family": BINOMIAL},
        ),
        (
            "count ~ x + offset(np.log(z))",
            "poisson",
            OUTCOMES["count"],
            {"family": POISSON, "exposure": OUTCOMES["z"]},
        ),
        (
            "weighted(count, weight) ~ x",
            "poisson",
            OUTCOMES["count"],
            {"family": POISSON, "freq_weights": OUTCOMES["weight"]},
        ),
        ("weighted(y, weight) ~ x", "gaussian", PANEL["y"], {"var_weights": OUTCOMES["weight"]}),
    ],
)
def test_families_agree_with_statsmodels(formula, family, y, options):
    wide = bambi.Prior("Normal", mu=0, sigma=100)
    fit = mee.fit(bambi.Model(formula, OUTCOMES, family, {"Intercept": wide, "x": wide}))
    expected = sm.GLM(y, sm.add_constant(PANEL["x"]), **options).fit()
    found = fit.summary(["Intercept", "x"])["estimate"].to_numpy()
    np.testing.assert_allclose((found - expected.params) / expected.bse, 0, atol=0.01)


@pytest.mark.filterwarnings("ignore:DataTree.ds is deprecated", "ignore:The intercept is omitted")
@pytest.mark.parametrize(
    ("formula", "family"),
    [
        ("p(hits, trials) ~ x", "binomial"),
        ("arm ~ x + (1|unit)", "categorical"),
        ("counts(hits, count, weight) ~ x", "multinomial"),
        ("rank ~ x", "cumulative"),
        ("censored(reading, cut) ~ x", "gaussian"),
        ("weighted(count, weight) ~ x", "poisson"),
    ],
)
def test_families_take_new_rows(formula, family):
    model, rows = bambi.Model(formula, OUTCOMES, family), OUTCOMES.iloc[[4, 1]]
    fit, parent = mee.fit(model, random_seed=0), model.family.likelihood.parent
    table, draws = fit.summary(parent, data=rows), fit.sample(200, of="estimate", random_seed=0)
    theirs = model.predict(draws, data=rows, inplace=False)["posterior"][parent].mean(SAMPLES)
    np.testing.assert_allclose(
        (theirs.to_numpy().ravel() - table["estimate"]) / table["stderr"], 0, atol=0.3
    )
    [name] = draws["observed_data"].data_vars
    assert fit.predict(rows, draws=5)["predictions"][name].sizes["__obs__"] == 2


def test_new_rows_have_their_own_trials_and_no_censoring():
    fit = mee.fit(bambi.Model("p(hits, trials) ~ x", OUTCOMES, "binomial"))
    means = fit.summary(data={"x": 3.0, "trials": [1, 50]})["estimate"].to_numpy()
    share = fit.summary("p", data={"x": 3.0})["estimate"].item()
    np.testing.assert_allclose(means, [share, 50 * share])

    fit = mee.fit(bambi.Model("censored(reading, cut) ~ x", OUTCOMES))
    [drawn] = fit.predict(OUTCOMES, of="estimate", var_names=list(fit.fitted))[
        "predictions"
    ].values()
    assert (drawn.min(SAMPLES) < 0.7)[(OUTCOMES["cut"] == "left").to_numpy()].all()
