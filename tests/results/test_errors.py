from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
import xarray as xr
from scipy import stats
from statsmodels.regression.linear_model import OLS

import pymc_mee as mee
from benchmarks import regimes
from pymc_mee._results.uncertainty import sandwich

X = np.linspace(0, 3, 40)
DESIGN = np.c_[X**0, X, np.sin(3 * X)]
NOISE = np.random.default_rng(0).uniform(-0.1, 0.1, 40)
Y = DESIGN @ [1, 0.5, 0] + NOISE


def linear(observed=Y, noise=0.2, design=DESIGN, bounds=(-5, 5), total=None, **options):
    with pm.Model():
        beta = pm.Uniform("beta", *bounds, shape=design.shape[1])
        mee.Balance("y", design @ beta, noise=noise, observed=observed)
        if total is not None:
            mee.Balance("total", beta[0], noise=total[0], observed=total[1])
        return mee.fit(**options)


HELD = "held by an inequality, which the error leaves out"
FROM_PRIOR = "holds only if the truth resembles a draw from the prior"


def notes(result):
    return result.summary()["note"].tolist()


@pytest.mark.parametrize("weight", [0.5, 0.9])
def test_wide_priors_and_normal_noise_give_the_hc3_errors_of_least_squares(weight):
    result = linear(noise=pm.Normal.dist(0, 0.3), bounds=(-1e3, 1e3), entropy_weight=weight)
    solver = np.linalg.pinv(DESIGN)
    hat = DESIGN @ solver
    expected = np.linalg.norm(solver * (Y - hat @ Y) / (1 - np.diag(hat)), axis=1)
    np.testing.assert_allclose(result.stderr["beta"], expected, rtol=1e-4)
    dof = 1.5 * (solver**2).sum(axis=1) ** 2 / (solver**4 / (1 - np.diag(hat))).sum(axis=1)
    table = result.summary(ci_prob=0.9)
    np.testing.assert_allclose(
        table.upper - table.estimate, expected * stats.t.ppf(0.95, dof), 1e-4
    )
    assert table.prior_share.max() < 1e-6


def test_covariances_are_those_of_statsmodels():
    result, firm = linear(noise=pm.Normal.dist(0, 0.3), bounds=(-1e3, 1e3)), np.arange(40) % 7
    robust, clustered = (
        OLS(Y, DESIGN).fit(cov_type="HC3"),
        OLS(Y, DESIGN).fit(cov_type="cluster", cov_kwds={"groups": firm}, use_t=True),
    )
    np.testing.assert_allclose(result.cov(), robust.cov_params(), rtol=1e-4)
    np.testing.assert_allclose(result.cov(cluster=firm), clustered.cov_params(), rtol=1e-4)
    table = result.summary(cluster=pd.Series(firm).map("firm {}".format))
    np.testing.assert_allclose(table[["lower", "upper"]], clustered.conf_int(), rtol=1e-4)
    assert list(result.cov().index) == list(result.cov().columns) == list(table.index)
    for cluster, message in [(firm * 0, "two groups"), (np.where(firm, firm, np.nan), "y.0.")]:
        with pytest.raises(mee.ModelError, match=message):
            result.summary(cluster=cluster)


@pytest.mark.parametrize("method", ["rows", "residuals"])
def test_the_bootstrap_resamples_whole_clusters(method):
    rng, firm = np.random.default_rng(0), np.arange(200) // 8
    observed = rng.normal(size=25)[firm] + rng.normal(0, 0.1, 200)
    with pm.Model():
        level = pm.Normal("level", 0, 100)
        pm.Deterministic("twice", 2 * level)
        pm.Normal("y", level, 1, observed=observed)
        result = mee.fit()
    drawn = result.bootstrap(150, method=method, cluster=firm, var_names="twice", random_seed=0)
    expected = 2 * observed.reshape(25, 8).mean(axis=1).std(ddof=1) / 5
    assert float(drawn.stderr["twice"]) == pytest.approx(expected, rel=0.15)


def test_missing_rows_count_as_absent():
    present = np.arange(40) % 5 > 0
    holes, short = linear(np.where(present, Y, np.nan)), linear(Y[present], design=DESIGN[present])
    xr.testing.assert_allclose(holes.stderr, short.stderr)
    xr.testing.assert_allclose(*(x.bootstrap(5, random_seed=0).estimate for x in (holes, short)))
    xr.testing.assert_allclose(holes.normalized_entropy(), short.normalized_entropy())


