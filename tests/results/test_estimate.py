import tracemalloc

import cloudpickle
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import optimize, special

import pymc_mee as mee

X = np.linspace(0, 3, 30)
NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 30)
DECAY = 2 * np.exp(-0.8 * X) + NOISE


def decay(a=(0, 5), b=(0, 3)):
    return pm.Uniform("a", *a) * pt.exp(-pm.Uniform("b", *b) * X)


def values(dataset):
    return np.concatenate([x.to_numpy().ravel() for x in dataset.values()])


@pytest.mark.parametrize(
    "prior",
    [
        lambda: pm.Uniform("beta", -5, 5, dims="term"),
        lambda: mee.Points("beta", [-5, 0, 5], dims="term"),
        lambda: pm.Beta("beta", 2, 3, dims="term"),
        lambda: pm.Dirichlet("beta", np.ones(2), dims="term"),
    ],
)
def test_linear_estimate_is_the_mean(prior):
    with pm.Model(coords={"term": ["level", "slope"]}):
        mee.Balance("y", np.c_[X**0, X] @ prior(), noise=0.3, observed=0.4 + 0.6 * X + NOISE)
        result = mee.fit(random_seed=0)
    xr.testing.assert_equal(result.estimate, result.mean)
    assert np.isfinite(result.stderr["beta"]).all()


def test_estimate_is_weighted_least_squares_on_the_fitted_curve():
    width, observed = np.linspace(0.15, 0.6, 30), np.where(X[4] == X, np.nan, DECAY)
    with pm.Model():
        mee.Balance("y", decay(), noise=width, observed=observed)
        pm.Normal("unused", 3, 1)
        result = mee.fit(random_seed=0)
    target, present = result.fitted["y"].to_numpy(), ~np.isnan(observed)
    expected = optimize.least_squares(
        lambda p: ((p[0] * np.exp(-p[1] * X) - target) / width)[present], [1, 1], ftol=1e-14
    ).x
    np.testing.assert_allclose(values(result.estimate), [*expected, 3], rtol=1e-6)
    assert result.summary()["note"].tolist() == [
        "",
        "",
        "holds only if the truth resembles a draw from the prior",
    ]
    xr.testing.assert_allclose(
        cloudpickle.loads(cloudpickle.dumps(result)).estimate, result.estimate
    )


@pytest.mark.parametrize("noise", [0.2, 1.5, 5.0])
def test_search_is_global_among_many_modes(noise):
    with pm.Model():
        curve = pm.Uniform("a", 0.5, 2) * pt.sin(pm.Uniform("w", 0.5, 25) * X)
        mee.Balance("y", curve, noise=noise, observed=np.sin(17.3 * X) + NOISE)
        result = mee.fit(random_seed=0)
    target, (a, w) = result.fitted["y"].to_numpy(), values(result.estimate)
    waves = np.sin(np.linspace(0.5, 25, 20_000)[:, None] * X)
    best = np.clip(waves @ target / np.sum(waves**2, axis=1), 0.5, 2)[:, None] * waves
    least = np.sum((best - target) ** 2, axis=1).min()
    assert np.sum((a * np.sin(w * X) - target) ** 2) <= least + 1e-9


def test_exchangeable_terms_do_not_collapse_to_their_common_mean():
    with pm.Model():
        centres = pm.Uniform("centres", 0, 3, shape=2)
        observed = np.exp(-8 * (X[:, None] - [0.7, 2.1]) ** 2).sum(axis=1) + NOISE
        curve = pt.exp(-8 * (X[:, None] - centres) ** 2).sum(axis=1)
        mee.Balance("y", curve, noise=0.2, observed=observed)
        result = mee.fit(random_seed=0)
    np.testing.assert_allclose(np.sort(result.estimate["centres"]), [0.7, 2.1], atol=0.03)


def test_blocks_are_estimated_as_if_alone():
    with pm.Model():
        mee.Balance("y", decay(), noise=0.2, observed=DECAY)
        alone = mee.fit(random_seed=0)
        mee.Balance("z", pm.Uniform("c", 0, 2) * X, noise=0.2, observed=X + NOISE)
        mee.Balance("w", X ** pm.Uniform("d", 0.5, 2), noise=0.2, observed=X + NOISE)
        together = mee.fit(random_seed=0)
    np.testing.assert_allclose(values(together.estimate)[:2], values(alone.estimate), rtol=1e-5)
    assert together.estimate["c"] == together.mean["c"]
    np.testing.assert_allclose(values(together.stderr)[:2], values(alone.stderr), rtol=1e-4)


