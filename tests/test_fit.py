import cloudpickle
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import root

import pymc_mee as mee

X = np.arange(6.0)
Y = np.array([1.0, 3.0, 4.0, 7.0, 8.0, 11.0])


def line(y=Y, x=X, noise=1.5, **kwargs):
    with pm.Model(**kwargs) as model:
        a, b = pm.Uniform("a", -5, 5), pm.Uniform("b", -1, 4)
        mee.Balance("y", a + b * x, noise=noise, observed=y)
    return model


def on_a_grid(curve, boxes, y, lower, upper):
    """Solve the balances of a two-parameter model by Gauss quadrature and SciPy's root finder."""
    unit, weight = np.polynomial.legendre.leggauss(80)
    axes = [low + (high - low) * (unit + 1) / 2 for low, high in boxes]
    theta = np.stack(np.meshgrid(*axes), -1).reshape(-1, 2)
    phi = curve(theta[:, :1], theta[:, 1:])
    xi = np.broadcast_to(lower + (upper - lower) * (unit[:, None] + 1) / 2, (80, len(y)))

    def densities(lam):
        p = np.outer(weight, weight).ravel() * np.exp((y - phi) @ lam)
        q = weight[:, None] * np.exp(-lam * xi)
        return p / p.sum(), q / q.sum(0)

    def balances(lam):
        p, q = densities(lam)
        return p @ phi + (q * xi).sum(0) - y

    lam = root(balances, np.zeros(len(y)), tol=1e-12).x
    p, q = densities(lam)
    mean = p @ theta
    divergence = p @ np.log(4 * p / np.outer(weight, weight).ravel())
    divergence += np.sum(q * np.log(2 * q / weight[:, None]))
    return lam, mean, np.sqrt(p @ (theta - mean) ** 2), p @ phi, divergence


@pytest.mark.parametrize(
    "curve",
    [lambda a, b, xp=np: a + b * X, lambda a, b, xp=np: a + 4 * xp.exp(b / 8 * X)],
    ids=["linear", "nonlinear"],
)
def test_matches_quadrature(curve):
    lower, upper = -np.linspace(1, 2, 6), np.full(6, 1.5)
    with pm.Model():
        a, b = pm.Uniform("a", -5, 5), pm.Uniform("b", -1, 3)
        mee.Balance("y", curve(a, b, pt), noise=(lower, upper), observed=Y)
        fit = mee.fit()
    lam, mean, sd, fitted, divergence = on_a_grid(curve, [(-5, 5), (-1, 3)], Y, lower, upper)
    assert_allclose(fit.multipliers["y"], lam, atol=1e-5)
    assert_allclose(fit.mean.to_dataarray(), mean, atol=1e-5)
    assert_allclose(fit.sd.to_dataarray(), sd, atol=1e-5)
    assert_allclose(fit.fitted["y"], fitted, atol=1e-5)
    assert fit.divergence == pytest.approx(divergence, abs=1e-5)
    volume = np.log(40) + np.log(upper - lower).sum()
    assert fit.entropy == pytest.approx(volume - divergence, abs=1e-5)
    assert fit.residual < 1e-6
    assert fit.mean_error.to_dataarray().max() < 1e-5


@pytest.mark.parametrize(
    "convert",
    [
        list,
        lambda v: v.astype(int),
        lambda v: v.astype("float32"),
        lambda v: pd.Series(v, index=list("fedcba")),
        lambda v: pd.Series(v).astype("Int64"),
        xr.DataArray,
        np.ma.masked_array,
    ],
)
def test_containers_give_the_same_result(convert):
    xr.testing.assert_allclose(mee.fit(line(convert(Y))).mean, mee.fit(line()).mean, rtol=1e-12)


def test_several_balances_equal_one():
    with pm.Model():
        mu = pm.Uniform("a", -5, 5) + pm.Uniform("b", -1, 4) * X
        mee.Balance("early", mu[:4].reshape((2, 2)), noise=1.5, observed=Y[:4].reshape(2, 2))
        mee.Balance("fifth", mu[4], noise=1.5, observed=Y[4])
        mee.Balance("last", mu[5], noise=1.5, observed=Y[5:])
        fit = mee.fit()
    whole = mee.fit(line())
    joined = np.concatenate([np.ravel(part) for part in fit.multipliers.values()])
    assert_allclose(joined, whole.multipliers["y"], atol=1e-9)
    predicted = fit.sample(3, chains=2)["posterior_predictive"]
    assert [x.shape for x in predicted.data_vars.values()] == [(2, 3, 2, 2), (2, 3), (2, 3, 1)]


