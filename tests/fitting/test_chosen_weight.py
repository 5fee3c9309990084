"""The weight of the entropy, chosen from the data."""

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import optimize, special

import pymc_mee as mee
from pymc_mee._numerics.solver.omission import Omission

GRID = np.linspace(0, 1, 40)
BLUR = np.exp(-0.5 * ((np.linspace(0, 1, 60)[:, None] - GRID) / 0.07) ** 2)
TRUTH = np.exp(-0.5 * ((GRID - 0.3) / 0.06) ** 2) + 0.5 * np.exp(-0.5 * ((GRID - 0.7) / 0.1) ** 2)
SIGMA, ROWS = 0.05, len(BLUR)
LAGS = np.abs(np.subtract.outer(np.arange(ROWS), np.arange(ROWS)))


def data(seed=0):
    return BLUR @ TRUTH + SIGMA * np.random.default_rng(seed).normal(size=ROWS)


def spectrum(unit=1.0, noise="known", y=None):
    y = unit * (data() if y is None else y)
    with pm.Model() as model:
        mean = BLUR @ pm.Poisson("f", 0.3 * unit, shape=len(GRID))
        if noise == "auto":
            mee.Balance("y", mean, noise="auto", observed=y)
        else:
            sigma = SIGMA * unit if noise == "known" else pm.HalfNormal("sigma")
            pm.Normal("y", mean, sigma, observed=y)
    return model


def ridge(y, covariance, prior_sd=1.0):
    with pm.Model() as model:
        mean = BLUR @ pm.Normal("f", 0, prior_sd, shape=len(GRID))
        if covariance is None:
            pm.Normal("y", mean, SIGMA, observed=y)
        else:
            pm.MvNormal("y", mean, covariance, observed=y)
    return model


def alpha(result):
    return 1 / result.entropy_weight - 1


@pytest.mark.parametrize("correlation", [0, 0.8])
def test_auto_goes_four_times_past_the_flank_of_a_ridge_regression(correlation):
    covariance = SIGMA**2 * float(correlation) ** LAGS
    root = np.linalg.cholesky(covariance)
    y = BLUR @ TRUTH + root @ np.random.default_rng(1).normal(size=ROWS)
    result = mee.fit(ridge(y, covariance if correlation else None), entropy_weight="auto")
    design, white = np.linalg.solve(root, BLUR), np.linalg.solve(root, y)
    mean = np.linalg.solve(design.T @ design + alpha(result) * np.eye(len(GRID)), design.T @ white)
    np.testing.assert_allclose(result.mean["f"], mean, atol=1e-8)
    greatest, _ = result._estimation.weight.path[-1]

    def hat(alpha):
        return design @ np.linalg.solve(design.T @ design + alpha * np.eye(len(GRID)), design.T)

    least, flank = (
        np.sum((white - hat(x) @ white) ** 2) for x in (1 / greatest, 4 * alpha(result))
    )
    assert (flank - least) / np.trace(hat(1 / greatest)) == pytest.approx(3, rel=0.025)


@pytest.mark.parametrize("signal", [2.5, 3.4])
def test_a_weak_signal_is_still_fitted_as_well_as_the_truth_would(signal):
    group = np.arange(400) // 10
    y = np.resize([1.0, -1.0], 400) + np.sqrt(signal / 10)
    with pm.Model():
        pm.Normal("y", pm.Normal("f", shape=40)[group], 1, observed=y)
        result = mee.fit(entropy_weight="auto")
    assert float(((y - result.fitted["y"]) ** 2).sum()) == pytest.approx(400 + 40, abs=1)


def test_auto_meets_the_count_of_rows_where_all_could_be_fitted():
    y = np.random.default_rng(0).normal(0, 3, 200)
    with pm.Model():
        pm.Normal("y", pm.Normal("f", shape=200), 1, observed=y)
        result = mee.fit(entropy_weight="auto")
    assert float(((y - result.fitted["y"]) ** 2).sum()) == pytest.approx(200, rel=0.02)


def test_noise_that_happens_to_be_large_is_not_fitted():
    x = np.linspace(-1, 1, 50)
    y = 2 * x + np.resize([1.0, -1.0], 50) * 0.11
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 0, 1e4) + pm.Normal("b", 0, 0.1) * x, 0.1, observed=y)
        result = mee.fit(entropy_weight="auto")
    least = np.polyfit(x, y, 1, full=True)[1][0] / 0.01
    chi2 = float(((y - result.fitted["y"]) ** 2).sum()) / 0.01
    # The excess of χ² is 3 d variances on the flank, and falls with the square of the weight.
    assert chi2 - least == pytest.approx(3 * 2 * least / 50 / 4**2, rel=0.1)