def test_correlated_noise_gives_the_errors_of_generalised_least_squares():
    covariance = 0.01 * 0.5 ** np.abs(np.subtract.outer(np.arange(40), np.arange(40)))
    result = linear(noise=pm.MvNormal.dist(np.zeros(40), covariance), bounds=(-1e3, 1e3))
    expected = np.sqrt(np.diag(np.linalg.inv(DESIGN.T @ np.linalg.solve(covariance, DESIGN))))
    np.testing.assert_allclose(result.stderr["beta"], expected, rtol=1e-4)
    with pytest.raises(mee.ModelError, match="correlated"):
        result.bootstrap()
    drawn = result.bootstrap(100, method="residuals", random_seed=0)
    np.testing.assert_allclose(drawn.stderr["beta"], expected, rtol=0.25)


@pytest.mark.parametrize("rows", [2, 3, 7])
def test_with_few_rows_normal_laws_give_the_posteriors_covariance(rows):
    rng = np.random.default_rng(rows)
    design, sd = rng.normal(size=(rows, 5)), np.array([1, 2, 0.5, 0.1, 3])
    with pm.Model():
        beta = pm.Normal("beta", 0, sd)
        pm.Normal("y", design @ beta, 0.3, observed=design @ rng.normal(0, sd))
        result = mee.fit()
    posterior = np.linalg.inv(design.T @ design / 0.09 + np.diag(sd**-2))
    np.testing.assert_allclose(result.cov(), posterior, rtol=1e-8)
    from_prior = np.diag(posterior / sd**2 @ posterior) / np.diag(posterior)
    np.testing.assert_allclose(result.summary().prior_share, from_prior, rtol=1e-8)
    drawn = result.bootstrap(20, random_seed=0)
    np.testing.assert_allclose(drawn.stderr["beta"], drawn.estimate["beta"].std("resample", ddof=1))
    assert "leave to the prior" in drawn.stderr["beta"].attrs["note"]


def test_what_the_data_leave_to_the_prior():
    twins = linear(design=np.c_[DESIGN, X])
    assert notes(twins) == ["", FROM_PRIOR, "", FROM_PRIOR]
    assert twins.stderr["beta"].attrs["note"] == FROM_PRIOR
    # Only their sum is known, so each keeps half of the prior's variance.
    assert float(twins.stderr["beta"][1]) == pytest.approx(10 / 24**0.5, rel=0.01)
    with pm.Model():
        curve = pm.Uniform("a", 0.2, 3) * pm.Uniform("b", 0.2, 3) * X + pm.Uniform("c", -5, 5)
        mee.Balance("y", curve, noise=0.2, observed=Y)
        table = mee.fit(random_seed=0).summary()
    assert table.note.tolist() == [FROM_PRIOR, FROM_PRIOR, ""]
    assert table.lower.iloc[:2].min() >= 0.2


@pytest.mark.parametrize("name", ["12 unknowns, 8 rows", "Table with exact totals"])
def test_intervals_cover_a_truth_from_the_prior(name):
    coverage, ratio, *_ = regimes.measure(regimes.REGIMES[name], 40)
    assert 0.9 <= coverage <= 0.99
    assert 1 / 1.5 < ratio < 1.5


def test_pressed_against_a_bound():
    table = linear(noise=0.4, bounds=([-5, -5, 0.1], 5)).summary()
    assert table["at_bound"].tolist() == [False, False, True]
    assert table["note"].tolist() == ["", "", f"{FROM_PRIOR}; pressed against a bound"]
    assert table["lower"].iloc[2] >= 0.1
    # Close to a bound for the prior's width, but many errors away from it.
    assert notes(linear(bounds=([0, 0, -1], 1000))) == ["", "", ""]
    with pm.Model():
        curve = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 0.7) * X)
        mee.Balance("y", curve, noise=0.3, observed=2 * np.exp(-0.8 * X) + NOISE)
        table = mee.fit(random_seed=0).summary()
    assert table.loc["b", "at_bound"]
    assert table.loc["b", "estimate"] <= 0.7


def test_restrictions_are_held_fixed():
    result = linear(total=(0, 1.02))
    assert result.stderr["beta"][0] < 1e-12
    assert result.stderr["beta"][1] < linear().stderr["beta"][1]
    for method in "rows", "residuals":
        drawn = result.bootstrap(10, method=method, random_seed=0)
        np.testing.assert_allclose(drawn.estimate["beta"][:, 0], 1.02)
    assert notes(linear(total=((0, np.inf), 0.95))) == [HELD, "", ""]
    xr.testing.assert_allclose(linear(total=((0, np.inf), 3)).stderr, linear().stderr)