def test_scan_equals_its_closed_form():
    def fit(path):
        with pm.Model():
            mee.Balance("y", path(pm.Uniform("g", 1, 2)), noise=2.5, observed=Y)
            return mee.fit()

    def by_scan(g):
        start = pt.constant(1.0, dtype="float64")
        return pytensor.scan(
            pt.mul, outputs_info=start, non_sequences=g, n_steps=6, return_updates=False
        )

    xr.testing.assert_allclose(fit(by_scan).mean, fit(lambda g: g ** (X + 1)).mean, atol=1e-6)


def test_missing_observation_adds_no_balance_and_is_predicted():
    fit = mee.fit(line(np.where(X == 2, np.nan, Y)))
    without = mee.fit(line(Y[X != 2], X[X != 2]))
    xr.testing.assert_allclose(fit.mean, without.mean)
    assert fit.entropy == pytest.approx(without.entropy)
    assert fit.multipliers["y"][2] == 0
    assert_allclose(fit.fitted["y"][2], fit.mean["a"] + 2 * fit.mean["b"])
    tree = fit.sample(50, random_seed=0)
    noise = (
        tree["posterior_predictive"]["y"][..., 2]
        - tree["posterior"]["a"]
        - 2 * tree["posterior"]["b"]
    )
    assert 1.3 < abs(noise).max() <= 1.5
    assert np.isnan(tree["observed_data"]["y"][2])


def test_draws_meet_the_balances_on_average():
    tree = mee.sample(5000, model=line(), random_seed=1)
    predicted = tree["posterior_predictive"]["y"]
    error = predicted.std(("chain", "draw")) / np.sqrt(20_000)
    assert (abs(predicted.mean(("chain", "draw")) - Y) < 4 * error).all()
    assert len(np.unique(tree["posterior"]["a"])) == 20_000


@pytest.mark.parametrize(
    "seed",
    [
        lambda: 3,
        lambda: [1, 2, 3, 4],
        lambda: np.random.default_rng(3),
        lambda: np.random.RandomState(3),
    ],
)
def test_seeds(seed):
    first, second, other = (
        mee.sample(5, model=line(), random_seed=s)["posterior"]["a"] for s in (seed(), seed(), 4)
    )
    assert_array_equal(first, second)
    assert not np.array_equal(first, other)


def test_fit_is_frozen_and_survives_pickling():
    with pm.Model() as model:
        x, y = pm.Data("x", X), pm.Data("data", Y)
        mu = pm.Deterministic("mu", pm.Uniform("a", 0, 5) * pt.exp(pm.Uniform("b", 0, 1) * x))
        mee.Balance("y", mu, noise=2, observed=y)
        fit = mee.fit(random_seed=1)
        before = fit.sample(5, random_seed=2)
        pm.set_data({"x": np.arange(3.0), "data": np.ones(3)})
        pm.Normal("later")
    fit.mean["a"].values[...] = 0
    fit.multipliers["y"].values[...] = 0
    for same in (fit, cloudpickle.loads(cloudpickle.dumps(fit))):
        assert same.mean["a"] > 0
        xr.testing.assert_equal(same.sample(5, random_seed=2), before)
    assert_array_equal(model["x"].get_value(), np.arange(3.0))


def test_repr_names_entries_and_warns_about_sd():
    with pm.Model(coords={"city": ["Paris", "[b]Oslo"]}):
        level = pm.Uniform("level", 0, 4, dims="city")
        pm.Uniform("unused", 0, 1, shape=30)
        mee.Balance("y", level, noise=0, observed=[1.25, 3.0])
        text = repr(mee.fit())
    assert "level[[b]Oslo]" in text
    assert "1.25" in text
    assert "12 more" in text
    assert "not an error bar" in text


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tol", 0),
        ("tol", np.nan),
        ("tol", "tight"),
        ("entropy_weight", 1),
        ("draws", 0),
        ("draws", 10.5),
        ("chains", -1),
        ("random_seed", "one"),
        ("start", {"a": 1}),
        ("executor", 4),
        ("model", "y ~ x"),
    ],
)
def test_bad_arguments_are_named(name, value):
    with pytest.raises(mee.ModelError, match=f"`{name}`"):
        mee.sample(**{"model": line(), name: value})


def test_too_many_draws_are_refused_before_any_is_made():
    with pytest.raises(mee.ModelError, match="at most 134,217,728 draws"):
        mee.sample(10**9, model=line())


def test_infeasible_rows_are_named_by_their_coords():
    with pm.Model(coords={"day": list("mtwhfs")}):
        mu = pm.Uniform("a", -5, 5) + pm.Uniform("b", -1, 4) * X
        mee.Balance("y", mu, noise=1, observed=Y + 9 * (X == 3), dims="day")
        with pytest.raises(mee.InfeasibleError, match=r"y\[h\]"):
            mee.fit()
