import bambi
import numpy as np
import pandas as pd
import pymc as pm
import pymc.dims as pmd
import pytensor.tensor as pt
import pytest
import xarray as xr
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose
from scipy import stats
from scipy.optimize import minimize

import pymc_mee as mee
from pymc_mee._fitting.rescaling import Rescaling
from pymc_mee._model.read import read_model
from pymc_mee._numerics.solver import integrate

RNG = np.random.default_rng(0)
X = RNG.normal(size=48)
GROUP = np.arange(48) % 8
DUMMIES = np.eye(8)[GROUP]
Y = 1 + 2 * X + 1.5 * RNG.normal(size=8)[GROUP] + 0.4 * RNG.normal(size=48)
LINE = 25 * (1 + np.outer(X, X))  # the covariance from Normal(0, 5) priors on a line


HALF_NORMAL = stats.halfnorm().logpdf


def marginal_maximum(covariance, priors, y=Y):
    """Maximise a linear Gaussian model's evidence times the density of its log spreads."""

    def loss(logs):
        spreads = np.exp(logs)
        prior = sum(logpdf(x) for logpdf, x in zip(priors, spreads, strict=True)) + logs.sum()
        return -stats.multivariate_normal.logpdf(y, cov=covariance(*spreads)) - prior

    bounds = [(-3, 4.5)] * len(priors)
    return np.exp(minimize(loss, np.zeros(len(priors)), jac="3-point", bounds=bounds, tol=1e-13).x)


def line():
    return pm.Normal("a", 0, 5) + pm.Normal("b", 0, 5) * X


@pytest.mark.parametrize(
    ("sigma", "prior"),
    [
        (lambda: pm.HalfNormal("s", 1), HALF_NORMAL),
        (lambda: pm.HalfCauchy("s", 1e5), stats.halfcauchy(0, 1e5).logpdf),
        (lambda: pm.Exponential("s", 1e3), lambda s: -1e3 * s),
        (lambda: pm.Uniform("s", 0, 50), lambda s: 0),
        (lambda: pm.HalfFlat("s"), lambda s: 0),
        (lambda: pm.Normal("s"), HALF_NORMAL),
        (lambda: pm.Truncated("s", pm.Cauchy.dist(0, 1), lower=0), stats.halfcauchy.logpdf),
        (lambda: pt.exp(pm.Normal("s")), stats.lognorm(1).logpdf),
        (lambda: pm.Gamma("s", 2, 1) ** -0.5, lambda s: -5 * np.log(s) - s**-2),
        (lambda: 0.5 + pm.Exponential("s", 10), lambda s: -10 * s),
        (
            lambda: pt.softplus(pm.Normal("s", 0, 0.3)),
            lambda s: stats.norm.logpdf(np.log(np.expm1(s)), 0, 0.3) - np.log(-np.expm1(-s)),
        ),
    ],
)
def test_noise_scale_maximises_evidence_times_prior(sigma, prior):
    with pm.Model():
        pm.Normal("y", line(), pm.Deterministic("sigma", sigma()), observed=Y)
        fit = mee.fit()
    [expected] = marginal_maximum(lambda s: LINE + s**2 * np.eye(48), [prior])
    tree = fit.sample(3)
    assert_allclose(tree["posterior"]["sigma"], expected, rtol=1e-4)
    assert fit.mean["s"] == fit.scales["s"] == tree["mee"]["scale:s"]
    assert fit.sd["s"] == 0
    assert f"s = {fit.scales['s']:.4g}" in repr(fit)


def test_scale_stays_in_its_support():
    with pm.Model():
        pm.Normal("y", line(), pm.Uniform("sigma", 0.1, 0.5), observed=Y)
        assert_allclose(mee.fit().scales["sigma"], 0.5)


def test_vector_of_noise_scales():
    half = np.arange(48) // 24
    y = Y + 4 * half * np.cos(np.arange(48))
    with pm.Model(coords={"lab": ["u", "v"]}):
        sigma = pm.HalfNormal("sigma", dims="lab")
        mee.Balance("y", line(), noise=pm.Normal.dist(0, sigma[half]), observed=y)
        found = mee.fit().scales["sigma"]
    expected = marginal_maximum(
        lambda *s: LINE + np.diag(np.array(s)[half] ** 2), [HALF_NORMAL] * 2, y
    )
    assert_allclose(found.sel(lab=["u", "v"]), expected, rtol=1e-4)


