import arviz as az
import numpy as np
import pymc as pm
import pymc.dims as pmd
import pytensor
import pytest
import xarray as xr
from scipy import stats

import pymc_mee as mee
from pymc_mee import demo
from pymc_mee._bayes.likelihoods import without_undefined_imputations

pytestmark = pytest.mark.slow

QUIET = {"chains": 2, "cores": 1, "quiet": True, "progressbar": False}
X = np.array([1.0, 2.0, 4.0])


@pytest.fixture(autouse=True)
def _no_compiler():
    with pytensor.config.change_flags(cxx="", mode="FAST_COMPILE"):
        yield


def sample(model, draws=150, **kwargs):
    return mee.sample_bayes(draws, model=model, **{"random_seed": 1, "tune": 20} | QUIET | kwargs)


def line(noise, observed=(1.0, 2.0, 4.0)):
    with pm.Model(coords={"city": list("abc")}) as model:
        slope = pm.Uniform("slope", -1e6, 1e6, initval=5.0)
        pm.Deterministic("twice", 2 * slope)
        mee.Balance("y", slope * X, noise=noise, observed=list(observed), dims="city")
    return model


def assert_follows(draws, law):
    assert stats.kstest(np.ravel(draws), law.cdf).statistic < 0.12


def test_a_narrow_region_in_a_wide_box(tmp_path):
    model = line(1e-6, [1.0, 2.0, np.nan])
    result = sample(model)
    assert_follows(result["posterior"]["slope"], stats.uniform(1 - 5e-7, 1e-6))
    assert list(result["posterior"]) == ["slope", "twice"]
    np.testing.assert_allclose(result["posterior_predictive"]["y"].sel(city="c"), 4, atol=4e-6)
    result.to_netcdf(tmp_path / "bayes.nc")
    with xr.open_datatree(tmp_path / "bayes.nc") as saved:
        xr.testing.assert_equal(saved["posterior"].dataset, result["posterior"].dataset)
    assert model.rvs_to_initial_values[model["slope"]] == 5


def test_the_seed_fixes_the_draws_and_var_names_keep_prediction_right():
    first, second = (sample(line(0.1), 10, var_names=["twice"]) for _ in range(2))
    assert list(first["posterior"]) == ["twice"]
    for group in ("posterior", "posterior_predictive"):
        xr.testing.assert_equal(first[group].dataset, second[group].dataset)
    assert abs(first["posterior_predictive"]["y"] - X).max() <= 0.2


def test_separate_modes_get_their_share():
    with pm.Model() as model:
        a = pm.Normal("a", 0.5, 1)
        mee.Balance("y", a**2, noise=0.01, observed=1.0)
    share = (sample(model, 300)["posterior"]["a"] > 0).mean()
    assert abs(share - np.e / (1 + np.e)) < 0.1


def test_bounds_of_a_plain_likelihood_and_of_a_noise_distribution():
    with pm.Model() as model:
        top, start = pm.Pareto("top", 6, 20), pm.Flat("start")
        pm.Uniform("y", 0, top, observed=[30.0, 50.0])
        mee.Balance("z", start, noise=pm.Exponential.dist(1), observed=[-20.0, -19.0])
    posterior = sample(model)["posterior"]
    assert_follows(posterior["top"], stats.pareto(8, scale=50))
    assert_follows(-posterior["start"], stats.expon(20, 0.5))


def test_points_beside_a_continuous_parameter():
    with pm.Model() as model:
        level = mee.Points("level", [-5.5, 0.25, 0.75, 9.0], [4, 1, 3, 4])
        mee.Balance("y", level + pm.Uniform("shift", -1, 1), noise=0.5, observed=0.5)
    draws = sample(model, 300)["posterior"]["level"]
    assert set(np.unique(draws)) == {0.25, 0.75}
    assert abs((draws == 0.75).mean() - 0.75) < 0.12


def test_discrete_parameters_that_can_only_move_together():
    with pm.Model() as model:
        total = mee.Points("a", [0.0, 10.0, 30.0]) + 10 * pm.DiscreteUniform("b", 0, 5)
        mee.Balance("y", total, noise=1, observed=40.0)
    draws = sample(model)["posterior"]["a"].values
    np.testing.assert_allclose([(draws == a).mean() for a in (0, 10, 30)], 1 / 3, atol=0.1)


@pytest.mark.parametrize("as_balance", [True, False])
def test_named_dims(as_balance):
    with pm.Model(coords={"city": list("abc")}) as model:
        level = pmd.Uniform("level", -50, 50, dims="city")
        if as_balance:
            mee.Balance("y", level, noise=0.1, observed=X)
        else:
            pmd.Uniform("y", level - 0.1, level + 0.1, observed=pmd.Data("x", X, dims="city"))
    assert_follows(sample(model, 100)["posterior"]["level"] - X, stats.uniform(-0.1, 0.2))