def test_random_effects_add_to_the_error_of_their_mean():
    rng, group = np.random.default_rng(0), np.arange(120) % 12
    effects = rng.normal(3, 1, 12)
    with pm.Model(coords={"group": list("abcdefghijkl")}):
        mean, tau = pm.Normal("mean", 0, 30), pm.HalfNormal("tau", 2)
        level = pm.Normal("level", mean, tau, dims="group")
        pm.Normal("y", level[group], 0.2, observed=effects[group] + rng.normal(0, 0.2, 120))
        result = mee.fit(random_seed=0)
    table = result.summary()
    assert table.loc["mean", "stderr"] == pytest.approx(effects.std(ddof=1) / 12**0.5, rel=0.1)
    assert table["stderr"].iloc[2:].mean() == pytest.approx(0.2 / 10**0.5, rel=0.25)
    for method in ("rows", "residuals"):
        resampled = result.bootstrap(100, method=method, random_seed=0).stderr
        assert resampled["mean"] == pytest.approx(effects.std(ddof=1) / 12**0.5, rel=0.2)
        assert resampled["level"].mean() == pytest.approx(0.2 / 10**0.5, rel=0.25)
    assert table.loc["level[c]", "estimate"] == pytest.approx(float(result.mean["level"][2]))


def test_coverage_and_size():
    rng, covered, rejected = np.random.default_rng(0), [], []
    for _ in range(100):
        result = linear(DESIGN @ [1, 0.5, 0] + rng.uniform(-0.1, 0.1, 40), noise=0.15)
        covered.append(abs(result.estimate["beta"] - [1, 0.5, 0]) < 1.96 * result.stderr["beta"])
        rejected.append(result.entropy_ratio_test({"beta": [np.nan, 0.5, np.nan]}).pvalue < 0.05)
    assert 0.9 <= np.mean(covered) <= 0.99
    assert 0.01 <= np.mean(rejected) <= 0.1


@pytest.mark.parametrize("method", ["rows", "residuals"])
def test_bootstrap_agrees_with_stderr_and_with_an_executor(method):
    result = linear()
    serial = result.bootstrap(100, method=method, random_seed=1)
    np.testing.assert_allclose(serial.stderr["beta"], result.stderr["beta"], rtol=0.35)
    ends = serial.interval(0.9)["beta"]
    assert (ends.sel(bound="lower") < result.estimate["beta"]).all()
    assert (ends.sel(bound="upper") > result.estimate["beta"]).all()
    with ThreadPoolExecutor(2) as executor:
        spread = result.bootstrap(100, method=method, random_seed=1, executor=executor)
    xr.testing.assert_allclose(spread.estimate, serial.estimate, atol=1e-12)


def test_bootstrap_of_rows_equals_a_fit_on_copies():
    def fitted(rows):
        with pm.Model():
            curve = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 3) * X[rows])
            mee.Balance("y", curve, noise=0.2, observed=(2 * np.exp(-0.8 * X) + NOISE)[rows])
            return mee.fit(random_seed=0)

    drawn = fitted(np.arange(40)).bootstrap(1, random_seed=3).estimate.isel(resample=0, drop=True)
    [seed] = np.random.default_rng(3).integers(2**62, size=1)
    copies = fitted(np.random.default_rng(seed).choice(40, 40))
    xr.testing.assert_allclose(drawn, copies.estimate, rtol=1e-4)


def test_infeasible_resamples_are_reported():
    observed = X + 0.099 * np.sign(np.sin(9 * X) + 0.7)
    drawn = linear(observed, 0.1, X[:, None]).bootstrap(20, method="residuals", random_seed=0)
    failed = (drawn.status == "infeasible").to_numpy()
    assert drawn.n_infeasible == failed.sum() > 0
    np.testing.assert_array_equal(drawn.estimate["beta"][:, 0].isnull(), failed)
    assert f"{failed.sum()} infeasible" in repr(drawn)


def test_bootstrap_refusals():
    with pytest.raises(mee.ModelError, match="rows"):
        linear().bootstrap(method="wild")
    with pytest.raises(mee.ModelError, match="nothing to resample"):
        linear(Y[::30], 0, DESIGN[::30]).bootstrap()