@pytest.mark.parametrize(
    ("effects", "correlation"),
    [
        (lambda tau: pm.Normal("u", 0, tau, shape=8)[GROUP], np.eye(8)),
        (lambda tau: (pm.Normal("z", shape=8) * tau)[GROUP], np.eye(8)),
        (lambda tau: tau * pt.dot(DUMMIES, pm.Normal("z", shape=8)), np.eye(8)),
        (lambda tau: pm.MvNormal("u", np.zeros(8), tau**2 * np.eye(8))[GROUP], np.eye(8)),
        (lambda tau: pm.ZeroSumNormal("u", tau, shape=8)[GROUP], np.eye(8) - 1 / 8),
        (
            lambda tau: pm.GaussianRandomWalk(
                "u", 0, tau, init_dist=pm.Normal.dist(0, tau), shape=8
            )[GROUP],
            np.tri(8) @ np.tri(8).T,
        ),
    ],
    ids=["centred", "offset", "design", "multivariate", "zero-sum", "walk"],
)
def test_hierarchical_scale_maximises_evidence_times_prior(effects, correlation):
    with pm.Model():
        mu = line() + effects(pm.HalfNormal("tau"))
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=Y)
        fit = mee.fit()
    shared = DUMMIES @ correlation @ DUMMIES.T
    expected = marginal_maximum(
        lambda tau, s: LINE + tau**2 * shared + s**2 * np.eye(48), [HALF_NORMAL] * 2
    )
    assert_allclose(fit.scales[["tau", "sigma"]].to_dataarray(), expected, rtol=1e-3)


@pytest.mark.parametrize("stretch", [1, 3])
def test_eight_schools(stretch):
    y = stretch * np.array([28.0, 8, -3, 7, -1, 1, 18, 12])
    sigma = np.array([15.0, 10, 16, 11, 9, 11, 10, 18])
    with pm.Model():
        theta = pm.Normal("theta", pm.Normal("mu", 0, 5), pm.HalfCauchy("tau", 5), shape=8)
        pm.Normal("y", theta, sigma, observed=y)
        fit = mee.fit()
    tau = float(fit.scales["tau"])
    expected = marginal_maximum(
        lambda t: 25 + np.diag(sigma**2 + t**2), [stats.halfcauchy(0, 5).logpdf], y
    )
    assert_allclose(tau, expected, rtol=1e-4)
    prior = 25 + tau**2 * np.eye(8)
    assert_allclose(fit.mean["theta"], prior @ np.linalg.solve(prior + np.diag(sigma**2), y))
    assert_allclose(fit.sd["theta"], np.sqrt(np.diag(prior)))
    assert (fit.sample(2)["posterior"]["tau"] == tau).all()


def test_stretched_curve_equals_the_traced_one():
    with pm.Model() as model:
        tau = pm.HalfNormal("tau")
        level, height = pm.HalfNormal("level", tau), pm.Exponential("height", scale=tau)
        rate = pm.Uniform("rate", -tau, tau)
        mee.Balance("y", level + height * X + pt.tanh(rate * X), noise=1, observed=Y)
    rescaling, other = Rescaling(description := read_model(model)), np.array([3.0])
    assert rescaling.only_stretches
    curves = rescaling.curve(np.log(other)), description.curve({"tau": other[0]})
    stretched, traced = (integrate(curve, X / 500) for curve in curves)
    assert_allclose(stretched.fitted, traced.fitted)


def test_scales_of_a_nonlinear_model():
    t = np.linspace(0, 3, 48)
    y = 2 * np.exp(-0.7 * t) + 0.1 * np.random.default_rng(1).normal(size=48)
    with pm.Model():
        mu = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 3) * t)
        pm.Normal("y", mu, pm.HalfNormal("sigma"), observed=y)
        assert 0.07 < mee.fit().scales["sigma"] < 0.12


def test_bambi_model():
    model = bambi.Model("y ~ x + (1|g)", pd.DataFrame({"y": Y, "x": X, "g": pd.Categorical(GROUP)}))
    model.build()
    fit = mee.fit(model)
    terms = model.parameters["mu"].terms
    level, slope = (float(terms[k].prior.args["sigma"]) for k in ("Intercept", "x"))
    fixed = level**2 + slope**2 * np.outer(X - X.mean(), X - X.mean())
    expected = marginal_maximum(
        lambda tau, s: fixed + tau**2 * DUMMIES @ DUMMIES.T + s**2 * np.eye(48),
        [
            stats.halfnorm(0, terms["1|g"].prior.args["sigma"].args["sigma"]).logpdf,
            stats.t(4, 0, Y.std()).logpdf,
        ],
        Y - terms["Intercept"].prior.args["mu"],
    )
    assert_allclose(fit.scales[["1|g_sigma", "sigma"]].to_dataarray(), expected, rtol=1e-3)
    assert mee.sample(2, model=model, start=fit)["posterior"]["1|g"].dims[2:] == ("g__factor_dim",)