def test_cv_comes_within_half_an_sd_of_the_least_error_of_real_refits():
    y = data(2)

    def left_out(log_alpha):
        total = 0.0
        for row in range(ROWS):
            design, rest = np.delete(BLUR, row, 0), np.delete(y, row)
            gram = design.T @ design + np.exp(log_alpha) * SIGMA**2 * np.eye(len(GRID))
            total += (y[row] - BLUR[row] @ np.linalg.solve(gram, design.T @ rest)) ** 2
        return total

    best = optimize.minimize_scalar(left_out, bounds=(-3, 8), options={"xatol": 0.02})
    chosen = np.log(alpha(mee.fit(ridge(y, None), entropy_weight="cv")))
    assert chosen > best.x
    assert left_out(chosen) / best.fun == pytest.approx(1 + np.sqrt(2 / ROWS) / 2, abs=0.008)


@pytest.mark.parametrize(
    ("rule", "noise"), [("auto", "known"), ("cv", "known"), ("auto", "free"), ("auto", "auto")]
)
def test_the_answer_and_its_error_do_not_depend_on_the_unit(rule, noise):
    plain = mee.fit(spectrum(1, noise), entropy_weight=rule)
    assert np.abs(plain.mean["f"] - TRUTH).sum() < 0.12 * TRUTH.sum()
    for unit in (1e-9, 1e9):
        scaled = mee.fit(spectrum(unit, noise), entropy_weight=rule)
        np.testing.assert_allclose(scaled.mean["f"] / unit, plain.mean["f"], rtol=1e-3)
        np.testing.assert_allclose(scaled.stderr["f"] / unit, plain.stderr["f"], rtol=1e-2)


@pytest.mark.parametrize("prior_sd", [1e-3, 1e3])
def test_intervals_cover_whatever_spread_the_prior_states(prior_sd):
    rng, covered = np.random.default_rng(3), []
    for _ in range(8):
        truth = rng.normal(size=len(GRID))
        y = BLUR @ truth + SIGMA * rng.normal(size=ROWS)
        table = mee.fit(ridge(y, None, prior_sd), entropy_weight="auto").summary()
        covered.append((table["lower"] <= truth) & (truth <= table["upper"]))
    assert 0.88 < np.mean(covered) < 0.99


def test_unknown_noise_comes_from_the_best_fit():
    x = np.linspace(-1, 1, 50)
    y = 2 * x + np.random.default_rng(0).normal(0, 0.1, 50)
    with pm.Model():
        line = pm.Normal("a", 0, 1e-3) + pm.Normal("b", 0, 1e-3) * x
        pm.Normal("y", line, pm.HalfNormal("sigma"), observed=y)
        result = mee.fit(entropy_weight="auto")
    unbiased = np.sqrt(np.polyfit(x, y, 1, full=True)[1][0] / 48)
    assert float(result.scales["sigma"]) == pytest.approx(unbiased, rel=1e-3)
    assert float(result.stderr["sigma"]) == pytest.approx(unbiased / np.sqrt(2 * 48), rel=0.01)
    assert 'Weight chosen by "auto"' in repr(result)


def test_each_group_gets_its_own_noise():
    group = np.arange(ROWS) % 2
    noise = np.array([0.01, 0.2])[group] * np.random.default_rng(4).normal(size=ROWS)
    with pm.Model():
        mean = BLUR @ pm.Poisson("f", 0.3, shape=len(GRID))
        pm.Normal("y", mean, pm.HalfNormal("sigma", shape=2)[group], observed=BLUR @ TRUTH + noise)
        result = mee.fit(entropy_weight="auto")
    np.testing.assert_allclose(result.scales["sigma"], [0.01, 0.2], rtol=0.35)