def test_ratio_test_under_normal_noise_is_a_wald_test():
    result = linear(noise=pm.Normal.dist(0, 1), bounds=(-1e3, 1e3), entropy_weight=0.7)
    solver = np.linalg.pinv(DESIGN)
    hat, contrast = DESIGN @ solver, np.array([1, -2.1, 0]) @ solver
    variance = np.sum((contrast * (Y - hat @ Y) / (1 - np.diag(hat))) ** 2)
    found = result.entropy_ratio_test(lambda v: v["beta"][0] - 2.1 * v["beta"][1])
    assert found.statistic == pytest.approx((contrast @ Y) ** 2 / variance, rel=1e-3)
    twice = result.entropy_ratio_test(lambda v: [v["beta"][0] - 2.1 * v["beta"][1]] * 2)
    assert twice.df == found.df == 1
    assert twice.pvalue == pytest.approx(found.pvalue)


def test_ratio_test_rejects_and_refuses():
    result = linear()
    assert result.entropy_ratio_test({"beta": [1, 0.55, np.nan]}).pvalue < 1e-3
    assert result.entropy_ratio_test({"beta": 0}).pvalue == 0
    for restriction, message in [
        ({"beta": [5, np.nan, np.nan]}, "bounds"),
        ({"beta": [1, 2]}, "shape"),
        ({"gamma": 0}, "no variable 'gamma'"),
        (lambda v: v["beta"][0] > 1, "smoothly"),
        ("beta = 0", "dict"),
    ]:
        with pytest.raises(mee.ModelError, match=message):
            result.entropy_ratio_test(restriction)


def test_the_ratio_test_counts_a_shrinking_prior():
    with pm.Model():
        pm.Normal("y", pm.Normal("level", 0, 0.5), 1, observed=[1.0, 2.0, 1.5])
        found = mee.fit().entropy_ratio_test({"level": 0})
    assert found.pvalue == pytest.approx(2 * stats.norm.sf(4.5 / 7 * 7**0.5), rel=1e-6)


def test_nonlinear_models_and_restrictions_get_walds_test():
    with pm.Model():
        curve = pm.Uniform("a", 0, 5) * pt.exp(-pm.Uniform("b", 0, 3) * X)
        pm.Normal("y", curve, 0.06, observed=2 * np.exp(-0.8 * X) + NOISE)
        result = mee.fit()
    table, covariance = result.summary(), result.cov().to_numpy()
    gap = table.estimate.to_numpy() - [2, 0.8]
    found = result.entropy_ratio_test({"a": 2, "b": 0.8})
    assert (found.statistic, found.df) == (pytest.approx(gap @ np.linalg.solve(covariance, gap)), 2)
    assert result.entropy_ratio_test({"b": table.upper["b"]}).pvalue == pytest.approx(0.05)
    assert result.entropy_ratio_test(lambda v: v["a"] * v["b"] - 1).pvalue < 1e-6


def test_normalized_entropy_ignores_units():
    result, scaled = linear(), linear(1e6 * Y, 2e5, bounds=(-5e6, 5e6))
    found = result.normalized_entropy()
    xr.testing.assert_allclose(found, scaled.normalized_entropy())
    total = found["parameters"] * found["noise"]
    assert float(total.sel(measure="exp_neg_kl")) == pytest.approx(np.exp(-result.divergence))
    assert found["parameters"].sel(measure="golan_s").isnull()


def test_golans_s_is_the_entropy_of_the_support_weights():
    support, errors = np.linspace(-2, 2, 5), np.array([-0.3, 0, 0.3])
    with pm.Model():
        curve = DESIGN @ mee.Points("beta", support, shape=3)
        mee.Balance("y", curve, noise=mee.Points.dist(errors), observed=Y)
        result = mee.fit()
    multipliers = result.multipliers["y"].to_numpy()
    signal = stats.entropy(np.exp(-np.outer(support, multipliers @ DESIGN))) / np.log(5)
    noise = stats.entropy(np.exp(-np.outer(errors, multipliers))) / np.log(3)
    parts, entries = (
        result.normalized_entropy(by).sel(measure="golan_s") for by in ("part", "entry")
    )
    np.testing.assert_allclose([parts["parameters"], parts["noise"]], [signal.mean(), noise.mean()])
    np.testing.assert_allclose(entries["beta"], signal)
    np.testing.assert_allclose(entries["y"], noise)