@pytest.mark.filterwarnings("ignore:The `pymc.dims` module is experimental")
def test_dims_model_equals_its_plain_twin():
    coords = {"row": range(48), "group": list("abcdefgh"), "term": ["one", "x"]}
    design = np.column_stack([np.ones(48), X])
    with pm.Model(coords=coords):
        beta = pmd.Normal("beta", 0, 5, dims="term")
        effect = pmd.Normal("u", 0, pmd.HalfNormal("tau", 1), dims="group")
        mu = pmd.Data("design", design, dims=("row", "term")).dot(beta)
        mu = pmd.Deterministic("mu", mu + effect[pmd.Data("member", GROUP, dims="row")])
        pmd.Normal("y", mu, pmd.HalfNormal("sigma", 1), observed=pmd.as_xtensor(Y, dims=("row",)))
        fit = mee.fit()
    with pm.Model(coords=coords):
        beta = pm.Normal("beta", 0, 5, dims="term")
        effect = pm.Normal("u", 0, pm.HalfNormal("tau"), dims="group")
        pm.Normal("y", pt.dot(design, beta) + effect[GROUP], pm.HalfNormal("sigma"), observed=Y)
        xr.testing.assert_allclose(fit.mean, mee.fit().mean, rtol=1e-4)
    tree = fit.sample(2)
    assert tree["posterior"]["mu"].dims == ("chain", "draw", "row")
    assert tree["constant_data"]["design"].dims == ("row", "term")


@pytest.mark.parametrize("change", [{"y": 2 * Y}, {"upper": 1.0}, {"width": 0.1}, {"sd": 0.3}])
def test_start_from_a_changed_problem_does_not_fix_the_scale(change):
    def model(y=Y, upper=50.0, width=5.0, sd=3.0):
        with pm.Model() as model:
            mu = pm.Normal("b", 0, width) * X
            pm.Normal("y", mu, pm.TruncatedNormal("sigma", 0, sd, lower=0, upper=upper), observed=y)
        return model

    warm = mee.fit(model(), start=mee.fit(model(**change)))
    xr.testing.assert_allclose(warm.scales, mee.fit(model()).scales)


def test_latent_gaussian_process_equals_the_marginal_one():
    x = np.linspace(0, 5, 20)[:, None]
    y = np.sin(2 * x[:, 0]) + 0.2 * np.random.default_rng(7).normal(size=20)
    with pm.Model():
        kernel = pm.HalfNormal("height") ** 2 * pm.gp.cov.ExpQuad(1, 0.8)
        pm.Normal("y", pm.gp.Latent(cov_func=kernel).prior("f", x), 0.2, observed=y)
        fit = mee.fit()
    unit = np.exp(-((x - x.T) ** 2) / (2 * 0.8**2))
    expected = marginal_maximum(lambda h: h**2 * unit + 0.04 * np.eye(20), [HALF_NORMAL], y)
    assert_allclose(fit.scales["height"], expected, rtol=1e-3)


def test_automatic_width_beside_a_hierarchical_scale():
    rng = np.random.default_rng(8)
    x, beta = rng.normal(size=(200, 10)), rng.normal(size=10)
    with pm.Model():
        mu = pt.dot(x, pm.Normal("beta", 0, pt.exp(pm.Flat("log_tau")), shape=10))
        mee.Balance("y", mu, noise="auto", observed=x @ beta + rng.uniform(-0.2, 0.2, 200))
        scales = mee.fit().scales
    assert_allclose(np.exp(scales["log_tau"]), np.sqrt(np.mean(beta**2)), rtol=0.02)
    assert_allclose(scales["y"], 0.2, rtol=0.25)


def test_symmetric_bounds_are_a_scale():
    with pm.Model():
        reach = pm.HalfNormal("reach")
        effects = pm.Uniform("u", -reach, reach, shape=8)
        pm.Normal("y", 1 + 2 * X + effects[GROUP], 0.4, observed=Y)
        fit = mee.fit()
    assert 1 < fit.scales["reach"] / abs(fit.mean["u"]).max() < 2


def regression(x, y, noise):
    with pm.Model() as model:
        beta = pm.Uniform("beta", -5, 5, shape=x.shape[1])
        mee.Balance("y", pt.dot(x, beta), noise=noise, observed=y)
    return model


