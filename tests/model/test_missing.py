import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from numpy.testing import assert_allclose

import pymc_mee as mee

X = np.array([0.0, 1.0, np.nan, 2.0, 3.0, 4.0, 5.0])
Y = np.array([1.0, 0.7, np.nan, 0.3, 0.27, 0.1, 0.1])
SEEN = ~np.isnan(Y)
QUIET = {"chains": 1, "tune": 30, "quiet": True, "progressbar": False, "random_seed": 1}

LIKELIHOODS = {
    "interval": lambda mu, y: mee.Balance("y", mu, noise=0.5 * y + 0.3, observed=y),
    "law": lambda mu, y: mee.Balance("y", mu, noise=pm.Normal.dist(0, 0.2 * y), observed=y),
    "plain": lambda mu, y: pm.Normal("y", mu, 0.2 * y, observed=y),
    "free scale": lambda mu, y: pm.Normal("y", mu, pm.HalfNormal("s"), observed=y),
}
CURVES = {"linear": lambda b, x: 1 - 0.2 * b * x, "decay": lambda b, x: pm.math.exp(-b * x)}

pytestmark = pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")


@pytest.fixture(autouse=True)
def _no_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def build(likelihood, curve="decay", x=X, y=Y):
    with pm.Model() as model:
        LIKELIHOODS[likelihood](CURVES[curve](pm.Uniform("b", 0, 2), x), y)
    return model


@pytest.mark.parametrize("curve", CURVES)
@pytest.mark.parametrize("likelihood", LIKELIHOODS)
def test_a_row_with_nothing_in_it_is_as_good_as_dropped(likelihood, curve):
    fit = mee.fit(build(likelihood, curve))
    dropped = mee.fit(build(likelihood, curve, X[SEEN], Y[SEEN]))
    for name in ("mean", "estimate", "stderr"):
        assert_allclose(getattr(fit, name)["b"], getattr(dropped, name)["b"], rtol=1e-4)
    predicted = fit.sample(5)["posterior_predictive"]["y"].values
    assert (np.isfinite(predicted) == SEEN).all()


@pytest.mark.parametrize("likelihood", ["interval", "law"])
def test_the_logp_and_its_gradient_skip_it(likelihood):
    model, dropped = build(likelihood), build(likelihood, x=X[SEEN], y=Y[SEEN])
    point = {"b_interval__": -1.0}
    assert_allclose(model.compile_logp()(point), dropped.compile_logp()(point))
    assert_allclose(model.compile_dlogp()(point), dropped.compile_dlogp()(point))
    tilted = mee.fit(model).model
    assert np.isfinite(tilted.compile_dlogp()(tilted.initial_point())).all()


@pytest.mark.parametrize("likelihood", ["interval", "plain"])
def test_the_posterior_predicts_the_other_rows(likelihood):
    model = build(likelihood)
    before = dict(model.named_vars)
    sampler = {"nuts_sampler": "pymc"} if likelihood == "plain" else {}
    tree = mee.sample_bayes(5, model=model, **QUIET, **sampler)
    assert (np.isfinite(tree["posterior_predictive"]["y"].values) == SEEN).all()
    assert dict(model.named_vars) == before


def test_a_missing_predictor_of_a_present_observation_is_refused():
    model = build("interval", y=np.where(SEEN, Y, 0.5))
    with pytest.raises(mee.ModelError, match=r"y\[2\]"):
        mee.fit(model)
    with pytest.raises(mee.ModelError, match=r"y\[2\]"):
        mee.sample_bayes(model=model, **QUIET)


def test_rows_are_named_by_their_pandas_index():
    observed = pd.Series([1.0, 9.0], index=["Oslo", "Lima"])
    with pm.Model():
        level = pm.Uniform("level", 0, 2)
        with pytest.raises(mee.ModelError, match=r"y\[Lima\] is infinite"):
            mee.Balance("y", level, noise=1, observed=observed.replace(9.0, np.inf))
        mee.Balance("y", level, noise=1, observed=observed)
        for method in (mee.fit, mee.sample_bayes):
            with pytest.raises(mee.InfeasibleError, match=r"y\[Lima\]"):
                method()


@pytest.mark.parametrize("nest", [lambda x: x, lambda x: [x, x]])
def test_a_masked_predictor_is_missing(nest):
    x, y = (np.ma.array(np.nan_to_num(values, nan=9), mask=~SEEN) for values in (X, Y))

    def fitted(x, y):
        with pm.Model():
            mean = CURVES["linear"](pm.Uniform("b", 0, 2), x)
            mee.Balance("y", nest(mean), noise=0.3, observed=nest(y))
            return mee.fit().mean["b"]

    assert_allclose(fitted(x, y), fitted(X[SEEN], Y[SEEN]))
    with pytest.raises(mee.ModelError, match=r"y\[(0, )?2\]"):
        fitted(x, np.where(SEEN, Y, 0.5))