def test_a_restriction_follows_the_labels():
    with pm.Model(coords={"term": ["level", "slope", "wave"]}):
        mee.Balance("y", DESIGN @ pm.Uniform("beta", -5, 5, dims="term"), noise=0.2, observed=Y)
        test = mee.fit().entropy_ratio_test
    assert test({"beta": {"wave": 0, "slope": 0.5}}) == test({"beta": [np.nan, 0.5, 0]})
    shuffled = pd.Series({"slope": 0.5, "level": 1, "wave": 0})
    assert test({"beta": shuffled}) == test({"beta": [1, 0.5, 0]})
    with pytest.raises(mee.ModelError, match="labels"):
        test({"beta": {"slop": 0.5}})


def test_summary_of_deterministics():
    with pm.Model():
        log_rate, top = pm.Uniform("log_rate", -2, 1), pm.Uniform("top", 0, 5)
        rate = pm.Deterministic("rate", pt.exp(log_rate))
        pm.Deterministic("fast", pt.switch(rate > 0.5, 1.0, 0.0))
        curve = pm.Deterministic("curve", top * pt.exp(-rate * X))
        mee.Balance("y", curve, noise=0.15, observed=2 * np.exp(-0.8 * X) + NOISE)
        result = mee.fit(random_seed=0)
    free, table = result.summary(), result.summary(["rate", "fast", "curve"])
    rate, error = np.exp(free.loc["log_rate", "estimate"]), free.loc["log_rate", "stderr"]
    assert table.loc["rate", ["estimate", "stderr"]].tolist() == pytest.approx([rate, rate * error])
    assert table.loc["curve[0]", "stderr"] == pytest.approx(free.loc["top", "stderr"])
    np.testing.assert_allclose(table["ensemble_mean"].iloc[2:], result.fitted["y"], atol=0.03)
    ends = ["lower", "upper"]
    np.testing.assert_allclose(table.loc["rate", ends], np.exp(free[ends].loc["log_rate"]), 1e-5)
    assert table.loc["fast", "note"] == "flat in the parameters"
    with pytest.raises(mee.ModelError, match="unknown name 'rat'"):
        result.summary("rat")


def test_summary_at_new_inputs_is_the_forecast_of_least_squares():
    new = pd.DataFrame([[1, 4, 0.5], [0, 1, 0]], ["later", "slope"])
    with pm.Model(coords={"row": range(40)}):
        design = pm.Data("design", DESIGN, dims=("row", "term"))
        mu = design @ pm.Uniform("beta", -1e3, 1e3, shape=3)
        pm.Normal("y", mu, 0.3, observed=Y, dims="row")
        result = mee.fit()
    table = result.summary(data={"design": new})
    expected = new @ np.linalg.lstsq(DESIGN, Y)[0]
    np.testing.assert_allclose(table[["estimate", "ensemble_mean"]].T, [expected] * 2, rtol=1e-6)
    assert table.loc["y[slope]", "stderr"] == pytest.approx(float(result.stderr["beta"][1]))


@pytest.mark.parametrize("name", ["bound", "quantile"])
def test_a_parameter_may_be_named_like_a_dim_of_the_interval(name):
    with pm.Model():
        level = pm.Uniform(name, -5, 5, shape=(1, 2))
        mee.Balance("y", level, noise=0.5, observed=1 + 0.2 * np.sin(np.arange(50)).reshape(25, 2))
        resampled = mee.fit().bootstrap(20, random_seed=0)
    assert f"{name}[0, 1]" in repr(resampled)
    if name == "bound":
        with pytest.raises(mee.ModelError, match="dim 'bound'"):
            resampled.interval()
    else:
        expected = np.quantile(resampled.estimate[name].values, [0.1, 0.9], axis=0)
        np.testing.assert_allclose(resampled.interval(0.8)[name], expected)


def test_the_errors_of_very_many_entries_come_from_draws(monkeypatch):
    rng, group = np.random.default_rng(0), np.arange(4000) % 1000
    x = rng.normal(size=4000)
    with pm.Model():
        line = pm.Normal("level", 0, 0.5, shape=1000)[group] + pm.Normal("slope", 0, 5) * x
        pm.Normal("y", line, 1, observed=rng.normal(0, 0.5, 1000)[group] + rng.normal(x))
        result = mee.fit()
    exact = result.summary()
    monkeypatch.setattr(sandwich, "_EXACT_NUMBERS", 0)
    monkeypatch.setattr(sandwich, "_MOST_COMPRESSED", 0)
    sampled = mee.Fit(result._estimation).summary()
    assert np.std(sampled.stderr / exact.stderr) < 0.04
    assert sampled.note.str.contains("random draws").sum() == 1000
    assert sampled.stderr["slope"] == pytest.approx(exact.stderr["slope"])