def test_automatic_width_is_the_largest_left_out_residual():
    rng = np.random.default_rng(2)
    x = rng.normal(size=(20, 2))
    y = x @ [1, -2] + rng.uniform(-0.5, 0.5, 20)
    fit = mee.fit(regression(x, y, "auto"))
    width = float(fit.scales["y"])
    left_out = [
        y[t] - mee.fit(regression(x, np.where(np.arange(20) == t, np.nan, y), width)).fitted["y"][t]
        for t in range(20)
    ]
    assert np.abs(left_out).max() == pytest.approx(width, rel=5e-3)
    xr.testing.assert_allclose(fit.mean, mee.fit(regression(x, y, width)).mean)
    assert f"y ± {width:.4g}" in repr(fit)


def test_automatic_width_halves_the_error_of_least_squares_under_uniform_noise():
    rng, truth, errors = np.random.default_rng(3), np.array([1, -2, 0.5]), []
    for _ in range(6):
        x = rng.normal(size=(1000, 3))
        y = x @ truth + rng.uniform(-1, 1, 1000)
        ours = mee.fit(regression(x, y, "auto")).mean["beta"]
        errors.append([ours - truth, np.linalg.lstsq(x, y)[0] - truth])
    ours, least_squares = np.sqrt(np.mean(np.square(errors), axis=(0, 2)))
    assert ours < 0.5 * least_squares


def test_automatic_widths_of_two_nonlinear_balances():
    rng, t = np.random.default_rng(4), np.linspace(0, 3, 40)
    with pm.Model():
        mu = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 3) * t)
        for name, width in [("fine", 0.05), ("coarse", 0.5)]:
            y = 2 * np.exp(-0.7 * t) + rng.uniform(-width, width, 40)
            mee.Balance(name, mu, noise="auto", observed=y)
        assert_allclose(mee.fit().scales.to_dataarray(), [0.05, 0.5], rtol=0.3)


def test_row_with_a_parameter_of_its_own_does_not_set_the_width():
    rng = np.random.default_rng(5)
    x = np.column_stack([rng.normal(size=40), np.arange(40) == 0])
    y = x @ [1, 4] + rng.uniform(-0.1, 0.1, 40)
    assert_allclose(mee.fit(regression(x, y, "auto")).scales["y"], 0.1, rtol=0.3)


@pytest.mark.parametrize("automatic", [True, False])
@pytest.mark.parametrize(("columns", "width"), [(30, 0.15), (2, 0)], ids=["wide", "noiseless"])
def test_noise_that_the_data_cannot_show_is_asked_for(automatic, columns, width):
    rng = np.random.default_rng(6)
    x = rng.normal(size=(12, columns))
    y = x @ rng.uniform(-2, 2, columns) + rng.uniform(-width, width, 12)
    with pm.Model():
        noise = "auto" if automatic else pm.Normal.dist(0, pm.HalfNormal("sigma"))
        mee.Balance(
            "y", pt.dot(x, pm.Uniform("beta", -5, 5, shape=columns)), noise=noise, observed=y
        )
        with pytest.raises(mee.ModelError, match="noise of 'y' from its signal"):
            mee.fit()


def test_scales_that_only_add_up_are_refused():
    with pm.Model():
        effect = pm.Normal("u", 0, pm.HalfNormal("tau"), shape=48)
        pm.Normal("y", effect, pm.HalfNormal("sigma"), observed=Y)
        with pytest.raises(mee.ModelError, match="noise of 'y' from its signal"):
            mee.fit()


@settings(max_examples=8, derandomize=True, deadline=None, database=None)
@given(seed=st.integers(0, 1000), power=st.integers(-15, 15), automatic=st.booleans())
def test_scales_follow_the_units_and_ignore_the_order_of_rows(seed, power, automatic):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(25, 2))
    y = x @ [1, -2] + rng.uniform(-0.3, 0.3, 25)

    def scale(unit, order):
        with pm.Model():
            noise = "auto" if automatic else pm.Normal.dist(0, pm.HalfNormal("sigma", unit))
            mu = pt.dot(unit * x[order], pm.Uniform("beta", -5, 5, shape=2))
            mee.Balance("y", mu, noise=noise, observed=unit * y[order])
            return mee.fit().scales.to_dataarray().item() / unit

    assert_allclose(scale(10.0**power, rng.permutation(25)), scale(1.0, slice(None)), rtol=1e-4)
