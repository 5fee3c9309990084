import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize

import pymc_mee as mee
from pymc_mee._results.uncertainty import sandwich

X = np.linspace(0, 3, 30)
Y = 2 * np.exp(-0.8 * X) + np.random.default_rng(0).normal(0, 0.05, 30)


@pytest.fixture(scope="module")
def decay():
    with pm.Model() as model:
        curve = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 3) * pm.Data("x", X))
        pm.Normal("y", curve, 0.05, observed=Y, shape=curve.shape)
        return model, mee.fit(random_seed=0)


def flat(tree, names):
    return np.column_stack([tree.posterior[x].stack(sample=("chain", "draw")).T for x in names])


@pytest.mark.parametrize("most_compressed", [1500, 0])
def test_draws_have_the_estimates_covariance(decay, most_compressed, monkeypatch):
    monkeypatch.setattr(sandwich, "_MOST_COMPRESSED", most_compressed)
    result = mee.fit(decay[0], start=decay[1])
    tree, table = result.sample(2000, of="estimate", random_seed=1), result.summary()
    draws = flat(tree, "ab")
    assert np.all(abs(draws.mean(axis=0) - table.estimate) < 0.05 * table.stderr)
    np.testing.assert_allclose(np.cov(draws.T), result.cov(), rtol=0.08)
    assert tree.posterior.attrs["draws_of"] == "estimate"
    assert result.sample(5).posterior.attrs["draws_of"] == "ensemble"


def test_pymc_predicts_from_the_draws_as_we_do(decay):
    model, result = decay
    ours = result.predict(of="estimate", random_seed=1).predictions["y"]
    theirs = pm.sample_posterior_predictive(
        result.sample(500, of="estimate", random_seed=2),
        model=model,
        random_seed=3,
        progressbar=False,
        compile_kwargs={"mode": "FAST_COMPILE"},
    ).posterior_predictive["y"]
    expected = np.hypot(result.summary("y").stderr, 0.05)
    for drawn in ours, theirs:
        np.testing.assert_allclose(drawn.std(("chain", "draw")), expected, rtol=0.08)


@pytest.mark.parametrize("most_compressed", [1500, 0])
@pytest.mark.parametrize("seed", range(3))
def test_draws_keep_their_bounds_and_exact_totals(seed, most_compressed, monkeypatch):
    monkeypatch.setattr(sandwich, "_MOST_COMPRESSED", most_compressed)
    truth = np.random.default_rng(seed).dirichlet(np.full(12, 0.5)).reshape(3, 4)
    with pm.Model():
        cells = pm.Uniform("cells", 0, 1, shape=(3, 4))
        mee.Balance("rows", cells.sum(1), noise=0, observed=truth.sum(1))
        mee.Balance("columns", cells.sum(0), noise=0, observed=truth.sum(0))
        result = mee.fit()
    draws = result.sample(300, chains=1, of="estimate", random_seed=0).posterior["cells"][0].values
    assert draws.min() >= 0
    assert np.mean(draws == 0) < 0.01
    for axis in (0, 1):
        assert abs(draws.sum(1 + axis) - truth.sum(axis)).max() < 1e-9
    rows, columns = truth.sum(1)[:, None], truth.sum(0)
    frechet = np.minimum(rows, columns) - np.maximum(rows + columns - 1, 0)  # each cell's range
    assert np.all(draws.std(axis=0) > 0.1 * frechet)


def test_draws_follow_a_curved_valley():
    with pm.Model():
        slope = pm.Uniform("a", 0.2, 3) * pm.Uniform("b", 0.2, 3)
        pm.Normal("y", slope * X, 0.05, observed=X + Y - 2 * np.exp(-0.8 * X))
        a, b = flat(mee.fit(random_seed=0).sample(of="estimate", random_seed=0), "ab").T
    assert a.std() > 0.2
    assert np.std(a * b) < 3 * 0.05 / np.linalg.norm(X)


def test_the_estimate_is_cross_validated_as_least_squares_is(decay):
    def left_out(row):
        kept = np.arange(30) != row
        a, b = optimize.curve_fit(lambda x, a, b: a * np.exp(-b * x), X[kept], Y[kept])[0]
        return a * np.exp(-b * X[row])

    predicted = decay[1].loo(of="estimate").predicted["y"]
    np.testing.assert_allclose(predicted, list(map(left_out, range(30))), atol=2e-3)


def test_compare_scores_both_answers(decay):
    table = mee.compare({"MEE": decay[1]}, of=["estimate", "ensemble"], folds=5, random_seed=0)
    assert list(table.index) == ["MEE estimate", "MEE ensemble"]
    # A Normal forecast of the right sd has a CRPS of sd / √π.
    assert table.crps.iloc[0] == pytest.approx(0.05 / np.pi**0.5, rel=0.25)
    assert table.crps.iloc[1] > 2 * table.crps.iloc[0]


def test_an_unknown_answer_is_refused(decay):
    for call in decay[1].sample, decay[1].predict, decay[1].loo:
        with pytest.raises(mee.ModelError, match='"ensemble" or "estimate"'):
            call(of="posterior")


@pytest.mark.parametrize("spread", [lambda h: h, lambda h: pt.softplus(h - 1)])
def test_scales_have_errors_and_draws_that_leave_the_effects_in_place(spread):
    rng, group = np.random.default_rng(0), np.arange(200) % 20
    with pm.Model():
        tau = pm.Deterministic("tau", spread(pm.HalfNormal("h", 100)))
        effect = pm.Deterministic("effect", tau * pm.Normal("z", 0, 1, shape=20))
        observed = rng.normal(0, 2, 20)[group] + rng.normal(0, 0.1, 200)
        pm.Normal("y", effect[group], pm.HalfNormal("sigma", 100), observed=observed)
        result = mee.fit(random_seed=0)
    table = result.summary(["tau", "sigma", "effect"])
    # The log of a Normal sd from n degrees of freedom has the error 1 / √(2n).
    relative = (table.stderr / table.estimate)[["tau", "sigma"]]
    np.testing.assert_allclose(relative, [38**-0.5, 358**-0.5], rtol=0.05)
    row = table.loc["sigma"]
    assert row.upper / row.estimate == pytest.approx(np.exp(1.96 * relative["sigma"]), rel=1e-3)
    np.testing.assert_allclose(np.diag(result.cov(["tau", "sigma", "effect"])), table.stderr**2)

    tree = result.sample(of="estimate", random_seed=0)
    drawn = flat(tree, ["tau", "sigma", "effect"])
    np.testing.assert_allclose(drawn.std(axis=0), table.stderr, rtol=0.08)
    noise = tree.posterior_predictive["y"].values - tree.posterior["effect"].values[..., group]
    assert np.corrcoef(noise.std(axis=-1).ravel(), drawn[:, 1])[0, 1] > 0.6


def test_the_estimate_follows_data_far_into_a_priors_tail():
    x = np.linspace(0, 3, 100)
    observed = 2 / (1 + np.exp(-2 * (x - 1.5))) + np.random.default_rng(0).normal(0, 0.003, 100)
    with pm.Model():
        pm.Normal("y", 2 * pt.sigmoid(pm.Normal("b", 0, 0.1) * (x - 1.5)), 0.003, observed=observed)
        row = mee.fit(random_seed=0).summary().loc["b"]
    assert row.estimate == pytest.approx(2, abs=0.01)
    assert row.lower < row.estimate < row.upper
