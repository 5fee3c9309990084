"""Moments of instruments, against two-stage least squares and GMM."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, stats

import pymc_mee as mee

RNG = np.random.default_rng(1)
R = 400
Z = np.column_stack([np.ones(R), RNG.normal(size=(R, 3))])
SHOCK = RNG.uniform(-1, 1, R)
X = np.column_stack([np.ones(R), Z[:, 1:] @ [0.5, 0.4, 0.3] + SHOCK])
ERRORS = (SHOCK + RNG.uniform(-1, 1, R)) * np.where(Z[:, 1] > 0, 1, 0.5)
Y = X @ [1, 2] + ERRORS
PROJECTED = Z @ np.linalg.lstsq(Z, X)[0]
GAIN = np.linalg.pinv(PROJECTED)
RESIDUALS = Y - X @ GAIN @ Y
STDERR = np.sqrt(GAIN**2 @ RESIDUALS**2 * R / (R - 2))


def fit_of(noise=lambda: pm.Normal.dist(0, 5), instruments=Z, observed=Y):
    with pm.Model():
        line = pm.Data("x", X) @ pm.Normal("b", 0, 1e4, shape=2)
        mee.Balance("y", line, noise=noise(), observed=observed, instruments=instruments)
        return mee.fit(progressbar=False)


def test_normal_noise_gives_two_stage_least_squares():
    fit, groups = fit_of(), np.arange(R) // 8
    assert_allclose(fit.estimate["b"], GAIN @ Y, atol=1e-7)
    assert_allclose(fit.stderr["b"], STDERR, rtol=1e-5)
    assert_allclose(fit.fitted["y"], Y - RESIDUALS, atol=1e-6)
    assert_allclose(fit.multipliers["y"], -Z @ np.linalg.lstsq(Z, RESIDUALS)[0] / 25, atol=1e-8)
    sums = np.add.reduceat(GAIN * RESIDUALS, np.arange(0, R, 8), axis=1)
    clustered = np.sqrt(np.sum(sums**2, axis=1) * 50 / 49 * (R - 1) / (R - 2))
    assert_allclose(fit.summary(cluster=groups)["stderr"], clustered, rtol=1e-5)
    assert_allclose(fit.bootstrap(80, random_seed=0).stderr["b"], STDERR, rtol=0.25)
    assert_allclose(
        fit.bootstrap(80, cluster=groups, random_seed=0).stderr["b"], clustered, rtol=0.25
    )
    test = fit.entropy_ratio_test({"b": [np.nan, 1.9]})
    assert_allclose(test.statistic, ((GAIN[1] @ Y - 1.9) / STDERR[1]) ** 2, rtol=1e-4)
    drawn = fit.sample(500, of="estimate", random_seed=0)
    assert_allclose(drawn.posterior["b"].std(("chain", "draw")), STDERR, rtol=0.08)
    assert fit.sample(5).posterior_predictive["y"].shape == (4, 5, R)
    assert_allclose(fit.summary(data={"x": [[1.0, 0.0]]})["stderr"], STDERR[0], rtol=1e-5)
    assert fit.predict({"x": X[:3]}, draws=5).predictions["y"].shape == (4, 5, 3)


def test_the_p_value_is_hansens():
    weight = np.linalg.inv(Z.T * RESIDUALS**2 @ Z)
    efficient = np.linalg.solve(X.T @ Z @ weight @ Z.T @ X, X.T @ Z @ weight @ Z.T @ Y)
    gap = (Y - X @ efficient) @ Z
    row = fit_of().goodness_of_fit().loc["y"]
    assert_allclose(row.p_value, stats.chi2.sf(gap @ weight @ gap, 2), rtol=1e-5)
    assert_allclose(row.chi2_estimate, np.mean(RESIDUALS**2) / 25, rtol=1e-6)
    assert (
        "instruments disagree"
        in fit_of(instruments=np.column_stack([Z, X])).summary()["note"].iloc[0]
    )
    assert np.isnan(fit_of(instruments=Z[:, :2]).goodness_of_fit().loc["y"].p_value)


@pytest.mark.parametrize(
    "noise",
    [
        lambda: 2.0,
        lambda: pm.Laplace.dist(0, 1),
        lambda: pm.Normal.dist(0, pm.LogNormal("s", 0, 9)),
    ],
)
def test_other_noise_gives_much_the_same(noise):
    fit = fit_of(noise)
    assert_allclose((fit.estimate["b"] - GAIN @ Y) / STDERR, 0, atol=0.05)
    assert_allclose(fit.stderr["b"], STDERR, rtol=0.02)
    if "s" in fit.scales:
        assert_allclose(fit.scales["s"], RESIDUALS.std(ddof=2), rtol=1e-3)


def test_exact_moments_have_robust_errors():
    gain = np.linalg.solve(Z[:, :2].T @ X, Z[:, :2].T)
    fit = fit_of(lambda: 0, Z[:, :2])
    assert_allclose(fit.estimate["b"], gain @ Y, atol=1e-7)
    assert_allclose(fit.stderr["b"], np.sqrt(gain**2 @ (Y - X @ gain @ Y) ** 2), rtol=0.01)


def test_instruments_pair_by_label_and_may_repeat_or_go_with_missing_rows():
    y = pd.Series(np.where(np.arange(R) < 5, np.nan, Y), index=np.arange(R) + 1000)
    frame = pd.DataFrame(np.column_stack([Z, 1e9 * Z[:, 1]]), y.index).add_prefix("z")
    frame.iloc[0] = np.nan
    expected = np.linalg.lstsq(Z[5:] @ np.linalg.lstsq(Z[5:], X[5:])[0], Y[5:])[0]
    assert_allclose(fit_of(instruments=frame[::-1], observed=y).estimate["b"], expected, atol=1e-7)


def test_a_nonlinear_mean_gives_nonlinear_two_stage_least_squares():
    y, basis = 2 * np.exp(0.5 * X[:, 1]) + ERRORS, np.linalg.qr(Z)[0]
    best = optimize.least_squares(lambda b: (y - b[0] * np.exp(b[1] * X[:, 1])) @ basis, [1, 1])
    residuals = y - best.x[0] * np.exp(best.x[1] * X[:, 1])
    stderr = np.sqrt((np.linalg.pinv(best.jac) @ basis.T) ** 2 @ residuals**2)
    with pm.Model():
        curve = pm.Uniform("a", 0, 5) * pt.exp(pm.Uniform("k", 0, 1) * X[:, 1])
        noise = pm.Normal.dist(0, pm.HalfNormal("s", 5))
        mee.Balance("y", curve, noise=noise, observed=y, instruments=Z)
        fit = mee.fit(progressbar=False)
    table = fit.summary(["a", "k"])
    assert_allclose((table["estimate"] - best.x) / stderr, 0, atol=0.3)
    assert_allclose(table["stderr"], stderr, rtol=0.1)
    assert_allclose(fit.scales["s"], residuals.std(), rtol=0.02)
    assert_allclose(fit.goodness_of_fit().chi2_estimate, 1, atol=0.03)
    assert_allclose(fit.bootstrap(20, random_seed=0).stderr["k"], stderr[1], rtol=0.5)


def test_what_moments_cannot_give_is_refused():
    for options, message in [
        ({"instruments": Z[1:]}, "a row for each observation"),
        ({"instruments": np.eye(R)}, "as many instruments"),
        ({"noise": lambda: "auto"}, "cannot be"),
        ({"noise": lambda: (0, np.inf)}, "two-sided"),
    ]:
        with pytest.raises(mee.ModelError, match=message):
            fit_of(**options)
    with pytest.raises(mee.ModelError, match="only the moments"):
        fit_of().sensitivity()
    with pm.Model() as model:
        mee.Balance("y", pm.Normal("level"), noise=3, observed=Y, instruments=Z)
    with pytest.raises(mee.ModelError, match="no logp"):
        model.copy().logp()


@pytest.mark.parametrize("of", ["ensemble", "estimate"])
def test_observations_are_held_out_of_the_moments(of):
    observed, folds, expected = np.where(np.arange(R) == 5, np.nan, Y), np.arange(R) % 3, 0 * Y
    for fold in range(3):
        kept = (folds != fold) & ~np.isnan(observed)
        gain = np.linalg.pinv(Z[kept] @ np.linalg.lstsq(Z[kept], X[kept])[0])
        expected[folds == fold] = X[folds == fold] @ gain @ Y[kept]
    fit, expected[5] = fit_of(observed=observed), np.nan
    assert_allclose(fit.loo(folds, of=of).predicted["y"], expected, atol=1e-6)
    table = mee.compare({"IV": fit}, of=of, folds=folds, draws=20, random_seed=0)
    assert_allclose(table["rmse"], np.sqrt(np.nanmean((Y - expected) ** 2)), rtol=1e-6)


def notes_on(rows, observed):
    with pm.Model():
        mu = rows(X @ pm.Normal("b", 0, 100, shape=2))
        mee.Balance("y", mu, noise=pm.Normal.dist(0, 20), observed=observed)
        return mee.fit(progressbar=False).summary()["note"]


def test_moments_that_are_formed_by_hand_are_pointed_out():
    for rows, observed in [
        (lambda line: Z.T @ line, Z.T @ Y),
        (lambda line: pt.dot(line, pm.Data("z", Z)) / R, Y @ Z / R),
        (lambda line: (Z * (Y - line)[:, None]).mean(axis=0), np.zeros(4)),
    ]:
        assert notes_on(rows, observed).str.contains("instruments=Z").all()


def test_kernels_and_totals_are_not_taken_for_moments():
    kernel = np.exp(-np.outer(np.arange(6), np.linspace(0, 1, R)))
    totals = np.eye(4)[np.random.default_rng(0).integers(4, size=R)].T
    for matrix in (kernel, totals):
        assert not notes_on(pt.constant(matrix).dot, matrix @ Y).str.contains("instruments").any()


def test_a_profile_behind_masks_or_waves_is_not_taken_for_moments():
    grid = np.linspace(0, 1, R)
    masks = np.random.default_rng(0).integers(2, size=(8, R))
    for matrix in (masks, np.cos(120 * np.outer(np.arange(8), grid))):
        with pm.Model():
            seen = matrix @ (pm.Normal("level") + pm.Normal("slope") * grid)
            mee.Balance("y", seen, noise=pm.Normal.dist(), observed=matrix @ (1 + grid))
            assert not mee.fit().summary()["note"].str.contains("instruments").any()


@pytest.mark.parametrize("shape", [(R,), (R // 4, 4)])
def test_predictions_have_the_shape_of_the_observations_and_not_of_the_moments(shape):
    with pm.Model():
        data = {"observed": Y.reshape(shape), "instruments": Z.reshape(*shape, -1)}
        mee.Balance("y", pm.Normal("level", 0, 10), noise=pm.Normal.dist(), **data)
        assert mee.fit().predict(draws=5).predictions["y"].shape == (4, 5, *shape)
