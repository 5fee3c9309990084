import cloudpickle
import numpy as np
import pymc as pm
import pytensor
import pytensor.sparse
import pytensor.tensor as pt
import pytest
from numpy.testing import assert_allclose
from pymc.distributions.shape_utils import change_dist_size
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import sparse, stats

import pymc_mee as mee
from pymc_mee._graphs.ops import numerical
from pymc_mee._graphs.tracing import evaluate, trace

X = np.arange(4.0)
Y = np.array([2.1, 1.2, 0.9, 0.3])


@pytest.fixture(autouse=True)
def without_compilers():
    with pytensor.config.change_flags(mode="FAST_COMPILE", cxx=""):
        yield


def decay(a, b, x=X):
    return a * pt.exp(-b * x)


def fitted(build, noise=0.3, observed=Y, **options):
    with pm.Model(coords={"time": X, "part": ["first", "second"]}):
        mee.Balance("y", build(), noise=noise, observed=observed, dims="time")
        return mee.fit(random_seed=1, progressbar=False, **options)


def uniform_decay():
    return decay(pm.Uniform("a", 0, 5), pm.Uniform("b", 0, 3), pm.Data("x", X, dims="time"))


def by_scan():
    a, b, x = pm.Uniform("a", 0, 5), pm.Uniform("b", 0, 1), pm.Data("x", np.ones(4))
    return pytensor.scan(
        lambda x, level, b: level * (1 - b * x), [x], [a], [b], return_updates=False
    )


def blocks():
    rate = pm.Uniform("rate", 0, 2, dims="part")
    return decay(2, rate[[0, 0, 1, 1]]) + pm.Uniform("shift", -1, 1, shape=(2, 2)).ravel()


def hierarchical():
    effect = pm.Normal("effect", pm.Normal("level", 1, 1), pm.HalfNormal("tau"), dims="time")
    return pm.Deterministic("doubled", 2 * effect, dims="time") / 2


PRIORS = {
    "line": lambda: pm.Uniform("a", 0, 5) - pm.Uniform("b", 0, 3) * X,
    "vector": lambda: decay(*pm.Uniform("theta", 0, [5, 3], shape=2, dims="part")),
    "decay": uniform_decay,
    "scan": by_scan,
    "blocks": blocks,
    "particles": lambda: 3 * pt.sigmoid(np.vander(X / 2, 5) @ pm.Uniform("w", -2, 2, shape=5)),
    "coupled laws": lambda: decay(pm.Gamma("a", 4, 2), pm.Uniform("b", 0, 3)),
    "separate laws": lambda: decay(2, pm.Uniform("b", 0, 3)) + pm.Laplace("c", 0, 0.2),
    "no closed form": lambda: decay(mee.Points("a", [1.0, 2, 3]), pm.Beta("b", 2, 2)),
    "counts": lambda: decay(pm.Poisson("a", 1.5), pm.Bernoulli("b", 0.4) / 2 + 0.3),
    "simplex": lambda: 5 * pm.Dirichlet("share", np.ones(4), dims="time"),
    "correlated": lambda: pm.MvNormal("v", 0, np.eye(4) + 1, dims="time"),
    "hierarchical": hierarchical,
}


def importance_sample(model, count=20_000):
    """Draw the model's variables from their own laws, and weight them by its potentials."""
    draws = [
        pm.draw(change_dist_size(rv, (count,), expand=True), random_seed=seed).reshape(count, -1)
        for seed, rv in enumerate(model.free_RVs)
    ]
    shapes = [rv.type.shape for rv in model.free_RVs]
    tensors = [*model.free_RVs, *model.deterministics]
    function = trace([sum(model.potentials, pt.zeros(())), *tensors], model.free_RVs, shapes=shapes)
    ends = np.cumsum([np.prod(shape, dtype=int) for shape in function.shapes])
    log_weight, *values = np.split(function(np.hstack(draws)), ends[:-1], axis=1)
    return np.exp(log_weight[:, 0]), {x.name: v for x, v in zip(tensors, values, strict=True)}