def test_a_nonlinear_curve_beside_an_exact_balance_and_a_missing_value():
    x = np.linspace(0, 3, 30)
    y = np.exp(-x) + 0.02 * np.random.default_rng(5).normal(size=30)
    y[3] = np.nan
    with pm.Model():
        rate = pm.Uniform("rate", 0, 4)
        mee.Balance("y", pm.math.exp(-rate * x), noise=pm.Normal.dist(0, 0.02), observed=y)
        mee.Balance("mean", rate, noise=0, observed=1.1)
        result = mee.fit(entropy_weight="auto")
    assert float(result.mean["rate"]) == pytest.approx(1.1)
    assert 0.8 < float(((y - result.fitted["y"]) ** 2).mean()) / 0.02**2 < 1.5


@pytest.mark.parametrize("noise", ["known", "free"])
def test_a_saved_fit_keeps_the_weight_and_that_it_was_chosen(noise, tmp_path, monkeypatch):
    model = spectrum(1e-3, noise)
    result = mee.fit(model, entropy_weight="auto")
    result.sample(2).to_netcdf(tmp_path / "fit.nc")
    saved = xr.load_datatree(tmp_path / "fit.nc")
    assert saved["mee"].attrs["entropy_weight"] == result.entropy_weight
    other = spectrum(1e-3, noise, data(1))
    assert mee.fit(other, start=saved).entropy_weight == pytest.approx(
        mee.fit(other, entropy_weight="auto").entropy_weight
    )
    assert mee.fit(model, start=saved, entropy_weight=0.3).entropy_weight == 0.3
    monkeypatch.setattr("pymc_mee._fitting.solve_model.solve_at_chosen_weight", None)
    again = mee.fit(model, start=saved)
    assert again.entropy_weight == result.entropy_weight
    xr.testing.assert_allclose(again.stderr, result.stderr, atol=0)
    saved["mee"].attrs["entropy_weight_rule"] = "guess"
    with pytest.raises(mee.ModelError, match="damaged"):
        mee.fit(model, start=saved)


def test_refusals_name_their_cause():
    with pytest.raises(mee.ModelError, match='"auto", "cv" or a number'):
        mee.fit(spectrum(), entropy_weight="best")
    with pm.Model(), pytest.raises(mee.ModelError, match="every balance is exact"):  # noqa: PT012
        mee.Balance("y", pm.Uniform("a", 0, 1), noise=0, observed=0.3)
        mee.fit(entropy_weight="auto")
    with pm.Model(), pytest.raises(mee.ModelError, match="free scale 'tau'"):  # noqa: PT012
        effects = pm.Normal("f", 0, pm.HalfNormal("tau"), shape=len(GRID))
        pm.Normal("y", BLUR @ effects, SIGMA, observed=data())
        mee.fit(entropy_weight="auto")
    with pm.Model(), pytest.raises(mee.ModelError, match="too few residuals"):  # noqa: PT012
        pm.Normal("y", pm.Poisson("f", 1, shape=40), pm.HalfNormal("sigma"), observed=TRUTH + 1)
        mee.fit(entropy_weight="auto")


def counted(exposure):
    counts = np.random.default_rng(6).poisson(exposure * BLUR @ TRUTH)
    with pm.Model() as model:
        pm.Poisson("y", exposure * BLUR @ pm.Poisson("f", 0.3, shape=len(GRID)), observed=counts)
    return model, counts


def test_large_counts_are_fitted_about_as_well_as_by_the_truth():
    model, counts = counted(200)
    result = mee.fit(model, entropy_weight="auto")
    deviance = 2 * special.kl_div(counts, 200 * BLUR @ result.mean["f"].values).sum()
    of_truth = 2 * special.kl_div(counts, 200 * BLUR @ TRUTH).sum()
    assert of_truth - 2 * np.sqrt(2 * ROWS) < deviance < of_truth
    assert np.abs(result.mean["f"] - TRUTH).sum() < 0.15 * TRUTH.sum()


def test_small_counts_are_cross_validated():
    model, counts = counted(0.5)
    with pytest.raises(mee.ModelError, match='Use "cv"'):
        mee.fit(model, entropy_weight="auto")
    result = mee.fit(model, entropy_weight="cv")
    estimation = result._estimation
    omission = Omission(estimation.solution, None, 0, np.inf)
    means = [0.5 * BLUR[row] @ omission.without(np.array([row])).mean for row in range(ROWS)]
    assert 2 * special.kl_div(counts, means).sum() == pytest.approx(estimation.weight.level, 0.01)
    for extreme in (0.001, 0.999):
        other = mee.fit(model, entropy_weight=extreme)
        assert np.abs(result.mean["f"] - TRUTH).sum() < np.abs(other.mean["f"] - TRUTH).sum()