def test_automatic_noise_takes_the_fitted_width():
    y = np.random.default_rng(0).uniform(-0.3, 0.3, 30)
    with pm.Model() as model:
        mee.Balance("y", pm.Uniform("level", -5, 5), noise="auto", observed=y)
    posterior = sample(model)["posterior"]
    width = float(mee.fit(model, progressbar=False).scales["y"])
    assert posterior.attrs["y_half_width"] == pytest.approx(width)
    assert_follows(posterior["level"], stats.uniform(y.max() - width, 2 * width - np.ptp(y)))


def test_the_defaults_of_pymc_may_be_spelled_out():
    spelled = sample(line(1e-3), 20, step=None, initvals=None)["posterior"]["slope"]
    xr.testing.assert_equal(spelled, sample(line(1e-3), 20)["posterior"]["slope"])


@pytest.mark.filterwarnings("ignore::pymc.exceptions.ImputationWarning")
def test_likelihoods_with_missing_predictors_keep_their_order():
    x, names = np.array([1.0, np.nan, 3.0]), list("fedcba")
    with pm.Model() as model:
        slope = pm.Normal("slope")
        for name in names:
            pm.Normal(name, slope * x, 1, observed=x)
    assert [rv.name for rv in without_undefined_imputations(model).observed_RVs] == names


@pytest.mark.parametrize(
    ("noise", "kind"),
    [(0, "exact"), ((0, np.inf), "one-sided"), (mee.Points.dist([-1, 1]), "discrete")],
)
def test_noise_without_a_density_is_refused_by_name(noise, kind):
    with pytest.raises(mee.ModelError, match=f"'y' has {kind}"):
        sample(line(noise))


def test_data_that_only_an_average_can_meet():
    with pm.Model(coords={"moment": ["mean", "square"]}) as model:
        powers = pm.Uniform("a", -1, 1) ** np.array([1, 2])
        mee.Balance("y", powers, noise=0.01, observed=[0, 0.5], dims="moment")
    with pytest.raises(mee.InfeasibleError, match=r"No single value.*y\[square\]"):
        sample(model)
    assert float(mee.fit(model, progressbar=False).fitted["y"][1]) == pytest.approx(0.5, abs=0.01)


def test_quiet_also_silences_the_prediction(caplog):
    with caplog.at_level("INFO", "pymc"):
        sample(line(0.5), draws=5)
    assert not [record for record in caplog.records if record.name.startswith("pymc")]


def test_the_demo_mixes_prints_and_draws(tmp_path, monkeypatch, capsys):
    results, sample_bayes = [], mee.sample_bayes

    def shorter(draws, **kwargs):
        results.append(sample_bayes(250, **kwargs))
        return results[0]

    monkeypatch.setattr(mee, "sample_bayes", shorter)
    monkeypatch.chdir(tmp_path)
    demo.main()
    summary = az.summary(results[0], var_names=list(demo.BOX), round_to="none")
    assert summary["r_hat"].max() <= 1.02
    assert summary["ess_bulk"].min() >= 400
    assert "2020 7.79" in capsys.readouterr().out
    assert (tmp_path / "world_population.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "options",
    [
        {"initvals": {"slope": 4.0}, "target_accept": 0.9, "init": "adapt_diag"},
        {"nuts_sampler": "nutpie", "nuts": {"max_treedepth": 5}},
    ],
)
def test_keywords_for_nuts_change_nothing_under_bounded_noise(options, caplog):
    given = sample(line(1e-3), 20, **options)["posterior"]["slope"]
    assert "are not used" in caplog.text
    xr.testing.assert_equal(given, sample(line(1e-3), 20)["posterior"]["slope"])


@pytest.mark.parametrize(("start", "is_used"), [(4.0, False), (2.0001, True)])
def test_a_step_of_ones_own_starts_inside_the_noise(start, is_used):
    with pm.Model() as model:
        mee.Balance("y", pm.Uniform("slope", 0, 5), noise=1e-3, observed=2.0)
        step = pm.Metropolis(scaling=1e-12, compile_kwargs={"mode": "FAST_COMPILE"})
    draws = sample(model, 5, step=step, tune=0, initvals={"slope": start})["posterior"]["slope"]
    assert np.abs(draws - 2).max() <= 1e-3
    assert np.allclose(draws, start, rtol=1e-9) == is_used


def test_a_prior_has_no_density_where_its_parameters_are_out_of_range():
    with pm.Model() as model:
        spread = pm.Uniform("spread", -1, 1)
        mee.Balance("y", pm.Laplace("t", 0, spread), noise=100, observed=0.0)
    assert_follows(sample(model)["posterior"]["spread"], stats.uniform(0, 1))


def test_a_mixture_of_bounded_noises():
    noise = pm.Mixture.dist([0.5, 0.5], pm.Uniform.dist([-1e-3, -2e-3], [0, 2e-3]))
    with pm.Model() as model:
        mee.Balance("y", pm.Uniform("level", -50, 50), noise=noise, observed=[20.0])
    above = sample(model, 300)["posterior"]["level"] > 20
    assert abs(above.mean() - 0.75) < 0.1
