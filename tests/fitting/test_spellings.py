"""Equal models give equal fits, and what merely multiplies something is no scale."""

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose

import pymc_mee as mee
from pymc_mee._fitting.empirical_bayes import maximize_evidence
from pymc_mee._model.read import read_model
from pymc_mee._numerics.solver import solve

RNG = np.random.default_rng(0)
X, GROUP = RNG.normal(size=48), np.arange(48) % 8
Y = 1 + 1.5 * RNG.normal(size=8)[GROUP] + 0.4 * RNG.normal(size=48)
ROOT = np.linalg.cholesky([[1, 0.5], [0.5, 1]])


def offsets(shape=8):
    return pm.Normal("z", shape=shape)


SPREADS = {
    "sd": lambda: pm.LogNormal("s", 0, 0.7),
    "log variance": lambda: pt.exp(pm.Normal("s", 0, 1.4) / 2),
    "variance": lambda: pt.sqrt(pm.LogNormal("s", 0, 1.4)),
    "precision": lambda: 1 / pt.sqrt(pm.LogNormal("s", 0, 1.4)),
    "decibels": lambda: 10 ** (pm.Normal("s", 0, 14 / np.log(10)) / 20),
    "standardised": lambda: pt.exp(0.7 * pm.Normal("s")),
    "inverse": lambda: 1 / pm.LogNormal("s", 0, 0.7),
}
EFFECTS = {
    "centred": lambda tau: pm.Normal("z", 0, tau, shape=8)[GROUP],
    "indexed after": lambda tau: pm.Deterministic("u", tau * offsets())[GROUP],
    "indexed before": lambda tau: offsets()[GROUP] * tau,
    "divided": lambda tau: offsets()[GROUP] / (1 / tau),
    "in the design": lambda tau: (tau * np.eye(8)[GROUP]) @ offsets(),
    "twice": lambda tau: pt.sqrt(tau) * (pt.sqrt(tau) * offsets())[GROUP],
    "wider offsets": lambda tau: tau / 3 * pm.Normal("z", 0, 3, shape=8)[GROUP],
}


def fit_of(spread, effects):
    with pm.Model():
        tau = pm.Deterministic("tau", spread())
        pm.Normal("y", pm.Normal("level", 0, 5) + effects(tau), pm.HalfNormal("sigma"), observed=Y)
        fit = mee.fit()
    tau = fit.sample(1, chains=1)["posterior"]["tau"].item()
    return np.r_[tau, fit.scales["sigma"], fit.fitted["y"]]


@pytest.fixture(scope="module")
def centred():
    return fit_of(SPREADS["sd"], EFFECTS["centred"])