def test_discrete_parameter_takes_one_of_its_levels():
    with pm.Model():
        step = pm.Uniform("jump", 0, 3) * (np.arange(30) >= pm.DiscreteUniform("at", 0, 29))
        mee.Balance("y", step, noise=0.6, observed=(np.arange(30) >= 11) + NOISE)
        table = mee.fit(random_seed=0).summary()
    assert table.loc["at", "estimate"] == 11
    assert table.loc["at", "note"] == "discrete"
    assert table.loc["jump", "estimate"] == pytest.approx(1, abs=0.1)


def test_estimate_stays_on_a_simplex():
    with pm.Model():
        shares = pm.Dirichlet("shares", np.ones(3))
        curve = pt.exp(np.c_[X / 2, np.sin(3 * X), -X] @ shares)
        observed = np.exp(np.c_[X / 2, np.sin(3 * X), -X] @ [0.5, 0.3, 0.2]) + NOISE
        mee.Balance("y", curve, noise=0.2, observed=observed)
        found = mee.fit(random_seed=0).estimate["shares"]
    assert float(found.sum()) == pytest.approx(1)
    np.testing.assert_allclose(found, [0.5, 0.3, 0.2], atol=0.03)


@pytest.mark.parametrize("noise", [0, (0, np.inf)])
def test_estimate_obeys_a_restriction(noise):
    with pm.Model() as model:
        mee.Balance("y", decay(), noise=0.3, observed=DECAY)
        mee.Balance("product", model["a"] * model["b"], noise=noise, observed=1.5)
        result = mee.fit(random_seed=0)
    assert np.prod(values(result.estimate)) == pytest.approx(1.5, rel=1e-6)
    assert np.isfinite(values(result.stderr)).all()


def correlated():
    return pm.MvNormal.dist(np.zeros(30), 0.01 * 0.5 ** np.abs(np.subtract.outer(X, X) * 10))


@pytest.mark.parametrize(
    ("noise", "bounds", "restricted", "weight"),
    [
        (lambda: 0.15, (0, 3), False, 0.5),
        (lambda: 0.3, (0, 3), True, 0.8),
        (correlated, (0, 3), False, 0.3),
    ],
)
def test_the_linearised_estimate_follows_refits(noise, bounds, restricted, weight):
    def fitted(shift):
        with pm.Model() as model:
            curve = decay(b=bounds) + pm.Uniform("c", -1, 1)
            mee.Balance("y", curve, noise=noise(), observed=DECAY + shift)
            if restricted:
                mee.Balance("product", model["a"] * model["b"], noise=0, observed=1.5)
            return mee.fit(tol=1e-9, entropy_weight=weight, random_seed=0)

    step = 2e-4 * np.random.default_rng(1).normal(size=30)
    above, below = (values(fitted(sign * step).estimate) for sign in (1, -1))
    linear = fitted(0)._uncertainty.linear
    change, response = np.append(step, [0] * restricted), linear.response(np.eye(3))
    # The gain is Gauss and Newton's, which leaves out the curve's second derivatives.
    expected = (above - below) / 2
    np.testing.assert_allclose(change @ response.noise, expected, atol=0.05 * abs(expected).max())

    rng = np.random.default_rng(2)
    noise, gap, prior = (rng.normal(size=(n, 1)) for n in (len(change), len(change), 3))
    adjoint = response.noise.T @ noise + response.gap.T @ gap + response.prior.T @ prior
    np.testing.assert_allclose(linear.error(noise, gap, prior), adjoint, rtol=1e-6)


@pytest.mark.parametrize("unit", [1e4, 1e5, 1e7])
def test_the_estimate_is_found_at_the_edge_of_a_plateau(unit):
    with pm.Model():
        curve = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 2) * unit * X)
        mee.Balance("y", curve, noise=0.2, observed=DECAY)
        table = mee.fit(random_seed=0).summary()
    assert table.estimate["b"] * unit == pytest.approx(0.8, abs=0.06)
    assert 0.01 < table.stderr["b"] * unit < 0.06
    assert not table.at_bound.any()


def test_resamples_keep_the_labels_of_like_components():
    t = np.linspace(0, 6, 50)
    observed = np.sin(np.outer(t, [1, 3])) @ [2, 1] + np.random.default_rng(0).normal(0, 0.05, 50)
    with pm.Model():
        waves = pt.sin(t[:, None] * pm.Uniform("pace", 0.5, 4, shape=2))
        pm.Normal("y", waves @ pm.Uniform("size", 0, 3, shape=2), 0.05, observed=observed)
        result = mee.fit(random_seed=0)
    drawn = result.bootstrap(12, random_seed=0)
    assert abs(drawn.estimate - result.estimate).to_dataarray().max() < 0.1