def assert_reproduces(fit, balanced=slice(None)):
    weight, values = importance_sample(fit.model)
    error = 4.5 / np.sqrt(len(weight))
    assert abs(weight.mean() - 1) <= error * weight.std() + 1e-3
    expected = {name: np.ravel(mean) for name, mean in fit.mean.items()} | {"y": Y[balanced]}
    values["y"] = values["y"][:, balanced]
    for name, mean in expected.items():
        terms = weight[:, None] * (values[name] - mean)
        numerical_error = 3 * np.max(
            fit.mean_error[name if name != "y" else next(iter(fit.mean))].values
        )
        assert np.all(np.abs(terms.mean(0)) <= error * terms.std(0) + numerical_error + 1e-12), name


@pytest.mark.parametrize("build", PRIORS.values(), ids=PRIORS)
def test_every_prior_is_normalised_and_has_the_fitted_means(build, monkeypatch):
    fit = fitted(build, noise=0.5)
    monkeypatch.delattr(numerical, "integrate")
    assert_reproduces(fit)
    model = fit.model
    start = model.initial_point()
    assert np.isfinite(evaluate([model.logp()], {x: start[x.name] for x in model.value_vars})[0])


NOISES = {
    "interval": lambda: (-0.1, [0.2, 0.3, 0.4, 0.5]),
    "partly exact": lambda: [0.3, 0, 0.3, 0.3],
    "automatic": lambda: "auto",
    "normal": lambda: pm.Normal.dist(0.05, 0.3),
    "free scale": lambda: pm.Normal.dist(0, pm.Uniform("sigma", 0.2, 1)),
    "points": lambda: mee.Points.dist([-0.5, 0, 0.5]),
    "correlated": lambda: pm.MvNormal.dist(0, (np.eye(4) + 1) / 10),
    "tabulated": lambda: pm.Triangular.dist(-0.5, 0.5, 0.1),
}


@pytest.mark.parametrize("noise", NOISES.values(), ids=NOISES)
def test_every_noise_is_normalised_and_meets_the_balances(noise):
    with pm.Model():
        mee.Balance("y", uniform_decay_without_dims(), noise=noise(), observed=Y)
        fit = mee.fit(random_seed=1, progressbar=False)
    assert_reproduces(fit)


def uniform_decay_without_dims():
    return decay(pm.Uniform("a", 1, 3), pm.Uniform("b", 0.2, 1))


def test_missing_and_one_sided_rows_and_an_entropy_weight():
    observed, noise = (
        np.where(X == 1, np.nan, Y),
        ([-0.3, -0.2, -0.3, -0.1], [0.3, 0.2, 0.3, np.inf]),
    )
    fit = fitted(uniform_decay, noise, observed, entropy_weight=0.8)
    assert_reproduces(fit, balanced=[0, 2])
    lam, lower, upper = evaluate(fit.model["y_noise"].owner.inputs[2:])
    assert_allclose(lam, fit.multipliers["y"][:3] / 4)
    assert (lam[1], lower[1], upper[1]) == (0, -0.2, 0.2)


def test_logp_is_that_of_the_distributions_at_the_fitted_multipliers():
    fit = fitted(uniform_decay)
    model, lam = remove_value_transforms(fit.model), fit.multipliers["y"].values
    assert {type(rv.owner.op) for rv in model.free_RVs} == {
        mee.MaxEnt.rv_type,
        mee.MaxEntNoise.rv_type,
    }
    assert not model.potentials
    theta, xi = np.array([2.0, 0.5]), np.array([0.1, -0.2, 0.0, 0.25])
    prior = mee.MaxEnt.dist(lambda t: decay(t[0], t[1]), lam, [0, 0], [5, 3])
    expected = pm.logp(prior, theta) + pm.logp(mee.MaxEntNoise.dist(lam, -0.3, 0.3), xi).sum()
    found = cloudpickle.loads(cloudpickle.dumps(model)).compile_logp()
    assert_allclose(found({"max_ent": theta, "y_noise": xi}), expected.eval(), rtol=1e-6)


def test_a_gaussian_model_keeps_its_laws():
    with pm.Model():
        pm.Normal("y", pm.Normal("a", 1, 2) * X, 0.7, observed=Y)
        fit = mee.fit(progressbar=False)
    lam = fit.multipliers["y"].values
    expected = (
        stats.norm.logpdf(0.3, 1 - 4 * lam @ X, 2) + stats.norm.logpdf(Y, -0.49 * lam, 0.7).sum()
    )
    assert_allclose(fit.model.compile_logp()({"a": 0.3, "y_noise": Y}), expected)