@pytest.mark.parametrize(("spread", "effects"), list(zip(SPREADS, reversed(EFFECTS), strict=True)))
def test_spelling_does_not_change_the_fit(centred, spread, effects):
    assert_allclose(fit_of(SPREADS[spread], EFFECTS[effects]), centred, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("effects", ["centred", "divided"])
def test_spread_that_is_no_power_of_its_variable(effects):
    def through_softplus():
        return pt.softplus(pm.Truncated("s", pm.Logistic.dist(), lower=-30))

    # The softplus of a logistic variable is exponential.
    expected = fit_of(lambda: pm.Exponential("s", 1), EFFECTS["centred"])
    assert_allclose(fit_of(through_softplus, EFFECTS[effects]), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(
    "effects",
    [
        lambda m, s: pm.Uniform("z", m - s, m + s, shape=8),
        lambda m, s: pm.Uniform("z", m - 2 * s / 2, 2 * s / 2 + m, shape=8),
        lambda m, s: m + pm.Uniform("z", -s, s, shape=8),
        lambda m, s: m + pm.Uniform("z", -0.3 * (s / 0.3), 3 * (0.1 * (s / 0.3)), shape=8),
        lambda m, s: pm.Uniform("z", -s + m, m - s + 2 * s, shape=8),
        lambda m, s: pm.Uniform("z", m - pt.sqrt(s**2), pt.sqrt(s**2) + m, shape=8),
        lambda m, s: pm.Uniform("z", (x := pm.Data("x", np.ones(8))) * m - s, s + x * m),
        lambda m, s: pm.Uniform("z", -s * (x := pm.Data("x", np.ones(8))) + m, m + x * s),
        lambda m, s: pm.Uniform("z", (m - s) * (x := pm.Data("x", np.ones(8))), x * m + x * s),
        lambda m, s: pm.Uniform("z", -s / (x := pm.Data("x", np.ones(8))) + m, m + s / x),
        lambda m, s: m + pm.Uniform("z", (-s)[None, None], s[None, None], shape=(8, 1))[:, 0],
    ],
)
def test_a_uniform_about_a_level_is_a_stretch(effects):
    def answers(effects):
        with pm.Model():
            levels = effects(pm.Normal("m", 0, 5), pm.HalfNormal("s", 3))
            pm.Normal("y", levels[GROUP], 0.4, observed=Y)
            fit = mee.fit()
        return np.r_[fit.scales["s"], fit.estimate["m"], fit.fitted["y"]]

    expected = answers(lambda m, s: m + s * pm.Uniform("z", -1, 1, shape=8))
    assert_allclose(answers(effects), expected, rtol=1e-4, atol=1e-5)


def test_a_half_width_may_also_spread_the_centre():
    def scale(effects):
        with pm.Model():
            s = pm.HalfNormal("s", 3)
            pm.Normal("y", effects(s * pm.Normal("m"), s)[GROUP], 0.4, observed=Y)
            return mee.fit().scales["s"]

    expected = scale(lambda m, s: m + s * pm.Uniform("z", -1, 1, shape=8))
    assert_allclose(scale(lambda m, s: pm.Uniform("z", m - s, m + s, shape=8)), expected, rtol=1e-4)


def test_bounds_that_mirror_each_other_only_on_these_data_keep_their_centre():
    with pm.Model():
        s, above = pm.Uniform("s", 1, 2), pm.Data("above", 1.0)
        z = pm.Uniform("z", -s, above * s, shape=8)
        pm.Deterministic("top", z.max())
        pm.Normal("y", z[GROUP], 0.4, observed=Y)
        fit = mee.fit()
    draws = fit.predict({"above": 0.0}, random_seed=1)["predictions"]["top"]
    assert draws.max() <= 0


def test_spelling_does_not_change_the_scales_of_a_curve():
    rng, t = np.random.default_rng(1), np.arange(48) // 8 / 2
    y = 3 * np.exp(-np.exp(0.3 * rng.normal(size=8))[GROUP] * t) + 0.05 * rng.normal(size=48)

    def spreads(spread, effects, to_tau):
        with pm.Model() as model:
            rate = pt.exp(pm.Uniform("level", -2, 2) + EFFECTS[effects](SPREADS[spread]()))
            pm.Normal(
                "y", pm.Uniform("a", 0, 9) * pt.exp(-rate * t), pm.HalfNormal("sigma"), observed=y
            )
        found, _ = maximize_evidence(read_model(model), solve)
        return [to_tau(found["s"]), found["sigma"]]

    centred = spreads("sd", "centred", float)
    assert_allclose(centred, [0.3, 0.05], rtol=0.35)
    assert_allclose(spreads("log variance", "divided", lambda h: np.exp(h / 2)), centred, rtol=1e-3)


def positive(name="s", **options):
    return pm.HalfNormal(name, **options)


def correlated_by_hand():
    first, second, rho = offsets(), pm.Normal("w", shape=8), pm.Uniform("rho", -1, 1)
    slopes = positive("t") * (rho * first + pt.sqrt(1 - rho**2) * second)
    return (positive() * first)[GROUP] + slopes[GROUP] * X


def walk_by_scan():
    def step(z, last, tau):
        return last + tau * z

    return pytensor.scan(step, [offsets()], [pt.zeros(())], [positive()], return_updates=False)[
        GROUP
    ]


ROLES = {
    "vector": (lambda: positive(shape=2)[GROUP % 2] * offsets()[GROUP], {"s"}),
    "horseshoe": (
        lambda: (positive() * pm.HalfCauchy("t", 1, shape=8) * offsets())[GROUP],
        {"s", "t"},
    ),
    "two terms": (
        lambda: positive() * (offsets()[GROUP] + pm.Normal("w", shape=3)[GROUP % 3]),
        {"s"},
    ),
    "zero sum": (lambda: positive() * pm.ZeroSumNormal("z", shape=8)[GROUP], {"s"}),
    "positive offsets": (lambda: positive() * positive("z", shape=8)[GROUP], {"s"}),
    "in a curve": (
        lambda: pm.Normal("a", shape=8)[GROUP] * pt.exp((positive() * offsets())[GROUP] * X),
        {"s"},
    ),
    "correlated": (
        lambda: ((offsets((8, 2)) @ ROOT.T * positive(shape=2))[GROUP] * np.c_[1 + 0 * X, X]).sum(
            1
        ),
        {"s"},
    ),
    "correlated by hand": (correlated_by_hand, {"s", "t", "rho"}),
    "scan": (walk_by_scan, {"s"}),
    "slope": (lambda: positive() * (X - offsets()[GROUP]), set()),
    "amplitude": (lambda: positive() * (1 + offsets()[GROUP]), set()),
    "amplitude of a wave": (lambda: positive() * pt.sin(offsets()[GROUP] * X), set()),
    "offsets off zero": (lambda: positive() * pm.Normal("z", 1, 1, shape=8)[GROUP], set()),
    "discriminations": (lambda: positive(shape=3)[np.arange(48) % 3] * offsets()[GROUP], set()),
    "either sign": (lambda: pm.Normal("s", 2, 0.1) * offsets()[GROUP], set()),
    "rate": (lambda: offsets()[GROUP] * pt.exp(-positive() * X), set()),
    "also a level": (lambda: (tau := positive()) + tau * offsets()[GROUP], set()),
    "offsets used twice": (lambda: positive() * (z := offsets()[GROUP]) + pt.tanh(z), set()),
    "total of shares": (lambda: positive() * pm.Dirichlet("z", np.ones(8))[GROUP], set()),
    "inclusion": (lambda: (pm.Bernoulli("s", 0.5, shape=8) * offsets())[GROUP], set()),
    "one number": (lambda: pm.Uniform("s", 0, 2) * offsets(()) * X, set()),
    "one number, centred": (lambda: pm.Normal("z", 0, pm.Uniform("s", 0, 2)) * X, set()),
}


@pytest.mark.parametrize(("curve", "expected"), ROLES.values(), ids=ROLES)
def test_scale_is_what_only_sets_a_spread(curve, expected):
    with pm.Model() as model:
        pm.Normal("y", curve(), 0.4, observed=Y)
    description = read_model(model)
    assert set(description.scales) == expected
    assert description.random_effects.any() == bool(expected)


def hierarchy():
    with pm.Model() as model:
        tau = pm.Deterministic("tau", pm.Uniform("s", 0, 3))
        level = pm.Uniform("level", -5, 5)
        pm.Uniform("unused")
        pm.Normal("y", level + tau * pm.Uniform("z", -1, 1, shape=2)[GROUP % 2], 1, observed=Y)
    return model


def test_named_scales_replace_those_found():
    assert list(mee.fit(hierarchy()).scales) == ["s"]
    tilted = mee.sample(20, model=hierarchy(), scales=[], random_seed=0)
    assert tilted["posterior"]["s"].std() > 0.1
    with pm.Model():
        slope = pm.Normal("slope", 0, 0.2)
        pm.Normal("y", pm.Normal("level", 0, 5) + slope * X, 1, observed=Y - X)
        found = mee.fit(scales="slope").scales["slope"]
    precision = np.linalg.inv(25 + np.eye(48))
    assert_allclose(found, X @ precision @ (Y - X) / (X @ precision @ X + 25), rtol=1e-4)


@pytest.mark.parametrize(
    ("scales", "message"),
    [
        (["tau"], "'tau', which is not a free variable.*'s', 'level'"),
        (["unused"], "no observation depends on"),
        ({"s": 1.0}, "must list the names"),
        (True, "must list the names"),
    ],
)
def test_bad_names_of_scales(scales, message):
    with pytest.raises(mee.ModelError, match=message):
        mee.fit(hierarchy(), scales=scales)