def test_the_place_of_a_step_is_known_to_the_gap_between_rows():
    x = np.arange(20) + 0.5
    with pm.Model():
        pm.Normal("y", 1.0 * (x > pm.Uniform("place", 0, 20)), 0.1, observed=1.0 * (x > 7))
        row = mee.fit(random_seed=0).summary().loc["place"]
    assert row.lower < 7 < row.upper
    assert 0.25 < row.stderr < 0.6  # the sd of a uniform law on the gap, seen from within it


def test_a_tie_goes_to_the_centre_of_the_ensemble():
    with pm.Model():
        product = pm.Uniform("a", 0, 3) * pm.Uniform("b", 0, 3)
        pm.Normal("y", pt.exp(-product * X), 0.06, observed=DECAY / 2)
        result = mee.fit(random_seed=0)
    assert float(result.estimate["a"]) == pytest.approx(float(result.estimate["b"]), rel=1e-2)


def test_a_step_whose_place_is_free_leaves_its_height_exact():
    with pm.Model():
        step = pm.Uniform("height", -3, 3) * (pm.Uniform("place", 0, 3) < X)
        pm.Normal("y", step + pm.Uniform("level", -3, 3), 0.3, observed=(X > 0.7) + NOISE)
        result = mee.fit(random_seed=0)
    height, place, level = values(result.estimate)
    expected = np.polyfit(1.0 * (place < X), result.fitted["y"], 1)
    np.testing.assert_allclose([height, level], expected, atol=1e-6)


@pytest.mark.parametrize("shared", ["level", "rate"])
def test_groups_that_share_a_parameter_are_at_least_squares(shared):
    rng, x, groups = np.random.default_rng(0), X[::5], 12
    observed = rng.uniform(1, 3, (groups, 1)) * np.exp(-x) + rng.normal(0, 0.05, (groups, 6))
    with pm.Model():
        start = pm.Uniform("start", 0, 5, shape=(groups, 1))
        rate = pm.Uniform("rate", 0, 3, shape=(1 if shared == "rate" else groups, 1))
        pm.Normal("y", start * pt.exp(-rate * x) + pm.Uniform("c", -1, 1), 0.05, observed=observed)
        result = mee.fit(random_seed=0)

    def gaps(p):
        curve = p[:groups, None] * np.exp(-p[groups:-1, None] * x) + p[-1]
        return (curve - result.fitted["y"].to_numpy()).ravel()

    expected = optimize.least_squares(gaps, values(result.mean), ftol=1e-14, xtol=1e-14).x
    np.testing.assert_allclose(values(result.estimate), expected, atol=1e-6)


def test_thousands_of_offsets_need_no_dense_matrix():
    rng, group = np.random.default_rng(0), np.arange(3000).repeat(4)
    x = rng.uniform(0, 3, len(group))
    observed = rng.normal(size=3000)[group] + np.exp(-0.8 * x) + rng.normal(0, 0.06, len(x))
    with pm.Model():
        mean = pm.Uniform("offset", -9, 9, shape=3000)[group] + pt.exp(-pm.Uniform("b", 0, 3) * x)
        pm.Normal("y", mean, 0.06, observed=observed)
        result = mee.fit(random_seed=0)
    tracemalloc.start()
    rate, peak = float(result.estimate["b"]), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert rate == pytest.approx(0.8, abs=0.03)
    assert peak < 8 * 3000 * len(x) / 2


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma"])
def test_under_a_likelihood_the_estimate_is_nearest_in_kl(family):
    t, rng = np.linspace(0, 10, 60), np.random.default_rng(1)
    true = 9 * np.exp(-0.6 * t) + 0.7
    with pm.Model():
        mu = pm.Uniform("a", 0, 14) * pt.exp(-pm.Uniform("b", 0, 3) * t) + pm.Uniform("c", 0.1, 5)
        if family == "poisson":
            pm.Poisson("y", mu, observed=rng.poisson(true))
        elif family == "binomial":
            pm.Binomial("y", 20, mu / 20, observed=rng.binomial(20, true / 20))
        else:
            pm.Gamma("y", 4, 4 / mu, observed=rng.gamma(4, true / 4))
        result = mee.fit(random_seed=0)
    fitted = result.fitted["y"].to_numpy()

    def divergence(p):
        mean = p[0] * np.exp(-p[1] * t) + p[2]
        if family == "gamma":
            return np.sum(fitted / mean - np.log(fitted / mean) - 1)
        misses = special.kl_div(20 - fitted, 20 - mean) * (family == "binomial")
        return np.sum(special.kl_div(fitted, mean) + misses)

    options = {"xatol": 1e-8, "fatol": 1e-14}
    nearest = optimize.minimize(divergence, [9, 0.6, 0.7], method="Nelder-Mead", options=options).x
    np.testing.assert_allclose(values(result.estimate), nearest, rtol=1e-5)