def test_an_ill_conditioned_design_keeps_the_fitted_mean():
    rng = np.random.default_rng(0)
    design = np.vander(np.linspace(3, 9, 80), 11)
    truth = rng.normal(size=11) * 1e4 / 6.0 ** np.arange(10, -1, -1)
    with pm.Model():
        beta = pm.Uniform("beta", truth - 0.3 * abs(truth), truth + 0.5 * abs(truth))
        y = design @ truth + rng.uniform(-0.005, 0.005, 80)
        mee.Balance("y", design @ beta, noise=0.01, observed=y)
        fit = mee.fit(progressbar=False)
    [mean] = evaluate([pm.distributions.distribution.support_point(fit.model["beta"])])
    assert_allclose(design @ mean, fit.fitted["y"], rtol=0, atol=1e-6)


def test_names_dims_and_frozen_data():
    with pm.Model(coords={"time": X, "part": ["first", "second"]}) as model:
        x, theta = pm.Data("x", X, dims="time"), pm.Uniform("theta", 0, [5, 3], dims="part")
        level = pm.Deterministic("y_noise", decay(theta[0], theta[1], x), dims="time")
        mee.Balance("y", level, noise=0.3, observed=Y, dims="time")
        fit = mee.fit(progressbar=False)
        pm.set_data({"x": 9 * X})
        names = set(model.named_vars)
        tilted = fit.model
        assert set(model.named_vars) == names
    assert tilted.coords == model.coords
    assert dict(tilted.named_vars_to_dims) == {**model.named_vars_to_dims, "y_noise_2": ("time",)}
    fixed = pm.do(tilted, {"theta": [2.0, 0.5], "y_noise_2": np.zeros(4)})
    assert_allclose(fixed["y"].eval(), 2 * np.exp(-0.5 * X))


@pytest.mark.slow
def test_nuts_reaches_the_fitted_moments():
    fit = fitted(PRIORS["separate laws"])
    with fit.model, pytensor.config.change_flags(mode="NUMBA"):
        posterior = pm.sample(
            1500,
            tune=300,
            chains=1,
            nuts_sampler="pymc",
            random_seed=1,
            progressbar=False,
            compute_convergence_checks=False,
        ).posterior
    for name, sd in fit.sd.items():
        assert abs(posterior[name].mean() - fit.mean[name]) < 0.15 * sd
        assert_allclose(posterior[name].std(), sd, rtol=0.15)


class TestAsPrior:
    def test_adds_the_parameters_alone(self):
        fit = fitted(blocks)
        with pm.Model() as model:
            variables = fit.as_prior()
            pm.Normal("y", variables["rate"], observed=[1, 2])
            with pm.Model("again"):
                assert fit.as_prior()["rate"].name == "again::rate"
        assert list(variables) == ["rate", "shift"]
        assert [rv.name for rv in model.free_RVs] == ["max_ent", "again::max_ent"]
        assert model.coords == {"part": ("first", "second")}
        assert model.named_vars_to_dims["rate"] == ("part",)
        assert np.isfinite(model.compile_logp()(model.initial_point()))

    @pytest.mark.parametrize(
        ("prepare", "message"),
        [
            (lambda model: pm.Normal("shift"), "'shift'"),
            (lambda model: pm.Normal("part"), "'part'"),
            (lambda model: model.add_coord("rate", [1]), "'rate'"),
            (lambda model: model.add_coord("part", [1, 2]), "other coords"),
        ],
    )
    def test_refuses_clashes_untouched(self, prepare, message):
        fit = fitted(blocks)
        with pm.Model() as model:
            prepare(model)
            before = dict(model.named_vars), dict(model.coords)
            with pytest.raises(mee.ModelError, match=message):
                fit.as_prior()
        assert (dict(model.named_vars), dict(model.coords)) == before

    def test_needs_a_model(self):
        with pytest.raises(mee.ModelError, match="no model"):
            fitted(blocks).as_prior()


def test_sparse_data_and_single_precision():
    with pytensor.config.change_flags(floatX="float32"):
        with pm.Model():
            design = pm.Data("design", sparse.csr_matrix(np.eye(2, dtype="float32")))
            b = pm.Uniform("b", 0, 2, shape=(2, 1))
            mee.Balance("y", pytensor.sparse.dot(design, b)[:, 0], noise=1, observed=[0.5, 1.2])
            fit = mee.fit()
        draws = pm.draw(fit.model["y"], 2000, random_seed=1)
    assert_allclose(draws.mean(0), [0.5, 1.2], atol=0.06)
